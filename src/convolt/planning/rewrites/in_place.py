"""Reflect, replicate and circular padding with no workspace: the last resort.

A result of the accumulator's type takes each strip's terms in turn. A 16-bit one would be rounded, and could overflow,
after each, so its border elements are summed whole, by a gather that multiplies.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...problem import Axis, Conv, Epilogue, Gather, Index, View, accumulator
from ...problem.views import FLOAT8S
from ..planner import Algorithm, NoFit, Planner, Schedule, chain
from .pieces import MOST_STEPS, cut, extents, shell, within
from .strips import Strip, inner_outputs, strips


def _images(problem: Conv, a: Axis) -> list[Strip]:
    """x itself and then its strips. One that is written must not repeat a position."""
    found = [Strip(range(a.size), 0, 1)]
    for strip in strips(a):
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


def _strip_by_strip(problem: Conv) -> list[Conv | Gather]:
    images = [_images(problem, a) for a in problem.axes]
    if math.prod(map(len, images)) > MOST_STEPS:
        raise NoFit(over_workspace=True)
    zeros, activation = problem._replace(padding_mode="zeros", epilogue=Epilogue()), problem.epilogue.activation
    parts: list[Conv | Gather] = [zeros._replace(epilogue=problem.epilogue._replace(activation=None))]
    parts += [_added(zeros, picks) for picks in itertools.islice(itertools.product(*images), 1, None)]
    if activation:
        parts.append(Gather(None, problem.result, epilogue=Epilogue(residual=problem.result, activation=activation)))
    return parts


class _Run(NamedTuple):
    """Positions of x. The padded positions that show p are p + `shift` + any point of `loops`, each (count, step)."""

    positions: range
    shift: int = 0
    loops: tuple[tuple[int, int], ...] = ()


def _runs(a: Axis) -> list[_Run]:
    """The axis cut where its positions' copies in the padding stop moving in step with them."""
    ends = strips(a)
    if a.mode == "reflect" and sum(len(strip.lands) for strip in ends) > MOST_STEPS:
        raise NoFit(over_workspace=True)
    cuts = {0, a.size, *(end for strip in ends for end in (strip.lands.start, strip.lands.stop))}
    cuts.update(p for strip in ends if strip.step < 0 for p in strip.lands)  # a mirror's copies move the other way
    runs = []
    for p, stop in itertools.pairwise(sorted(cuts)):
        landing = [strip for strip in ends if p in strip.lands]
        if a.mode == "replicate" and landing:
            low, high = min(landing[0].positions[0], p), max(landing[-1].positions[-1], p)
            runs.append(_Run(range(p, stop), low - p, ((high - low + 1, 1),)))
        else:  # with three copies, the loops' fourth point lies past the padding, where no window reaches
            low, *others = sorted([p, *(strip.positions[(p - strip.first) * strip.step] for strip in landing)])
            runs.append(_Run(range(p, stop), low - p, tuple((2, other - low) for other in others)))
    return runs


def _products(problem: Conv, runs: Sequence[_Run] = ()) -> Gather:
    """The whole pass as one gather. A data gradient needs the `runs` that its x consists of.

    Loops are named by letters: batch, group, y's and x's channels, three positions, three taps, and the runs' own.
    """

    def grouped(view: View) -> View:
        return view.split(1, problem.groups, view.shape[1] // problem.groups)

    x, w, y = (grouped(problem.x), "ngcDHW"), (problem.w, "gkcTRS"), (grouped(problem.y), "ngkDHW")
    source, factor, result = {"forward": (x, w, y), "dgrad": (y, w, x), "wgrad": (x, y, w)}[problem.role]
    sizes: dict[object, int] = dict(zip(result[1] + factor[1], result[0].shape + factor[0].shape))
    sizes |= {(i, j): count for i, run in enumerate(runs) for j, (count, _) in enumerate(run.loops)}

    def steps(named: dict[object, int]) -> tuple[int, ...]:
        return tuple(named.get(loop, 0) for loop in sizes)

    indices = [Index(steps({loop: 1})) for loop in source[1][:3]]
    for i, (a, position, tap) in enumerate(zip(problem.axes, "DHW", "TRS")):
        if runs:
            copies: dict[object, int] = {(i, j): step for j, (_, step) in enumerate(runs[i].loops)}
            start = a.before + runs[i].positions.start + runs[i].shift
            indices.append(Index(steps({position: 1, tap: -a.dilation} | copies), start, a.stride))
        else:
            indices.append(Index(steps({position: a.stride, tap: a.dilation}), -a.before, 1, a.mode))
    shape, strides = tuple(sizes.values()), steps(dict(zip(factor[1], factor[0].strides)))
    epilogue = problem.epilogue if problem.role == "wgrad" else problem.epilogue.map(grouped)
    return Gather(source[0], result[0], tuple(indices), shape[6:], epilogue, factor[0].restrided(shape, strides))


def _whole_sums(problem: Conv) -> list[Conv | Gather]:
    if problem.role == "wgrad":
        return [_products(problem)]
    zeros, batch = problem._replace(padding_mode="zeros"), range(problem.batch)
    if problem.role == "forward":
        inner = [batch, *map(inner_outputs, problem.axes)]
        return [zeros, *(_products(cut(problem, box)) for box in shell(extents(problem), inner))]
    runs = [_runs(a) for a in problem.axes]
    if math.prod(map(len, runs)) > MOST_STEPS:
        raise NoFit(over_workspace=True)
    parts: list[Conv | Gather] = [zeros]
    for picks in itertools.product(*runs):
        if any(run.loops for run in picks):
            x = within(problem.x, [batch, *(run.positions for run in picks)])
            parts.append(_products(problem._replace(x=x), picks))
    return parts


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    if problem.padding_mode == "zeros" or problem.dtype in FLOAT8S:  # which gathers only copy
        return
    with contextlib.suppress(NoFit):
        planner.without(IN_PLACE.name).best(problem)
        return
    wide = problem.result.dtype == accumulator(problem.dtype)
    parts = _strip_by_strip(problem) if wide else _whole_sums(problem)
    solved = [(planner if isinstance(part, Conv) else planner.unforced).best(part) for part in parts]
    yield chain(*solved, main=solved[0], why=f"{problem.padding_mode} padding is summed in place")


IN_PLACE = Algorithm("in_place", Conv, propose, wraps=True, when="over_workspace")
