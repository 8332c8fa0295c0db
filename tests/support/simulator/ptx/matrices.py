"""Tensor-core instructions, and the moves of their 8 x 8 fragments.

In a fragment, lane 4r + c holds the c-th 32 bits of row r. A wgmma computes when it is issued; when it is waited for,
the shared memory that it read must be unchanged, and until then its accumulators may not be used.
"""

import re
from functools import lru_cache

import numpy as np

from ..truncation import accumulated
from .machine import ALL, COLLECTIVE, LANES, instruction
from .memory import require, swizzled
from .parser import DTYPES
from .transfers import shared_addresses


def _whole(mask):
    require(mask is ALL, "every lane of the warp must execute this together")


def _transposed(fragments):
    """Each fragment of 32 words, as 8 x 8 16-bit elements, transposed."""
    halves = np.ascontiguousarray(fragments).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(halves.transpose(0, 2, 1)).view(np.uint32).reshape(-1, 32)


@instruction("ldmatrix", "stmatrix", patience=COLLECTIVE)
def _move_fragments(made):
    assert made.has("m8n8") and made.has("b16")
    stores, order = made.parts[0] == "stmatrix", _transposed if made.has("trans") else lambda fragments: fragments
    rows, address = made.operands[::-1] if stores else made.operands
    rows = list(rows) if isinstance(rows, tuple) else [rows]
    giving = 8 * len(rows) > LANES

    def execute(w, mask):
        _whole(mask)
        shared = w.cluster.shared
        starts = shared.indices(shared_addresses(w, address, giving), 16, stores)
        at = (starts[:, None] // 4 + np.arange(4)).reshape(-1, 32)
        if stores:
            shared.bytes.view(np.uint32)[at] = order(w.file["b32"][rows])
        else:
            w.file["b32"][rows] = order(shared.bytes.view(np.uint32)[at])

    return execute


@instruction("movmatrix", patience=COLLECTIVE)
def _transpose(made):
    target, source = made.operands
    return lambda w, mask: _whole(mask) or w.put("b32", target, _transposed(w.file["b32"][source])[0], mask)


def _numbers(bits, kind):
    """Tensor cores ignore the low 13 bits of a TF32 operand."""
    return (bits & 0xFFFFE000 if kind == "tf32" else bits).view(DTYPES[kind]).astype(np.float32, copy=False)


def _operand(w, rows, kind, height):
    """A matrix of `height` rows by K, from fragments that run down first and then along K."""
    bits = w.file["b64" if kind == "f64" else "b32"][rows]
    values = bits.view(np.float64) if kind == "f64" else _numbers(np.ascontiguousarray(bits), kind)
    return values.reshape(len(rows) * 8 // height, height, -1).transpose(1, 0, 2).reshape(height, -1)


def _accumulators(rows, height):
    """The register and the lane of each element of a result: 8 columns at a time, down first."""
    row, column = np.ogrid[:height, : len(rows) * 32 // height]
    return np.array(rows)[column // 8 * (height // 4) + row // 8 * 2 + column % 2], row % 8 * 4 + column % 8 // 2


def _shape(made):
    return map(int, re.search(r"\.m(\d+)n(\d+)k(\d+)", made.text).groups())


@instruction("mma", patience=COLLECTIVE)
def _multiply(made):
    (m, n, _), (result, a_kind, b_kind, _) = _shape(made), made.types
    d, a, b, c = map(list, made.operands)
    assert made.has("row") and made.has("col") and result in ("f32", "f64")
    target, source = _accumulators(d, m), _accumulators(c, m)

    def execute(w, mask):
        _whole(mask)
        product = _operand(w, a, a_kind, m) @ _operand(w, b, b_kind, n).T
        w.file[result][target] = accumulated(w.file[result][source], product)

    return execute


@lru_cache(4096)
def _layout(descriptor, first, count, size, transposed):
    """The addresses, `count` x K, of rows `first` on of the operand that a matrix descriptor names."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    require(not descriptor >> 49 & 7, "the emulator does not model a descriptor's base offset")
    span = (0, 128, 64, 32)[descriptor >> 62]
    row, k = np.ogrid[first : first + count, : 32 // size]
    if not transposed:
        along = k * size if span else k * size % 16 + k * size // 16 * leading
        offsets = row % 8 * (span or 16) + row // 8 * stride + along
    elif span:
        offsets = row * size % span + row * size // span * leading + k % 8 * span + k // 8 * stride
    else:
        offsets = row * size % 16 + row * size // 16 * stride + k % 8 * 16 + k // 8 * leading
    addresses = swizzled(start + offsets, span).astype(np.int32)
    return addresses, np.array([addresses.min(), addresses.max()], np.int64)


@instruction("wgmma.mma_async", patience=COLLECTIVE)
def _multiply_async(made):
    (_, n, _), (result, a_kind, b_kind) = _shape(made), made.types
    d, a, b, keep, a_sign, b_sign, *transposes = made.operands
    assert result == "f32" and len(d) == n // 2
    target = _accumulators(d, 16)

    def from_shared(w, descriptor, first, count, kind, transpose):
        shared, size = w.cluster.shared, DTYPES[kind].itemsize
        transposed = bool(transpose and w.file["u32"][transpose[0]][0])
        addresses, ends = _layout(w.uniform("u64", descriptor, ALL), first, count, size, transposed)
        shared.indices(ends + w.block.base, size)
        bits, unchanged = shared.borrow(addresses + w.block.base, size, made)
        w.products.open.append(unchanged)
        return _numbers(bits, kind)

    def execute(w, mask):
        _whole(mask)
        if isinstance(a, tuple):
            left = _operand(w, list(a), a_kind, 16)
        else:
            left = from_shared(w, a, w.index % 4 * 16, 16, a_kind, transposes[:1])
        product = left @ from_shared(w, b, 0, n, b_kind, transposes[-1:]).T
        if w.file["s32"][a_sign][0] != w.file["s32"][b_sign][0]:
            product = -product
        w.file["f32"][target] = accumulated(w.file["f32"][target], product) if w.uniform("pred", keep, ALL) else product
        w.accumulating.update(dict.fromkeys(d, w.products.done + len(w.products.committed)))

    return execute


@instruction("wgmma.fence", patience=COLLECTIVE)
def _fence(made):
    return lambda w, mask: _whole(mask)


@instruction("wgmma.commit_group", patience=COLLECTIVE)
def _commit(made):
    return lambda w, mask: _whole(mask) or w.products.commit()


@instruction("wgmma.wait_group", patience=COLLECTIVE)
def _wait(made):
    def execute(w, mask):
        _whole(mask)
        w.products.wait(w.uniform("u32", made.operands[0], mask))
        for row in [row for row, group in w.accumulating.items() if group < w.products.done]:
            del w.accumulating[row]

    return execute
