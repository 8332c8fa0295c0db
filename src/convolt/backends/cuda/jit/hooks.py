"""All that convolt takes from Triton's private interfaces. This is the file to read when a new Triton breaks it.

A `builtin` is handed two more of them, of which `common/ptx.py` uses `to_tensor`, `add`, `cast` and `bitcast` of the
`_semantic`, and `function_name` of the `_generator`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import ASTFunction
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language.core import _unwrap_if_constexpr as known
from triton.language.core import builtin
from triton.runtime.jit import JITCallable

__all__ = ["JITCallable", "builtin", "known"]


def inline_asm(
    semantic: Any, text: str, constraints: Sequence[str], args: Sequence[Any], kinds: Sequence[Any], pure: bool
) -> Any:
    """`tl.inline_asm_elementwise` without its rule that the arguments share a type."""
    handles, types = [value.handle for value in args], [kind.to_ir(semantic.builder) for kind in kinds]
    call = semantic.builder.create_inline_asm(text, ",".join(constraints), handles, types, pure, 1)
    return tl.tuple([tl.tensor(call.get_result(i), kind) for i, kind in enumerate(kinds)])


def fma(semantic: Any, a: Any, b: Any, c: Any) -> Any:
    return tl.tensor(semantic.builder.create_fma(a.handle, b.handle, c.handle), tl.float32)


def tritons_ptxas(sm: int) -> list[str]:
    """The path of the assembler that Triton would run now, and then those of the ones that come with it."""
    shipped = vars(type(triton.knobs.nvidia))
    tools = [shipped["ptxas_blackwell"]] * (sm >= 100) + [shipped["ptxas"]]
    return [get_ptxas(sm).path, *(tool.default_path for tool in tools)]


def switches() -> list[Any]:
    """The environment's settings that change the code which Triton makes."""
    return [*sorted(get_cache_invalidating_env_vars().items()), triton.knobs.nvidia.ptxas_options]


def _settled(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_settled(item).type for item in value.values], value.type.fields)
    return value


@contextlib.contextmanager
def _constants_in_tuples() -> Iterator[None]:
    """Triton 3.6 leaves constants out of the types of nested tuple arguments, and they then turn to None in loops."""
    unsettled = ASTFunction.deserialize
    ASTFunction.deserialize = lambda *arguments: _settled(unsettled(*arguments))
    try:
        yield
    finally:
        ASTFunction.deserialize = unsettled


class Stages:
    """Triton's own stages, run one by one so that its cache stays out of it and the PTX can be edited.

    `release` is the CUDA version of the assembler at `ptxas`, which sets that of the PTX.
    """

    def __init__(self, sm: int, ptxas: str, release: str, **options: Any) -> None:
        self.target, self.ptxas = GPUTarget("cuda", sm, 32), ptxas
        self.backend = make_backend(self.target)
        self.options = self.backend.parse_options(options | {"ptx_version": ptx_get_version(release)})
        self.metadata = {"target": self.target, **vars(self.options)}

    def ptx(self, kernel: Any, types: Any, constants: Any, attributes: Any) -> str:
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, types, constants, attributes)
        backend, options, context = self.backend, self.options, ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        with _constants_in_tuples():
            code = source.make_ir(
                self.target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
            )
        stages: dict[str, Any] = {}
        backend.add_stages(stages, options, source.language)
        del stages["cubin"]
        for stage in stages.values():
            code = stage(code, self.metadata)
        return code

    def cubin(self, ptx: str, sm: int) -> bytes:
        """Triton's flags, with our assembler. A copy of the function gets it, so that other threads keep Triton's."""
        make = type(self.backend).make_cubin
        scope = make.__globals__ | {"get_ptxas": lambda sm: SimpleNamespace(path=self.ptxas)}
        return FunctionType(make.__code__, scope)(self.backend, ptx, self.metadata, self.options, sm)
