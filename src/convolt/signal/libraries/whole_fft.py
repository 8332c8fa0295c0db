"""Circular convolution by a library's n-dimensional transforms. CuPy's and PyTorch's take the same arguments."""

from collections.abc import Callable
from typing import Any

from ...problem.views import Shape
from ..records import Array


def circular(fft: Any, w: Array, block: Shape, kept: tuple[slice, ...], threads: int) -> Callable[[Array, int], Array]:
    forward, inverse = (fft.fftn, fft.ifftn) if "complex" in str(w.dtype) else (fft.rfftn, fft.irfftn)
    axes = tuple(axis for axis in range(-len(block), 0) if block[axis] > 1)
    lengths = tuple(block[axis] for axis in axes)
    response = forward(w, lengths, axes, "forward")  # the only one of the three transforms that is scaled

    def filtered(blocks: Array, threads: int) -> Array:
        spectrum = forward(blocks, lengths, axes)
        spectrum *= response
        return inverse(spectrum, lengths, axes, "forward")[(..., *kept)]

    return filtered
