"""The launches of the transforms, and the matrices and powers of two that they are given."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from ....planning import NoFit, Planner, Schedule, chain
from ....planning.rewrites.relayout import LAST
from ....problem import Buffer, Epilogue, Gather, Prologue, View, cdiv, round_up, temporary
from ....problem.expression import Expression, Op
from ....problem.views import Shape
from ....problem.winograd import F43, FilterTransform, Matrix, matrix_of
from ..common.epilogue import ExpressionParams, epilogue_params, strided
from ..common.expression import function_of, instructions
from ..common.integers import divisor, power_of_two
from ..common.store.channel_sums_plan import stages
from ..costs.winograd import WinogradRates, transform_time
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Const, Launch, Written
from .output_kernel import Norm, winograd_output
from .ranges_kernel import BIAS, winograd_filter_norm, winograd_guess
from .transforms_kernel import Form, Tiles, winograd_filter, winograd_input, winograd_input_again
from .vectors import PrologueParams, vectors

Axes = tuple[int, ...]
"""The spatial axes that are transformed, of 0, 1 and 2."""

FILTER_TOP = 14  # a channel's magnitudes sum to under 2^14, and the product is scaled by 2^-14
OUTER_SHRINK = 3  # a row of B sums to under 2^3, so the planes that it joins stay within their bound, and finite
LARGEST = 60_000  # float16's 65,504, less room for roundings
REDO_BLOCKS = 2  # for each multiprocessor, in the launch that nearly always has nothing to do
NORM_WIDTH = 64  # channels of a chunk: eight lanes of 16 bytes
NORM_AREA = 12288  # values that a block normalises at once: up to 96 for each thread
MOST_NORM_CHANNELS = 1024


class ThreadMap(NamedTuple):
    """A block of four warps takes `rows` tiles' `vector` channels."""

    rows: int
    vector: int
    registers: int


# By the number of axes. A 6 x 6 tile of four channels is 144 numbers, and three such blocks fit a multiprocessor. With
# three axes a plane is loaded beside the running total. An input's points stay 144 numbers throughout, and would spill.
THREAD_MAPS = {1: ThreadMap(256, 4, 96), 2: ThreadMap(128, 4, 168), 3: ThreadMap(128, 2, 168)}
INPUT_THREAD_MAPS = THREAD_MAPS | {2: ThreadMap(128, 2, 96)}


class Matrices(NamedTuple):
    image: Matrix
    filter: Matrix
    outputs: Matrix


@cache
def matrices() -> Matrices:
    """B, G and A'. The magnitudes in each row of G sum to 1, so that all points use float16's range alike."""
    b, g, a = (matrix_of(F43, tensor) for tensor in ("image", "filter", "outputs"))
    norms = [sum(map(abs, row)) for row in g]
    outputs = tuple(tuple(row[i] * norm for row, norm in zip(a, norms)) for i in range(F43.outs))
    return Matrices(b, tuple(tuple(entry / norm for entry in row) for row, norm in zip(g, norms)), outputs)


def _image_top(axes: Axes) -> int:
    """The largest bound on a tile's values, as a power of two, under which all its points fit float16."""
    gain = max(sum(map(abs, row)) for row in matrices().image)
    return math.floor(math.log2(LARGEST / gain ** min(len(axes), 2)))


def _form(axes: Axes, span: int, matrix: Matrix, outer: Matrix, shift: int, threads: ThreadMap) -> Form:
    """For tiles of `span` pixels along each axis. `outer` counts only if there are three."""
    shape = tuple(span if axis in axes[-2:] else 1 for axis in range(3))
    steps = tuple(F43.outs if axis in axes else 1 for axis in range(3))
    return Form(matrix, outer if len(axes) == 3 else None, shape, steps, shift, *threads)


