"""Turns a routine into machine code in this process, by way of a cache on disk."""

import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from ....caches import load_kernel, store_kernel
from ....settings import cache_folder
from ..host import Isa
from .language import I64, Value, tracing

_lock = threading.RLock()  # one engine serves every thread
_addresses: dict[tuple["Routine", Isa], int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Routine(NamedTuple):
    """A traced function with the constants that it is specialised for. Its other parameters are 64-bit integers."""

    function: Callable[..., None]
    constants: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}{self.constants}"


def routine(function: Callable[..., None]) -> Callable[..., Routine]:
    """Decorates `f(constants, /, parameters)`; `f(constants)` then names one compiled variant."""
    return lambda *constants: Routine(function, constants)


@cache
def _toolchain() -> bytes:
    """A digest of LLVM's version and of all the source that a routine may trace."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *map(Path.read_bytes, sources)])).digest()


def _symbol(routine: Routine, isa: Isa) -> str:
    digest = hashlib.sha256(_toolchain() + repr((routine, isa)).encode()).hexdigest()[:24]
    return f"{routine.function.__name__}_{digest}"


@cache
def _machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(isa.triple).create_target_machine(isa.cpu, isa.features, opt=2, jit=True)


@cache
def _engine(isa: Isa) -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa))


def _module(routine: Routine, isa: Isa) -> llvm.ModuleRef:
    """Traced code is already unrolled and vectorised, so a few clean-up passes are all it needs."""
    module = ir.Module()
    module.triple, module.data_layout = isa.triple, str(_machine(isa).target_data)
    count = routine.function.__code__.co_argcount - len(routine.constants)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * count), _symbol(routine, isa))
    function.attributes.add("nounwind")
    with tracing(function, isa):
        routine.function(*routine.constants, *map(Value, function.args))
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_aggressive_dce_pass()
    passes.run(parsed, llvm.create_pass_builder(_machine(isa), llvm.create_pipeline_tuning_options(2)))
    return parsed


def assembly(routine: Routine, isa: Isa) -> str:
    with _lock:
        return _machine(isa).emit_assembly(_module(routine, isa))


def _object_code(routine: Routine, isa: Isa, path: Path) -> bytes:
    if (code := load_kernel(path)) is None:
        store_kernel(path, code := _machine(isa).emit_object(_module(routine, isa)))
    return code


def address(routine: Routine, isa: Isa) -> int:
    """Where the routine's code lies; it stays for the life of the process."""
    if (routine, isa) not in _addresses:
        with _lock:
            symbol, engine = _symbol(routine, isa), _engine(isa)
            if (routine, isa) not in _addresses:
                code = _object_code(routine, isa, cache_folder() / "cpu" / f"{symbol}.kernel")
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                _addresses[routine, isa] = engine.get_function_address(symbol)
    return _addresses[routine, isa]
