"""The launches around cuFFT in overlap-save. Complex arrays are seen as real ones whose last axis is twice as long."""

import math
from collections.abc import Sequence

from ....problem import View, cdiv
from ..jit.launch import Launch, Wide, Written
from .overlap_save_kernel import Axis, move_blocks, multiply_spectra

__all__ = ["Axis", "cut", "join", "multiply"]

BINS = 512  # of a spectrum, for a thread block
_UNIT = Axis(1, 1, 1, 0, 1, 0, 1)


def _move(arguments: dict[str, object], axes: Sequence[Axis]) -> Launch:
    deep, high, wide = lifted = (*[_UNIT] * (3 - len(axes)), *axes)
    block_h, block_w = (1, 1024) if high.length == 1 else (16, 64)  # as many elements either way
    tiles = deep.length * cdiv(high.length, block_h) * cdiv(wide.length, block_w)
    grid = (tiles * math.prod(axis.blocks for axis in axes),)
    return Launch(move_blocks, grid, arguments | {"axes": lifted, "BLOCK_H": block_h, "BLOCK_W": block_w})


def cut(array: View, blocks: View, axes: Sequence[Axis]) -> Launch:
    return _move({"array": array, "blocks": Written(blocks), "flag": None}, axes)


def join(blocks: View, array: View, flag: View, axes: Sequence[Axis]) -> Launch:
    return _move({"array": Written(array), "blocks": blocks, "flag": Written(flag)}, axes)


def multiply(spectra: View, flag: View, points: int) -> Launch:
    """`spectra` is (blocks + 1, bins, 2), and the last is the filter's."""
    count, bins = spectra.shape[0] - 1, spectra.shape[1]
    views = {
        "spectra": Written(spectra.narrow(0, 0, count)),
        "response": spectra.select(0, count),
        "flag": Written(flag),
    }
    sizes = {"bins": Wide(bins), "points": Wide(points), "BLOCK": BINS}
    return Launch(multiply_spectra, (count * cdiv(bins, BINS),), views | sizes)
