"""A layer as transforms around one float16 product for each point.

Each transformed axis halves the products and makes the tensors between the steps half as large again. The other axes
stay a direct convolution, with one group for each point; where none is left, the points are the batch of a GEMM. A data
gradient arrives as a forward pass, from the `phases` rewrite.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ....planning import NoFit, Planner, Schedule, chain
from ....planning.rewrites.pieces import count, extents, fitted, halvings
from ....planning.rewrites.relayout import LAST, arranged
from ....problem import Axis, Conv, Epilogue, Gather, Gemm, View, cdiv, round_up, temporary
from ....problem.views import Shape
from ....problem.winograd import F43, FilterTransform
from ..common.integers import NARROW
from ..costs.winograd import WinogradRates, transform_time
from ..device import Gpu
from ..jit.launch import LAUNCH_COST
from .transforms_plan import FILTER_TOP, Axes, filter_transform, input_transform, matrices, output_transform

TYPES = ("float16", "bfloat16", "float32")
FEWEST_CHANNELS = 16
LAUNCHES = 5  # of one piece
ROUNDINGS = 3.7e-4  # the relative L2 error of three roundings to float16: the input, the filter and the product
MOST_ERROR = 4.05e-3  # which leaves a result in bfloat16, with its own 1.7e-3, under 0.45%
FORMS = 3  # that are planned in full, of those whose floor is lowest


def _serves(problem: Conv) -> bool:
    """Channels come in whole 16-byte vectors. A window that holds only padding must give exactly zero."""
    kind = problem.role, problem.precision, problem.padding_mode, problem.groups
    if kind != ("forward", "fastest", "zeros", 1) or problem.dtype not in TYPES or problem.y.dtype not in TYPES:
        return False
    wide = all(n >= FEWEST_CHANNELS and n % 8 == 0 for n in (problem.c, problem.k))
    return wide and all(max(axis.before, axis.after) < axis.span for axis in problem.axes)


def _transformable(axis: Axis) -> bool:
    """With one output, or one input, the six points are more than the direct products."""
    return (axis.taps, axis.stride, axis.dilation) == (F43.taps, 1, 1) and min(axis.size, axis.out) > 1


def _magnification(axis: Axis) -> float:
    """Of the roundings' relative error on white noise: 2.19, or more where padding and a partial tile weigh in."""
    (b, g, a), tiles = matrices(), cdiv(axis.out, F43.outs)
    noise = signal = 0.0
    for tile, repeats in (0, 1), (1, max(tiles - 2, 0)), (tiles - 1, min(tiles - 1, 1)):
        inside = [0 <= tile * F43.outs + j - axis.before < axis.size for j in range(F43.points)]
        points = [math.hypot(*itertools.compress(image, inside)) * math.hypot(*taps) for image, taps in zip(b, g)]
        for i in range(min(F43.outs, axis.out - tile * F43.outs)):
            noise += repeats * sum((entry * point) ** 2 for entry, point in zip(a[i], points))
            signal += repeats * sum(inside[i : i + F43.taps])
    return math.sqrt(noise / signal)


def _is_accurate(problem: Conv, axes: Axes) -> bool:
    """One axis always is."""
    return len(axes) == 1 or ROUNDINGS * math.prod(_magnification(problem.axes[i]) for i in axes) <= MOST_ERROR


def _is_gemm(problem: Conv, axes: Axes) -> bool:
    return all(i in axes or (a.taps, a.stride, a.size) == (1, 1, a.out) for i, a in enumerate(problem.axes))


def _between(problem: Conv, axes: Axes) -> tuple[View, View]:
    """The input's points and the products, each (n, channels, tiles..., points). A convolution's groups must be
    neighbours in a pixel; a GEMM's matrices each lie in one piece."""
    order = (5, *LAST) if _is_gemm(problem, axes) else (0, 2, 3, 4, 5, 1)

    def points(name: str, view: View) -> View:
        tiles = (cdiv(problem.y.shape[2 + i], F43.outs) if i in axes else view.shape[2 + i] for i in range(3))
        return temporary(name, (*view.shape[:2], *tiles, F43.points ** len(axes)), "float16", order)

    return points("input points", problem.x), points("products", problem.y)


def _product(problem: Conv, axes: Axes, v: View, u: View, m: View) -> Conv | Gemm:
    scale = Epilogue(alpha=2.0**-FILTER_TOP)
    if _is_gemm(problem, axes):
        a, b, result = (view.permute(5, *LAST).merge(1, 5) or view for view in (v, u, m))
        return Gemm(a, b.swap(1, 2), result, scale)
    x, y = (view.permute(0, 5, 1, 2, 3, 4).merge(1, 3) or view for view in (v, m))
    before = tuple(0 if i in axes else n for i, n in enumerate(problem.before))
    return Conv("forward", x, u.permute(5, 0, 1, 2, 3, 4), y, problem.stride, problem.dilation, before, epilogue=scale)


