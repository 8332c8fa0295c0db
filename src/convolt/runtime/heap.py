"""Keeps Python's garbage collector out of stretches that make many objects and drop few."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """With a framework loaded, each full collection takes half a second, and a capture would set off several."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
