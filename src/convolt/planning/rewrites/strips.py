"""Reflect, replicate and circular padding as strips that are views of x, and a way to use them with no workspace."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...problem import Axis, Conv, Epilogue, Gather
from ..planner import Algorithm, NoFit, Planner, Schedule, chain
from .pieces import MOST_STEPS, cut


class Strip(NamedTuple):
    """The padding at one end of an axis. Its i-th position is a copy of position `first + i * step` of x."""

    positions: range
    first: int
    step: int

    @property
    def lands(self) -> range:
        ends = self.first, self.first + (len(self.positions) - 1) * self.step
        return range(min(ends), max(ends) + 1)


def strips(a: Axis, mode: str) -> list[Strip]:
    low, high, step = {
        "reflect": (a.before, a.size - 2, -1),
        "replicate": (0, a.size - 1, 0),
        "circular": (a.size - a.before, 0, 1),
    }[mode]
    both = Strip(range(-a.before, 0), low, step), Strip(range(a.size, a.size + a.after), high, step)
    return [strip for strip in both if strip.positions]


def _images(problem: Conv, a: Axis) -> list[Strip]:
    """x itself and then its strips. One that is written must not repeat a position."""
    found = [Strip(range(a.size), 0, 1)]
    for strip in strips(a, problem.padding_mode):
        if strip.step or problem.role != "dgrad":
            found.append(strip)
        else:
            found += [Strip(range(p, p + 1), strip.first, 1) for p in strip.positions[:MOST_STEPS]]
    return found


def _added(zeros: Conv, picks: tuple[Strip, ...]) -> Conv:
    """The pass over one image on each axis, and the outputs that meet it, added to what the result holds."""
    x = zeros.x
    for i, strip in enumerate(picks):
        x = x.narrow(2 + i, strip.first, len(strip.positions), strip.step)
    part = cut(zeros._replace(role="dgrad"), [range(zeros.batch), *(strip.positions for strip in picks)])
    part = part._replace(role=zeros.role, x=x)
    return part._replace(epilogue=Epilogue(residual=part.result))


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    """The last resort, since a result that several strips reach is rounded once for each."""
    if problem.padding_mode == "zeros":
        return
    with contextlib.suppress(NoFit):
        planner.without(IN_PLACE.name).best(problem)
        return
    images = [_images(problem, a) for a in problem.axes]
    if math.prod(map(len, images)) > MOST_STEPS:
        return
    zeros, activation = problem._replace(padding_mode="zeros", epilogue=Epilogue()), problem.epilogue.activation
    main = planner.best(zeros._replace(epilogue=problem.epilogue._replace(activation=None)))
    rest = [planner.best(_added(zeros, picks)) for picks in itertools.islice(itertools.product(*images), 1, None)]
    if activation:
        finish = Epilogue(residual=problem.result, activation=activation)
        rest.append(planner.unforced.best(Gather(None, problem.result, epilogue=finish)))
    yield chain(main, *rest, main=main, why=f"{problem.padding_mode} padding is added in place, a strip at a time")


IN_PLACE = Algorithm("in_place", Conv, propose, wraps=True, when="over_workspace")
