"""The operations that NumPy, CuPy and PyTorch spell differently. `numpy.py` says what each means."""

import importlib
from functools import cache
from typing import Any

from numpy import ndarray

from ...arrays import library_name
from ...errors import ArgumentTypeError
from . import numpy


@cache
def _library(op: str, first: type, second: type) -> Any:
    """Lists and numbers join the other operand's library. Arrays of any other kind are read by NumPy."""
    names = {library_name(first), library_name(second)} - {None}
    own = names & {"torch", "cupy"}
    if own and len(names) > 1:
        kinds = [f"{kind.__module__}.{kind.__name__}" for kind in (first, second)]
        raise ArgumentTypeError(f"{op}: in2 is a {kinds[1]}, expected the same kind of array as in1, a {kinds[0]}")
    return importlib.import_module(f".{own.pop() if own else 'numpy'}", __name__)


def common(op: str, in1: Any, in2: Any) -> tuple[Any, Any, Any]:
    """The operands' library, and both as its arrays."""
    if type(in1) is type(in2) is ndarray and in1.dtype.isnative and in2.dtype.isnative:  # a tenth of a small call
        return numpy, in1, in2
    library = _library(op, in1.__class__, in2.__class__)
    return library, library.array(in1, in2), library.array(in2, in1)
