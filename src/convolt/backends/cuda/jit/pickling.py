"""Pickles a `Launch`, to be compiled in another process. How others pickle or copy Triton's kernels is unchanged."""

import io
import pickle
from typing import Any

from triton import JITFunction

from .generated import kernel_from_source


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A generated kernel travels as its source, and any other by name."""
        if not isinstance(value, JITFunction):
            return NotImplemented
        if hasattr(value, "module_source"):
            return kernel_from_source, (value.module_source, value.__name__)
        return value.fn.__qualname__


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
