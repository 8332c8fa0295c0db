"""`convolve` and `correlate` as in `scipy.signal`, on NumPy, CuPy and PyTorch arrays.

A call goes: `arguments` (a `Window` of the full convolution) -> `choice` (by type and cost) -> `direct` or `fourier`.
`integers` and `nonfinite` build exact results out of those two, and `libraries` holds what differs between arrays.
"""

import sys
from typing import Any

from .. import settings
from ..autodiff import compiling
from . import libraries
from .arguments import planned, words

__all__ = ["convolve", "correlate"]


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The convolution of two arrays of the same rank, in their common type.

    mode: "full"; "same", the centre of that in the shape of `in1`; or "valid", the part that needs no padding.
    method: "direct" holds each element to a bound from its own window. "fft" has an error that follows the size of
        all the values in a block, and spreads a NaN or an infinity. "auto" takes the cheaper of the two, but keeps
        NaN and infinity in their windows. Integers are exact with every method.
    """
    return _run("convolve", in1, in2, mode, method)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """`convolve` with `in2` reversed along every axis and conjugated."""
    return _run("correlate", in1, in2, mode, method)


def _run(op: str, in1: Any, in2: Any, mode: str, method: str) -> Any:
    if compiling():
        return sys.modules["torch"].compiler.disable(_run)(op, in1, in2, mode, method)
    if not (isinstance(mode, str) and isinstance(method, str)):
        words(op, mode, method)  # refuses them before they become a key
    library, in1, in2 = libraries.common(op, in1, in2)
    run = planned(op, library, library.traits(in1), library.traits(in2), mode, method, settings.current().threads)
    return library.call(run, in1, in2, (op, mode, method))
