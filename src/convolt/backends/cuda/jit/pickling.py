"""Importing this lets a `Launch` be pickled, to be compiled in another process."""

import copyreg
from typing import Any

from triton import JITFunction

from .generated import kernel_from_source
from .hooks import GluonJITFunction


def _reduced(kernel: JITFunction) -> Any:
    """A generated kernel travels as its source, and any other by name."""
    if hasattr(kernel, "module_source"):
        return kernel_from_source, (kernel.module_source, kernel.__name__)
    return kernel.fn.__qualname__


copyreg.pickle(JITFunction, _reduced)
copyreg.pickle(GluonJITFunction, _reduced)
