"""Says which layers the kernels serve, and turns a `Tiling` into launches."""

import math
from collections.abc import Iterator
from typing import Any

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Axis, Conv, Gather, View, cdiv, temporary
from ..depthwise.finals import repaired
from ..depthwise.stencil import Rule
from ..device import Gpu
from ..epilogue import Strided, finishing
from ..launch import Const, Launch, Wide, Written
from ..portable.tiling import divisor
from .kernels import Share, grouped_forward, grouped_weight
from .staging import Side
from .tables import Layout, Unit, plan
from .tiling import Layer, Tensor, Tiling, tasks, tilings

MOST_OCTETS = 8  # of a unit


def _flattened(view: View, lines: bool) -> View:
    """Without the depth axis. A sequence becomes one column, so that bands can cut it."""
    view = view.select(-3 % len(view.shape), 0)
    return view.swap(-1, -2) if lines else view


def _is_lines(problem: Conv) -> bool:
    return max(problem.axes[1][:3]) == 1 and not problem.before[1]


def _tensor(view: View, axes: tuple[Axis, ...], octets: int, written: bool) -> Tensor | None:
    flat = view.merge(2, 5)
    if flat is None or min(flat.strides) < 0 or flat.select(0, 0).reach[1] >= 2**28:
        return None
    planar = flat.vector(1) < 8
    if planar and (flat.vector(2) == 0 or (flat.align < 4 and not written)):
        return None
    return Tensor(flat, axes, planar, octets, written)


def _is_packed(w: View) -> bool:
    """Whether each group's filter fills an aligned run of memory, in any order, and the runs follow each other."""
    size = 1
    for stride, n in [*sorted((abs(s), n) for s, n in zip(w.strides[1:], w.shape[1:])), (w.strides[0], w.shape[0])]:
        if n > 1 and stride != size:
            return False
        size *= n
    return w.restrided((), (), w.reach[0]).align == 16