def _floor(problem: Conv, axes: Axes, gpu: Gpu) -> float:
    """Microseconds that this form takes at least, with its filter transformed already."""
    (v, m), transform = _between(problem, axes), filter_transform(problem.w.select(0, 0), axes)
    moved = transform_time(problem.x.nbytes + v.nbytes + m.nbytes + problem.y.nbytes, len(axes), gpu)
    product = gpu.floor(_product(problem, axes, v, transform.result, m))
    return LAUNCHES * LAUNCH_COST + moved + product


def _piece(problem: Conv, planner: Planner[Gpu], filter: FilterTransform) -> Schedule:
    """The transforms read and write channels-last; other layouts are copied."""
    gpu, axes, epilogue = planner.device, filter.axes, problem.epilogue
    (v, m), x, y = _between(problem, axes), arranged(problem.x, LAST), arranged(problem.y, LAST)
    if max(v.size, m.size) // filter.result.shape[5] >= NARROW:  # the kernels count rows and blocks in 32 bits
        raise NoFit(over_workspace=True)
    copying = Epilogue()
    if y is not problem.y and (epilogue.residual or epilogue.expression):  # whose tensors are likely laid out as y is
        y, epilogue, copying = temporary("sums", y.shape, "float32", LAST), copying, epilogue
    before = tuple(n if i in axes else 0 for i, n in enumerate(problem.before))
    exponents = temporary("exponents", (problem.batch, 2), "int32")
    room = planner.beside(v, m, exponents, *(view for view in (x, y) if view not in (problem.x, problem.y)))
    assert filter.exponents
    main = room.best(_product(problem, axes, v, filter.result, m))
    return chain(
        *([room.best(Gather.copy(problem.x, x))] if x is not problem.x else []),
        input_transform(x, problem.prologue, v, exponents, before, axes, gpu),
        main,
        output_transform(m, y, exponents, filter.exponents, epilogue, axes, gpu),
        *([room.best(Gather.copy(y, problem.y, copying))] if y is not problem.y else []),
        main=replace(main, why=""),
    )


def _shapes(problem: Conv, axes: Axes, spare: float, each: float) -> Iterator[Shape]:
    """Ever smaller pieces of whole tiles, while the microseconds that `each` further one costs are to `spare`."""
    for shape in halvings(problem):
        whole = (round_up(n, F43.outs) if i in axes else n for i, n in enumerate(shape, -1))
        shape = tuple(map(min, whole, extents(problem)))
        if (count(problem, shape) - 1) * each > spare:
            return
        yield shape


def _schedule(problem: Conv, axes: Axes, planner: Planner[Gpu]) -> Schedule:
    gpu, filter = planner.device, filter_transform(problem.w.select(0, 0), axes)
    room = planner.beside(filter.result).without("chunks")
    each = LAUNCHES * LAUNCH_COST + filter.result.nbytes / gpu.bandwidth
    shapes = _shapes(problem, axes, planner.ceiling - _floor(problem, axes, gpu), each)
    main = fitted(problem, room, partial(_piece, filter=filter), shapes)
    tile, along = "x".join("4" * len(axes)), ", ".join("dhw"[axis] for axis in axes)
    whole = chain(room.best(filter), main, main=main, why=f"F({tile}) along {along}, with float16 between the steps")
    cost = whole.cost * gpu.rates[WinogradRates].caution
    return replace(whole, cost=cost, tiles={"axes": along.replace(", ", "")}, category="standard")


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if not _serves(problem):
        return
    able = [i for i in (2, 0, 1) if _transformable(problem.axes[i])]  # of equals, w: its tiles share the nearest pixels
    counts = (1, 2) if problem.prologue else (1, 2, 3)  # with three, each pixel is loaded for several planes
    forms = [tuple(sorted(axes)) for n in counts for axes in itertools.combinations(able, n)]
    floors = {
        axes: _floor(problem, axes, planner.device)
        for axes in forms
        if planner.allows(axes) and _is_accurate(problem, axes)
    }
    left = math.inf if planner.exhaustive else FORMS
    for axes in sorted(floors, key=floors.__getitem__):
        if left and floors[axes] < planner.ceiling:
            with contextlib.suppress(NoFit):
                schedule = _schedule(problem, axes, planner)
                left -= 1
                if not planner.exhaustive:
                    planner = replace(planner, ceiling=min(planner.ceiling, schedule.cost))
                yield planner.marked(schedule, axes)
