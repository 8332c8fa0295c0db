"""TMA's im2col mode, which gathers one tap of consecutive windows and fills the padding with zeros."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....planning.correlation import Window
from ....problem import View
from ..jit.launch import TensorMap, Windows
from .columns import divisors, position

CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial axes; as many for a tap's offset
LONGEST_STRIDE = 8


class Grid(NamedTuple):
    """A kernel argument: the windows' counts along (d, h, w), and the rest for the axes that the map has."""

    counts: tuple[Any, ...]
    strides: tuple[int, ...]
    befores: tuple[int, ...]
    dilations: tuple[int, ...]


def used(windows: Sequence[Window]) -> Sequence[Window]:
    """The axes from the first that does anything."""
    return windows[next((i for i in range(2) if not windows[i].trivial), 2) :]


def _corners(w: Window) -> tuple[int, int]:
    return -w.before, (w.positions - 1) * w.stride - w.before - (w.size - 1)


def reachable(windows: Sequence[Window]) -> bool:
    limit = 2 ** CORNER_BITS[len(used(windows))]
    return all(
        w.stride <= LONGEST_STRIDE
        and (w.taps - 1) * w.dilation < limit
        and all(-limit <= 2 * corner < limit for corner in _corners(w))
        for w in windows
    )


def grid(windows: Sequence[Window]) -> Grid:
    strides, befores, dilations = zip(*((w.stride, w.before, w.dilation) for w in used(windows)))
    return Grid(divisors(tuple(w.positions for w in windows)), strides, befores, dilations)


def window_map(source: View, windows: Sequence[Window], width: int, pixels: int) -> TensorMap:
    """For `source` (batch, d, h, w, channels): copies of `pixels` rows of `width` bytes."""
    axes = used(windows)
    for _ in range(3 - len(axes)):
        source = source.select(1, 0)
    lower, upper = zip(*map(_corners, axes))
    mode = Windows(lower, upper, tuple(w.stride for w in axes), pixels)
    return TensorMap(source, (width // source.itemsize,), width, mode, tf32=source.dtype == "float32")


@gluon.jit
def corner(grid: Grid, flat: tl.tensor) -> tl.tuple:
    """The map's coordinates, less the channel, of the window with this flat index."""
    at = position(flat, grid.counts)
    found = (at[0],)
    for i in tl.static_range(len(grid.strides)):
        found = found + (at[4 - len(grid.strides) + i] * grid.strides[i] - grid.befores[i],)
    return found
