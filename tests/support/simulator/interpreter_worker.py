"""The process that interprets Triton kernels, with TRITON_INTERPRET=1.

It makes the interpreter round as a GPU does, and checks what a GPU would not: that every access stays inside the
launch's views, and that what a kernel tells the compiler about alignment and contiguity is true.
"""

import dataclasses
import importlib
import itertools
import math
import pickle
import sys
import traceback

import interpreter_shortcuts
import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from truncation import accumulated

builder = interpreter.interpreter_builder
SMALL = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
regions = []  # (first address, end, writable)


def values(handle):
    return handle.data.view(SMALL[handle.dtype.name]) if handle.dtype.name in SMALL else handle.data


def cast(source, to, rounding=None):
    stored = interpreter._get_np_dtype(to.scalar)
    return TensorHandle(values(source).astype(SMALL.get(to.scalar.name, stored)).view(stored), to.scalar)


def dot(a, b, total, precision, _):
    """On tensor cores, one truncated addition for each MMA."""
    terms = 16 if a.dtype.primitive_bitwidth <= 16 else 8 if precision.name == "TF32" else None
    a, b = (
        values(operand).astype(total.data.dtype)
        if operand.dtype != tl.float32
        else (operand.data.view(np.int32) & (~0x1FFF if precision.name == "TF32" else -1)).view(np.float32)
        for operand in (a, b)
    )
    if terms is None:
        return TensorHandle(a @ b + total.data, total.dtype.scalar)
    sums = total.data
    for k in range(0, a.shape[-1], terms):
        sums = accumulated(sums, a[..., k : k + terms] @ b[..., k : k + terms, :])
    return TensorHandle(sums, total.dtype.scalar)


def check(pointers, mask, writing):
    itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    addresses, wanted = pointers.data.astype(np.int64), mask.data.astype(bool)
    used = addresses[wanted]
    inside = sum((used >= a) & (used + itemsize <= b) for a, b, writable in regions if writable or not writing)
    assert np.all(inside), f"a {'store' if writing else 'load'} falls outside the launch's views"
    hints = zip(pointers.attr.get("tt.divisibility", ()), pointers.attr.get("tt.contiguity", ()))
    for axis, (alignment, contiguity) in enumerate(hints):
        if (width := min(alignment // itemsize, contiguity)) > 1:
            runs, masks = (np.moveaxis(array, axis, -1).reshape(-1, width) for array in (addresses, wanted))
            assert (masks == masks[:, :1]).all(), "a mask changes inside a vector"
            runs = runs[masks[:, 0]]
            assert (np.diff(runs) == itemsize).all() and not (runs[:, 0] % alignment).any(), "a vector hint is false"


def elementwise(function):
    """A stand-in for one of libdevice's functions, which the interpreter lacks. The last argument is a tensor."""

    def call(*arguments):
        like = arguments[-1]
        data = function(*(a.handle.data if isinstance(a, tl.tensor) else a for a in arguments))
        return tl.tensor(TensorHandle(data.astype(like.handle.data.dtype), like.dtype), like.type)

    return call


def patch():
    """Once for the whole process; the interpreter would otherwise do it again at every call of a function."""
    load, store = builder.create_masked_load, builder.create_masked_store
    builder.create_masked_load = lambda p, mask, *rest: check(p, mask, False) or load(p, mask, *rest)
    builder.create_masked_store = lambda p, value, mask, *rest: check(p, mask, True) or store(p, value, mask, *rest)
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot = dot
    builder.create_maxnumf = lambda a, b: builder.binary_op(a, b, np.fmax)  # as on a GPU; Triton 3.6 keeps a NaN
    # The interpreter's own would not be writable, and would give a comparison of scalars the type of its operands.
    builder.create_broadcast = lambda x, shape: TensorHandle(np.broadcast_to(x.data, shape).copy(), x.dtype.scalar)
    builder.create_splat = lambda block, x: TensorHandle(np.full(block.shape, x.data.flat[0]), x.dtype.scalar)
    builder.get_bf16 = lambda value: cast(builder.get_fp32(value), tl.bfloat16)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    cuda = importlib.import_module("triton.language.extra.cuda")
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None
    for name, function in ("erfc", np.vectorize(math.erfc)), ("tanh", np.tanh), ("fast_dividef", np.divide):
        setattr(cuda.libdevice, name, elementwise(function))
    interpreter._patch_lang(patch)
    interpreter._patch_lang(tl.standard.cdiv.fn)
    interpreter_shortcuts.install()
    tl.constexpr.__ror__, tl.constexpr.__rand__ = tl.constexpr.__or__, tl.constexpr.__and__  # constants arrive bare
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **named: self.rewrite()(*args, **named)


class Unpickler(pickle.Unpickler):
    def __init__(self, file, moves):
        super().__init__(file)
        self.moves = moves

    def persistent_load(self, key):
        kind, name, value = key
        if kind == "generated":
            return importlib.import_module("convolt.backends.cuda.jit.generated").kernel_from_source(name, value)
        if kind == "function":
            return getattr(importlib.import_module(name), value)
        dtype = tl.str_to_ty(name, None)
        value = value[1] + self.moves[value[0]] if dtype.is_ptr() else value
        return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def serve(requests):
    """One launch, on copies that are aligned as the originals are. Returns any failure, and what was written."""
    copies, moves = {}, {}
    regions.clear()
    for name, (address, data, written) in pickle.load(requests).items():
        room = np.empty(len(data) + 256, np.uint8)
        copy = room[(address - room.ctypes.data) % 256 :][: len(data)]
        copy[:] = np.frombuffer(data, np.uint8)
        copies[name], moves[name] = (copy, written), copy.ctypes.data - address
        regions.append((copy.ctypes.data, copy.ctypes.data + len(data), written))
    kernel, grid, arguments = Unpickler(requests, moves).load()
    grid = (*grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    try:
        for block in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*block)
            kernel(**arguments)
    except Exception:
        return traceback.format_exc(), {}
    return None, {name: copy.tobytes() for name, (copy, written) in copies.items() if written}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    np.seterr(all="ignore")
    patch()
    while sys.stdin.buffer.peek(1):
        pickle.dump(serve(sys.stdin.buffer), replies)
        replies.flush()
