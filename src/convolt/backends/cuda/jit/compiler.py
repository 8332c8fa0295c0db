"""Compiles a launch's kernel for any target, with no GPU, and keeps the result on disk."""

import itertools
import json
import logging
import multiprocessing
import threading
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.experimental.gluon import language as gl

from ....caches import load_kernel, store_kernel
from ....problem import View
from ....settings import cache_folder
from . import hooks
from .assembler import Assembler, assembler
from .fingerprint import fingerprint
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
_identities: dict[tuple[str, Assembler], str] = {}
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
    key = launch.kernel.fn, settings, *launch.flat.form  # hashing the kernel itself would parse all that it calls
    if (found := _variants.get(key)) is None:
        types, constants, aligned = _specialised(launch)
        found = _variants[key] = repr((text_of((launch.kernel, *constants.values())), types, aligned, *settings))
    return found


def _build(launch: Launch, specialised: tuple[Any, ...], sm: int, ptxas: Assembler) -> Binary:
    """Triton wants a power of two of warps; a thread-level kernel may have, say, 12."""
    warps = triton.next_power_of_2(launch.warps)
    options = {"num_warps": warps, "num_stages": launch.stages, "maxnreg": launch.registers, "enable_fp_fusion": True}
    stages = hooks.Stages(sm, ptxas.path, ptxas.release, **options)
    ptx = stages.ptx(launch.kernel, *specialised)
    assert not stages.metadata["global_scratch_size"], "kernels take their scratch memory from the plan"
    ptx = ptx.replace(f".reqntid {32 * warps}", f".reqntid {32 * launch.warps}")
    return Binary(stages.metadata["name"], stages.metadata["shared"], ptx, stages.cubin(ptx, ptxas.machine or sm))


def _read(path: Path) -> Binary | None:
    if (stored := load_kernel(path)) is None:
        return None
    header, _, cubin = stored.partition(b"\n")
    return Binary(**json.loads(header), cubin=cubin)


def _write(path: Path, binary: Binary) -> None:
    header = json.dumps({"name": binary.name, "shared": binary.shared, "ptx": binary.ptx})
    store_kernel(path, header.encode() + b"\n" + binary.cubin)


def _announce(launch: Launch) -> None:
    """A network's first step compiles for many seconds, which should not look like a hang."""
    if (count := next(_compiles)) % ANNOUNCED == 0 and multiprocessing.parent_process() is None:
        _log.warning(
            "convolt: compiling kernel %d (%s); later runs load it from the cache", count, launch.kernel.__name__
        )


@cache
def _triton() -> str:
    """Triton's version and switches, and how it is driven."""
    return fingerprint(triton.__version__, hooks.switches(), _build)


def identity(launch: Launch, sm: int) -> str:
    """A compiled kernel's name, from its device code and constants, Triton and ptxas. It is the same in any process."""
    form, ptxas = key = variant(launch, sm), assembler(sm)
    if key not in _identities:
        constants = [value.value for _, value in launch.leaves() if isinstance(value, Const)]
        digest = fingerprint(_triton(), ptxas.version, ptxas.machine, form, launch.kernel, constants)
        _identities[key] = f"{launch.kernel.__name__}-{digest[:32]}"
    return _identities[key]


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
            binary = _build(launch, _specialised(launch), sm, assembler(sm))
        _write(path, binary)
        _cold_until = time.monotonic() + COLD_SECONDS
    return binary
