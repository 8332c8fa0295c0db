"""Choices that were made by timing. They are saved, so that later runs give the same bits.

Each is a file of its own, in a folder for the kind of device, and the first to be saved stands. So a damaged file
costs one timing, and processes that time at once, such as the ranks of a job, all end up with the same choice.
"""

import contextlib
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..caches import digest, slug
from ..settings import cache_folder

OURS, THEIRS = SIDES = "convolt", "pytorch"  # the answers of a race against the framework's kernel
MOST_UNSAVED = 4096
_unsaved: dict[Path, str] = {}  # for this process, where the cache cannot be written


def _file(device: Any, question: object) -> Path:
    """GPUs of one model share their choices."""
    kind = device._replace(ordinal=None) if hasattr(device, "ordinal") else device
    return cache_folder() / "choices" / slug(getattr(device, "name", "") or device.target) / digest((kind, question))


def find(device: Any, question: object, answers: Collection[str]) -> str | None:
    """The saved answer, if it is one of these."""
    answer = _unsaved.get(path := _file(device, question))
    with contextlib.suppress(OSError, ValueError):
        answer = answer or path.read_text()
    return answer if answer in answers else None


def save(device: Any, question: object, answers: Collection[str], answer: str) -> str:
    """Returns the answer that stands."""
    path = _file(device, question)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (whole := Path(folder, "choice")).write_text(answer)
            try:
                os.link(whole, path)  # unlike a rename, it never replaces
            except OSError:  # another process was quicker, the file is damaged, or the file system has no links
                if find(device, question, answers) is None:
                    whole.replace(path)
    if saved := find(device, question, answers):
        return saved
    if len(_unsaved) < MOST_UNSAVED:
        _unsaved[path] = answer
    return answer