def layer_of(problem: Conv) -> Layer | None:
    """None for a layer that the kernels do not serve. A data gradient arrives as a forward pass, from `phases`."""
    weight, epilogue, (depth, *axes) = problem.role == "weight", problem.epilogue, problem.axes
    unit = Unit(8 // math.gcd(8, problem.c, problem.k), problem.c, problem.k)
    if (
        problem.role == "data"
        or problem.dtype not in ("float16", "bfloat16")
        or problem.padding_mode != "zeros"
        or min(problem.groups, problem.c, problem.taps) == 1
        or problem.groups % unit.merged
        or max(unit.inputs, unit.outputs) > MOST_OCTETS
        or max(depth[:3]) > 1
        or depth.before
        or max(max(axis.span, axis.stride, abs(axis.before), axis.after) for axis in axes) > 256
        or max(problem.w.size * unit.merged, problem.pixels) >= 2**30
    ):
        return None
    if not weight:
        bias = epilogue.bias and epilogue.bias.select(1, 0)
        if problem.y.dtype != problem.dtype or not _is_packed(problem.w) or (bias and any(bias.reach)):
            return None
    axes = axes[::-1] if _is_lines(problem) else axes
    x = _tensor(problem.x, tuple(axes), unit.inputs, False)
    y = _tensor(problem.y, tuple(Axis(axis.out, axis.out, 1, 1, 1, 0) for axis in axes), unit.outputs, not weight)
    residual = epilogue.residual is not None and not weight
    return x and y and Layer(weight, x, y, unit, problem.groups // unit.merged, residual)


def _side(layer: Layer, tiling: Tiling, which: int, offset: int) -> tuple[Side, Layout]:
    """x or y, as a kernel argument and at compile time."""
    tensor, (rows, columns), units = (layer.x, layer.y)[which], tiling.task.patch, tiling.crew.units
    (down, across), view, pixels, high = tensor.axes, tensor.view, tiling.pixels[which], tiling.down * rows
    last = (cdiv(across.out, columns) - 1) * columns * across.stride
    edges = [n for n in tensor.offsets(1, columns) if layer.weight or n < 0 or last + n >= tensor.width]
    ragged = tensor.vector(high) == 1 and not tensor.written
    vector, words = tensor.vector(high) + ragged, tensor.words(columns, layer.weight)
    pitch = tensor.pitch(pixels, units)
    side = Side(
        pointer=Written(view) if tensor.written else view,
        batch_stride=Wide(view.strides[0] * (view.shape[0] > 1)),
        stride=view.strides[1 if tensor.planar else 2],
        channels=view.shape[1],
        size=view.shape[2],
        width=tensor.width if tensor.width > 1 else Const(1),
        lead=-down.before * tensor.width - across.before,
        advance=high * down.stride * tensor.width,
        pixels=pixels,
        pitch=pitch if tensor.planar else Const(pitch),
        offset=offset,
    )
    return side, Layout(tensor.planar, 8 * tensor.octets * units, vector, ragged, words, tuple(edges))


def schedule(problem: Conv, layer: Layer, tiling: Tiling, planner: Planner[Gpu]) -> Schedule:
    gpu, unit, crew, patch, stages = planner.device, layer.unit, tiling.crew, tiling.task.patch, tiling.stages
    (rows, across), slabs, lines = layer.patches(patch), cdiv(layer.units, crew.units), _is_lines(problem)
    bands, blocks, warps = cdiv(rows, tiling.down), slabs * tiling.workers, crew.threads // 32
    x, source = _side(layer, tiling, 0, 0)
    y, dense = _side(layer, tiling, 1, tiling.nbytes[0] * (1 if layer.weight else stages))
    dealt = tiling.workers, problem.batch * bands, divisor(bands), tiling.down, divisor(across), rows
    share = Share(layer.units, divisor(slabs), *dealt, sum(tiling.nbytes[: 1 + layer.weight]))
    rules = tuple(Rule.of(axis, False) for axis in layer.x.axes)
    arguments: dict[str, Any] = {"x": x, "y": y, "share": share, "WAITS": gpu.sm >= 90}
    arguments["P"] = plan(layer.weight, problem.dtype, rules, patch, unit, crew, (source, dense), stages)

    def launched(kernel: Any, **more: Any) -> Schedule:
        launch = Launch(
            kernel, (blocks,), arguments | more, warps, 1, tiling.registers, tiling.shared, waits=gpu.sm >= 90
        )
        why = "bands of rows move in their own layout, and the filter stays in registers"
        why += f"; {unit.merged} groups to a block-diagonal tile" * (unit.merged > 1)
        tiles = {"patch": f"{patch[0]}x{patch[1]}", "rows": tiling.down * patch[0], **crew._asdict()}
        return Schedule((launch,), tiling.cost, why, tiles | {"stages": stages, "resident": tiling.resident})

    if layer.weight:
        shape = (tiling.workers, layer.units, *problem.w.shape[3:], unit.merged, unit.c, unit.merged, unit.k)
        partials = temporary("partials", shape, "float32")
        main = launched(grouped_weight, partials=Written(partials))
        steps = partials.strides
        diagonal = (steps[1], steps[5] + steps[7], steps[8], steps[6], *steps[2:5], steps[0])
        source_view = partials.restrided((layer.units, unit.merged, *problem.w.shape[1:], shape[0]), diagonal)

        def split(view: View) -> View:
            return view.split(0, layer.units, unit.merged)

        total = planner.beside(partials).best(Gather.copy(source_view, split(problem.w), problem.epilogue.map(split)))
        main = chain(main, total, main=main)
        overhang = any(axis.out % n for axis, n in zip(layer.x.axes, patch))
        return repaired(problem, main, None, gpu) if overhang else main
    flags = temporary("flags", (blocks * warps,), "int32") if unit.merged > 1 else None
    w = _flattened(problem.w, lines)
    main = launched(
        grouped_forward,
        w=Strided(w, w.strides),
        origin=-w.reach[0],
        how=finishing(problem.epilogue, problem.dtype, lambda view: _flattened(view, lines)),
        flags=flags and Written(flags),
    )
    return repaired(problem, main, flags, gpu) if flags else main


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    gpu = planner.device
    if gpu.sm < 80 or (layer := layer_of(problem)) is None:
        return
    found: list[Tiling] = []
    for task in tasks(layer, gpu):
        if planner.allows((task.patch, task.parts)):
            ranked = sorted(tilings(layer, task, gpu), key=lambda tiling: -tiling.cost)
            found += [*{(tiling.crew, tiling.resident > 1): tiling for tiling in ranked}.values()]
    for tiling in planner.shortlist(found, lambda tiling: tiling.cost):
        yield planner.marked(schedule(problem, layer, tiling, planner), (tiling.task.patch, tiling.task.parts))


GROUPED = Algorithm("grouped", Conv, propose, when="asked")
