"""Keeps the routes that searches found, so that a later process plans a network in a fraction of the time.

Only the time depends on what is kept: a route is written once following it has given the very schedule that the search
did, and it holds for one version of the source. Problems share a fixed number of files, so the folder has a size.
"""

import contextlib
import json
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..caches import digest, write_whole
from ..planning import NoFit, Planner, Schedule
from ..settings import cache_folder

FILES = 2**14


@cache
def _source() -> str:
    package = Path(__file__).parents[1]
    return digest([zlib.crc32(path.read_bytes()) for path in sorted(package.rglob("*.py"))])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _summary(schedule: Schedule) -> str:
    return digest((schedule.cost, schedule.algorithm, schedule.tiles, schedule.workspace, len(schedule.steps)))


def _followed(text: bytes, question: str, planner: Planner, problem: Any) -> Schedule | None:
    """None if the text is damaged, is another problem's, or no longer leads to the same schedule."""
    with contextlib.suppress(ValueError, TypeError, NoFit):
        asked, summary, route = json.loads(text)
        if asked == question:
            route = frozenset(_tuples(route))  # with the runners-up, which a guided search might not name
            schedule = replace(planner, guide=route).best(problem)
            return replace(schedule, route=route) if _summary(schedule) == summary else None
    return None


def search(planner: Planner, problem: Any) -> Schedule:
    """`planner.best(problem)`. Nothing is kept for a GPU that is only described."""
    device: Any = planner.device
    if device.ordinal is None:
        return planner.best(problem)
    names = [algorithm.name for algorithm in planner.algorithms]
    question = digest((_source(), device._replace(ordinal=None), names, planner.limit, planner.forced, problem))
    path = cache_folder() / "routes" / str(int(question, 16) % FILES)
    with contextlib.suppress(OSError):
        if schedule := _followed(path.read_bytes(), question, planner, problem):
            return schedule
    schedule = planner.best(problem)
    with contextlib.suppress(OSError, TypeError):  # a read-only folder, or a choice that JSON cannot hold
        text = json.dumps([question, _summary(schedule), list(schedule.route)]).encode()
        again = _followed(text, question, planner, problem)
        if again and repr(again.steps) == repr(schedule.steps):
            write_whole(path, text)
    return schedule
