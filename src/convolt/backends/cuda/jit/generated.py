"""Kernels whose source is written at run time."""

import hashlib
import linecache
from functools import lru_cache
from typing import Any


@lru_cache(4096)
def kernel_from_source(source: str, name: str) -> Any:
    """The `triton.jit` function called `name` in the text of a module. It keeps that text as `module_source`."""
    filename = f"<convolt {name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # where Triton looks
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    scope[name].module_source = source
    return scope[name]
