"""Turns a `Tiling` into launches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Conv, Gather, cdiv, temporary
from ..common.epilogue import epilogue_params
from ..common.integers import divisor
from ..depthwise.finals import repaired
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Const, Launch, Wide, Written
from .blocks import Share
from .costs import Task
from .kernels import Filter, grouped_forward, grouped_weight
from .layers import Layer, flattened, layer_of
from .staging import Side
from .tables import Layout, plan
from .tiling import Tiling, tasks, tilings

TIMED, TIMED_ALIKE = 16, 6  # tilings that are worth timing, and how many of them may share a patch


def _side(layer: Layer, tiling: Tiling, which: int, offset: int) -> tuple[Side, Layout]:
    """The source or the dense tensor, as a kernel argument and at compile time."""
    patched, band, units = tiling.task.sides[which], tiling.bands[which], tiling.crew.units
    (view, width, _, planar, octets, written), (rows, columns) = patched.tensor, patched.reaches
    side = Side(
        pointer=Written(view) if written else view,
        batch_stride=Wide(view.strides[0] * (view.shape[0] > 1)),
        stride=view.strides[1 if planar else 2],
        channels=view.shape[1],
        size=view.shape[2],
        width=width if width > 1 else Const(1),
        lead=rows.lead * width + columns.lead,
        advance=band.advance,
        pixels=band.pixels,
        pitch=band.pitch(units) if planar else Const(band.pitch(units)),
        offset=offset,
    )
    last = (cdiv(layer.dense.width, columns.outs) - 1) * columns.ins
    edges = tuple(n for n in patched.offsets(1) if layer.weight or n < 0 or last + n >= width)
    ragged = planar and not written and view.vector(2) < band.vector
    return side, Layout(
        planar, 8 * octets * units, band.vector, ragged, band.flat, patched.words, (rows.ins, columns.ins), edges
    )


def schedule(problem: Conv, layer: Layer, tiling: Tiling, planner: Planner[Gpu]) -> Schedule:
    gpu, unit, crew, patch, stages = planner.device, layer.unit, tiling.crew, tiling.task.patch, tiling.stages
    (rows, across), slabs = map(cdiv, layer.sizes, patch), cdiv(layer.units, crew.units)
    bands, blocks, warps = cdiv(rows, tiling.down), slabs * tiling.workers, crew.warps
    nbytes = [band.nbytes(crew.units) for band in tiling.bands]
    x, source = _side(layer, tiling, 0, 0)
    y, dense = _side(layer, tiling, 1, nbytes[0] * (1 if layer.weight else stages))
    dealt = tiling.workers, problem.batch * bands, divisor(bands), tiling.down, divisor(across), rows
    share = Share(layer.units, divisor(slabs), *dealt, sum(nbytes[: 1 + layer.weight]), nbytes[1])
    arguments: dict[str, Any] = {"x": x, "y": y, "share": share, "PDL": gpu.sm >= 90}
    arguments["P"] = plan(layer.weight, problem.dtype, layer.source.rules, unit, crew, (source, dense), stages)

    def launched(kernel: Any, **more: Any) -> Schedule:
        registers = min(512 // cdiv(warps * tiling.resident, 4) // 8 * 8, 255)
        launch = Launch(kernel, (blocks,), arguments | more, warps, 1, registers, tiling.shared, pdl=gpu.sm >= 90)
        why = "bands of rows move in their own layout, and the filter stays in registers"
        why += f"; {unit.merged} groups to a block-diagonal tile" * (unit.merged > 1)
        tiles = {"patch": f"{patch[0]}x{patch[1]}", "rows": tiling.down * patch[0], **crew._asdict()}
        return Schedule((launch,), tiling.cost, why, tiles | {"stages": stages, "resident": tiling.resident})

    if layer.weight:
        last = problem.w.strides[2] == 1
        order = (0, 1, 2, 4, 5, 6, 3) if last else None
        partials = temporary("partials", (tiling.workers, *problem.w.shape), "float32", order)
        steps = Const(1 if last else layer.taps), Const(unit.c if last else 1)
        main = launched(grouped_weight, partials=Written(partials), steps=steps)
        total = Gather.copy(partials.permute(*range(1, 7), 0), problem.w, problem.epilogue)
        main = chain(main, planner.beside(partials).best(total), main=main)
        return repaired(problem, main, None, gpu) if _overhangs(layer, tiling.task) else main
    flags = temporary("flags", (blocks * crew.multipliers,), "int32") if unit.merged > 1 else None
    w = flattened(problem.w.swap(1, 2) if problem.role == "dgrad" else problem.w, problem)
    epilogue = epilogue_params(problem.epilogue, problem.dtype, lambda view: flattened(view, problem))
    spread = Filter(w, tuple(s + s // layer.run * layer.gap for s in w.strides), divisor(layer.run), layer.gap)
    main = launched(grouped_forward, w=spread, epilogue=epilogue, flags=flags and Written(flags))
    return repaired(problem, main, flags, gpu) if flags else main


def _overhangs(layer: Layer, task: Task) -> bool:
    """Whether a weight gradient multiplies real pixels by the zeros of outputs that do not exist."""
    return layer.weight and any(size % n for size, n in zip(layer.sizes, task.patch))


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if planner.device.sm < 80 or (layer := layer_of(problem)) is None:
        return

    def rank(tiling: Tiling) -> float:
        return tiling.cost + LAUNCH_COST * _overhangs(layer, tiling.task)

    ranked = (sorted(tilings(layer, task, planner), key=rank)[:TIMED_ALIKE] for task in tasks(layer, planner))
    for tiling in planner.shortlist(itertools.chain(*ranked), rank)[:TIMED]:
        found, crew = schedule(problem, layer, tiling, planner), tiling.crew
        route = planner.chose((tiling.task.patch, crew.parts), (tiling.height, crew.units), crew)
        yield replace(found, route=found.route | route)


GROUPED = Algorithm("grouped", Conv, propose)
