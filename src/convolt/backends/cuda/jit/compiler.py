"""Compiles a launch's kernel for any target, with no GPU, and keeps the result on disk."""

import contextlib
import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import threading
import time
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import ASTFunction
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from ....problem import View
from ....settings import cache_folder
from .launch import Address, Const, Launch, TensorMap, Wide, text_of, view_of

TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int32": "i32",
    "int64": "i64",
}
# Only the 128 bytes of the map matter to `ptx.tensor_maps`; Triton adds a size and a stride, which go unread.
_TENSOR_MAP = f"tensordesc<i8[16],{gl.NVMMASharedLayout(0, 8, rank=1)!r}>"
_variants: dict[tuple[Any, ...], str] = {}
ANNOUNCED = 5  # one compile in this many is logged
COLD_SECONDS = 10  # after a compile, for which more are expected
_cold_until = 0.0
_log, _compiles = logging.getLogger("convolt"), itertools.count(1)
_compiling = threading.Lock()  # Triton's code generator is not safe on several threads


class Binary(NamedTuple):
    name: str
    shared: int  # bytes that the compiler itself allocated
    ptx: str
    cubin: bytes


def type_of(value: Any) -> str:
    """Triton's name for the type of one argument."""
    if isinstance(value, Const):
        return "constexpr"
    if isinstance(value, TensorMap):
        return _TENSOR_MAP
    if isinstance(value, Address):
        return "i64"
    if view := view_of(value):
        return "*" + TYPES[view.dtype]
    if isinstance(value, float):
        return "fp32"
    return "i64" if isinstance(value, Wide) or not -(2**31) <= value < 2**31 else "i32"


def _aligned(value: Any) -> bool:
    view = view_of(value)
    return view is not None and view.align == 16 and not isinstance(value, TensorMap | Address)


def _signature(value: Any, constant: bool = False) -> Any:
    """Triton's types for one parameter, nested as its value is."""
    if constant or value is None:
        return "constexpr"
    if isinstance(value, tuple) and not isinstance(value, View):
        types = list(map(_signature, value))
        return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
    return type_of(value)


def _specialised(launch: Launch) -> tuple[dict[str, Any], dict[Any, Any], dict[Any, Any]]:
    """What the compiler is told of the arguments: types, constants and alignments."""
    leaves = dict(launch.leaves())
    return (
        {p.name: _signature(launch.arguments[p.name], p.is_constexpr) for p in launch.kernel.params},
        {path: value.value for path, value in leaves.items() if isinstance(value, Const)},
        {path: [["tt.divisibility", 16]] for path, value in leaves.items() if _aligned(value)},
    )


def variant(launch: Launch, sm: int) -> str:
    """Everything but source text that the compiled kernel depends on; sizes passed at run time are not part of it."""
    settings = launch.warps, launch.stages, launch.registers, sm
    key = launch.kernel, settings, *launch.flat.form
    if (found := _variants.get(key)) is None:
        types, constants, aligned = _specialised(launch)
        found = _variants[key] = repr((text_of((launch.kernel, *constants.values())), types, list(aligned), *settings))
    return found


@cache
def _toolchain() -> bytes:
    """Triton's version and this back end's sources.

    Triton's own hash of a kernel misses the intrinsics, and varies with the kernels that a process met before.
    """
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join([triton.__version__.encode(), *sources])).digest()


def _settled(value: Any) -> Any:
    """Triton 3.6 leaves constants out of the types of nested tuple arguments, and they then turn to None in loops."""
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_settled(item).type for item in value.values], value.type.fields)
    return value


_unsettled = ASTFunction.deserialize


def _build(launch: Launch, sm: int) -> Binary:
    """Triton's own stages, run here so that its cache stays out of it and a block may have, say, 12 warps."""
    source = (GluonASTSource if launch.kernel.is_gluon() else ASTSource)(launch.kernel, *_specialised(launch))
    target, warps = GPUTarget("cuda", sm, 32), triton.next_power_of_2(launch.warps)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(
        {"num_warps": warps, "num_stages": launch.stages, "maxnreg": launch.registers, "enable_fp_fusion": True}
    )
    ir.load_dialects(context)
    backend.load_dialects(context)
    with patch.object(ASTFunction, "deserialize", lambda *arguments: _settled(_unsettled(*arguments))):
        code = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    facts, assemble = {"target": target, **vars(options)}, stages.pop("cubin")
    for stage in stages.values():
        code = stage(code, facts)
    assert not facts["global_scratch_size"], "kernels take their scratch memory from the plan"
    ptx = code.replace(f".reqntid {32 * warps}", f".reqntid {32 * launch.warps}")
    return Binary(facts["name"], facts["shared"], ptx, assemble(ptx, facts))


def _read(path: Path) -> Binary | None:
    try:
        header, _, cubin = zlib.decompress(path.read_bytes()).partition(b"\n")
    except (OSError, zlib.error):  # absent, truncated or damaged: zlib carries a checksum
        return None
    return Binary(**json.loads(header), cubin=cubin)


def _write(path: Path, binary: Binary) -> None:
    header = json.dumps({"name": binary.name, "shared": binary.shared, "ptx": binary.ptx})
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(zlib.compress(header.encode() + b"\n" + binary.cubin))
        partial.replace(path)
    except OSError:  # a read-only or full folder only costs a compile in the next process
        with contextlib.suppress(OSError):
            partial.unlink()


def _announce(launch: Launch) -> None:
    """A network's first step compiles for many seconds, which should not look like a hang."""
    if (count := next(_compiles)) % ANNOUNCED == 0 and multiprocessing.parent_process() is None:
        _log.warning(
            "convolt: compiling kernel %d (%s); later runs load it from the cache", count, launch.kernel.__name__
        )


def identity(launch: Launch, sm: int) -> str:
    """A compiled kernel's name in every process that has the same sources."""
    digest = hashlib.sha256(_toolchain() + (launch.kernel.src + variant(launch, sm)).encode()).hexdigest()[:32]
    return f"{launch.kernel.__name__}-{digest}"


def cache_file(launch: Launch, sm: int) -> Path:
    return cache_folder() / "cuda" / f"{identity(launch, sm)}.kernel"


def is_cold(launches: Iterable[Launch], sm: int) -> bool:
    """Whether one of these kernels has yet to be compiled, or another has just been."""
    return time.monotonic() < _cold_until or not all(cache_file(launch, sm).exists() for launch in launches)


def compiled(launch: Launch, sm: int) -> Binary:
    global _cold_until
    binary = _read(path := cache_file(launch, sm))
    if binary is None:
        with _compiling:
            _announce(launch)
            binary = _build(launch, sm)
        _write(path, binary)
        _cold_until = time.monotonic() + COLD_SECONDS
    return binary
