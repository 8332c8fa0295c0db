"""What all caches need, in memory and on disk: a size, names, and files that are whole or absent."""

import contextlib
import hashlib
import os
import re
import threading
import zlib
from pathlib import Path
from typing import Any, TypeVar

Value = TypeVar("Value")


def keep(cache: dict[Any, Value], most: int, key: Any, value: Value) -> Value:
    """Add an entry, dropping the oldest so that memory stays flat over any number of shapes."""
    if len(cache) >= most:
        with contextlib.suppress(KeyError, RuntimeError):  # another thread was quicker
            del cache[next(iter(cache))]
    cache[key] = value
    return value


def digest(subject: object) -> str:
    """Of something whose `repr` is the same in every process."""
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:32]


def slug(name: str) -> str:
    """A device's name as part of a file's."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def write_whole(path: Path, data: bytes) -> None:
    """Whoever reads the file meanwhile, or writes it too, sees one whole version."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_kernel(path: Path) -> bytes | None:
    try:
        return zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):  # absent, truncated or damaged: zlib carries a checksum
        return None


def store_kernel(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):  # a read-only or full folder only costs a compile in the next process
        write_whole(path, zlib.compress(code))