def _launch(
    kernel: Any, pixels: View, points: View, before: Shape, form: Form, gpu: Gpu, steps: int = 1, **arguments: Any
) -> Launch:
    """Blocks of `steps` times the form's rows for all tiles of all samples, and with three axes for each plane."""
    samples, channels, *counts, _ = points.shape
    across = cdiv(channels, form.vector)
    rows = across * math.prod(counts)
    tiles = Tiles(divisor(across), divisor(counts[2]), divisor(counts[1]), rows, pixels.shape[2:], before)
    blocks, pdl = cdiv(rows, steps * form.rows) * (len(form.outer) if form.outer else 1), gpu.sm >= 90
    arguments |= {"tiles": tiles, "blocks": blocks, "F": form, "PDL": pdl}
    return Launch(kernel, (samples * blocks,), arguments, registers=form.registers, pdl=pdl)


def _to_points(kernel: Any, x: View, v: View, before: Shape, form: Form, gpu: Gpu, **arguments: Any) -> Launch:
    views: dict[str, Any] = {"x": vectors(x, form.vector), "v": vectors(v, form.vector, written=True)}
    return _launch(kernel, x, v, before, form, gpu, **views, **arguments)


def input_transform(
    x: View, prologue: Prologue | None, v: View, exponents: View, before: Shape, axes: Axes, gpu: Gpu
) -> Schedule:
    """Channels-last x into v (n, c, tiles..., points), and each sample's two `exponents`."""
    samples, pdl, b = x.shape[0], gpu.sm >= 90, matrices().image
    outer = tuple(tuple(entry / 2**OUTER_SHRINK for entry in row) for row in b)
    form = _form(axes, F43.points, b, outer, _image_top(axes) + BIAS.value, INPUT_THREAD_MAPS[len(axes)])
    shared: dict[str, Any] = {"exponents": Written(exponents), "prologue": None}
    expression = _lean(prologue.expression, x.dtype) if prologue else None
    if prologue:
        tables = tuple(vectors(view, form.vector) for view in prologue.operands)
        shared["prologue"] = PrologueParams(tables, Const(function_of(expression)))
    probing = {"x": strided(x), "sizes": x.shape[1:], "PDL": pdl, **shared}
    first = _to_points(winograd_input, x, v, before, form, gpu, **shared)
    few = min(first.arguments["blocks"], cdiv(REDO_BLOCKS * gpu.multiprocessors, samples))
    arguments = {**first.arguments, "exponents": exponents, "programs": few}
    again = replace(first, kernel=winograd_input_again, grid=(samples * few,), arguments=arguments, registers=255)
    steps = Launch(winograd_guess, (samples,), probing, pdl=pdl), first, again
    # The frames that two tiles share have left L2 before the second comes.
    read = x.nbytes * max(v.shape[2] * F43.points / x.shape[2], 1) if 0 in axes else x.nbytes
    time = transform_time(read + v.nbytes, len(axes), gpu, v.size * instructions(expression))
    return Schedule(steps, len(steps) * LAUNCH_COST + time)


def _lean(expression: Expression, dtype: str) -> Expression:
    """The transform leaves few issue slots, so the steps on the way to the result are not rounded as that is."""
    leaner = {("round", dtype): "copy", ("sigmoid", None): "flushed_sigmoid"}
    ops = tuple(Op(leaner.get((op.name, op.detail), op.name), op.inputs, op.detail) for op in expression.ops)
    return expression._replace(ops=ops)


def _functions(epilogue: Epilogue, dtype: str) -> tuple[Any, ...]:
    """The last fields of `ExpressionParams`."""
    if epilogue.expression is None:
        return ()
    expression = _lean(epilogue.expression, dtype)
    if not epilogue.sums_channels:
        return (Const(function_of(expression)),)
    if (parts := stages(expression, len(epilogue.operands), dtype)) is None:
        raise NoFit(over_workspace=False)
    per_element, per_pixel, *terms = (Const(function_of(e)) for e in (parts.per_element, parts.per_pixel, *parts.terms))
    return per_element, tuple(terms), per_pixel


