"""Kernels whose source is written at run time."""

import hashlib
import linecache
from functools import lru_cache
from typing import Any


@lru_cache(4096)
def kernel_from_source(source: str, name: str) -> Any:
    """The `triton.jit` function called `name` in the text of a module. It keeps that text as `module_source`."""
    module = f"{__name__}_{hashlib.sha256(source.encode()).hexdigest()[:32]}"  # which tells namesakes apart
    filename = f"<{module}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # where Triton looks
    scope: dict[str, Any] = {"__name__": module}
    exec(compile(source, filename, "exec"), scope)
    scope[name].module_source = source
    return scope[name]