def _norm(channels: int, form: Form) -> Norm:
    if channels > MOST_NORM_CHANNELS:
        raise NoFit(over_workspace=False)
    across, area = channels // form.vector, math.prod(form.shape)
    tiles = form.rows // math.gcd(form.rows, across)  # the fewest that fill whole steps
    width = NORM_WIDTH if channels % NORM_WIDTH == 0 else NORM_WIDTH // 2
    pixels = min(tiles * area, power_of_two(NORM_AREA // round_up(channels, width) + 1) // 2)
    return Norm(channels, tiles, tiles * across // form.rows, pixels, max(width, 128 * 8 // pixels))  # a vector each


def output_transform(
    m: View, y: View, exponents: View, filter_exponents: View, epilogue: Epilogue, axes: Axes, gpu: Gpu
) -> Schedule:
    a, shift = matrices().outputs, OUTER_SHRINK * (len(axes) == 3) - _image_top(axes) - 2 * BIAS.value
    form = _form(axes, F43.outs, tuple((row[0], row[1], row[3], row[5]) for row in a), a, shift, THREAD_MAPS[len(axes)])
    norm = _norm(y.shape[1], form) if epilogue.sums_channels else None
    read, written = (partial(vectors, vector=8 if norm else form.vector, written=written) for written in (False, True))
    further = y.size * instructions(epilogue.expression and _lean(epilogue.expression, y.dtype))
    time = transform_time(m.nbytes + y.nbytes + epilogue.bytes, len(axes), gpu, further)
    added: dict[str, Any] = {name: view and read(view) for name, view in zip(("bias", "residual"), epilogue[:2])}
    views = tuple(map(read, epilogue.operands)), epilogue.skip and written(epilogue.skip)
    arguments = {
        "m": read(m),
        "y": written(y),
        "scales": (exponents, filter_exponents),
        "epilogue": epilogue_params(epilogue, y.dtype)._replace(**added),
        "expression": ExpressionParams(*views, *_functions(epilogue, y.dtype)),
        "N": norm,
    }
    launch = _launch(winograd_output, y, m, (0, 0, 0), form, gpu, norm.steps if norm else 1, **arguments)
    return Schedule((launch,), LAUNCH_COST + time * (gpu.rates[WinogradRates].channel_sums if norm else 1))


def filter_transform(w: View, axes: Axes) -> FilterTransform:
    """For w (k, c, taps...). At each point the result is a channels-last filter."""
    k, c, *taps = w.shape
    shape = (k, c, *(1 if axis in axes else n for axis, n in enumerate(taps)), F43.points ** len(axes))
    u = temporary("", shape, "float16", (5, *LAST))
    buffer = Buffer("filter points", nbytes=u.nbytes + 4 * k)
    return FilterTransform(w, u._replace(buffer=buffer), View(buffer, "int32", (k,), (1,), u.nbytes // 4), axes)


def propose_filter(problem: FilterTransform, planner: Planner[Gpu]) -> Iterator[Schedule]:
    (w, u, exponents, axes), gpu, copies = problem, planner.device, []
    if exponents is None:
        return
    if w.vector(1) * w.itemsize != 16 or not w.merge(2, 5):
        w = temporary("filter last", w.shape, w.dtype, LAST)
        copies.append(planner.beside(w).best(Gather.copy(problem.source, w)))
    k, c, *taps = w.shape
    norm = {"w": vectors(w.merge(2, 5) or w, 8), "channels": c, "taps": math.prod(taps), "PDL": gpu.sm >= 90}
    norm |= {"direct_taps": float(math.prod(u.shape[2:5])), "exponents": Written(exponents)}
    form = _form(axes, F43.taps, matrices().filter, matrices().filter, FILTER_TOP + BIAS.value, THREAD_MAPS[len(axes)])
    steps = (
        Launch(winograd_filter_norm, (k,), norm, pdl=gpu.sm >= 90),
        _to_points(winograd_filter, w, u, (0, 0, 0), form, gpu, exponents=exponents),
    )
    rates = gpu.rates[WinogradRates]
    main = Schedule(steps, rates.filter_latency + rates.filter * (problem.bytes + w.nbytes) / gpu.bandwidth)
    yield chain(*copies, main, main=main)
