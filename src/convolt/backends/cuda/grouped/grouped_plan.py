"""Chooses a `GroupedConfig` for the grouped kernels, and turns it into launches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Conv, Gather, cdiv, temporary
from ..common.epilogue import epilogue_params
from ..common.integers import divisor
from ..common.repair_plan import repaired
from ..costs.multiprocessor import MOST_REGISTERS, SCHEDULERS
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Const, Launch, Wide, Written
from .configs import LANE_REGISTERS, GroupedConfig, configs, tasks
from .copy_kernel import TensorParams
from .costs import WarpTask
from .grouped_kernel import FilterParams, grouped_forward, grouped_wgrad
from .layers import Layer, flattened, layer_of
from .pipeline_kernel import TileScheduler
from .tables import TileLayout, kernel_table

TIMED, TIMED_ALIKE = 16, 6  # configs that are worth timing, and how many of them may share a patch


def _tensor_params(layer: Layer, config: GroupedConfig, which: int, offset: int) -> tuple[TensorParams, TileLayout]:
    """The source or the dense tensor, as a kernel argument and at compile time."""
    access, band, units = config.task.accesses[which], config.bands[which], config.roles.units
    (view, width, _, channels_first, octets, written), (rows, columns) = access.tensor, access.footprints
    tensor = TensorParams(
        pointer=Written(view) if written else view,
        batch_stride=Wide(view.strides[0] * (view.shape[0] > 1)),
        stride=view.strides[1 if channels_first else 2],
        channels=view.shape[1],
        size=view.shape[2],
        width=width if width > 1 else Const(1),
        lead=rows.lead * width + columns.lead,
        advance=band.advance,
        pixels=band.pixels,
        pitch=band.pitch(units) if channels_first else Const(band.pitch(units)),
        offset=offset,
    )
    last = (cdiv(layer.dense.width, columns.outs) - 1) * columns.ins
    edges = tuple(n for n in access.offsets(1) if layer.wgrad or n < 0 or last + n >= width)
    ragged = channels_first and not written and view.vector(2) < band.vector
    return tensor, TileLayout(
        channels_first, 8 * octets * units, band.vector, ragged, band.flat, access.words, (rows.ins, columns.ins), edges
    )


def schedule(problem: Conv, layer: Layer, config: GroupedConfig, planner: Planner[Gpu]) -> Schedule:
    gpu, unit, roles, patch, stages = planner.device, layer.unit, config.roles, config.task.patch, config.stages
    (rows, across), slabs = map(cdiv, layer.sizes, patch), cdiv(layer.units, roles.units)
    bands, blocks, warps = cdiv(rows, config.down), slabs * config.workers, roles.warps
    nbytes = [band.nbytes(roles.units) for band in config.bands]
    x, source = _tensor_params(layer, config, 0, 0)
    y, dense = _tensor_params(layer, config, 1, nbytes[0] * (1 if layer.wgrad else stages))
    sched = TileScheduler(
        units=layer.units,
        slabs=divisor(slabs),
        workers=config.workers,
        tiles=problem.batch * bands,
        bands=divisor(bands),
        down=config.down,
        across=divisor(across),
        rows=rows,
        stage=sum(nbytes[: 1 + layer.wgrad]),
        result=nbytes[1],
    )
    arguments: dict[str, Any] = {"x": x, "y": y, "sched": sched, "PDL": gpu.sm >= 90}
    arguments["P"] = kernel_table(layer.wgrad, problem.dtype, layer.source.rules, unit, roles, (source, dense), stages)

    def launched(kernel: Any, **more: Any) -> Schedule:
        registers = min(LANE_REGISTERS // cdiv(warps * config.resident, SCHEDULERS) // 8 * 8, MOST_REGISTERS)
        launch = Launch(kernel, (blocks,), arguments | more, warps, 1, registers, config.shared, pdl=gpu.sm >= 90)
        why = "bands of rows move in their own layout, and the filter stays in registers"
        why += f"; {unit.merged} groups to a block-diagonal tile" * (unit.merged > 1)
        tiles = {"patch": f"{patch[0]}x{patch[1]}", "rows": config.down * patch[0], **roles._asdict()}
        return Schedule((launch,), config.cost, why, tiles | {"stages": stages, "resident": config.resident})

    if layer.wgrad:
        last = problem.w.strides[2] == 1
        order = (0, 1, 2, 4, 5, 6, 3) if last else None
        partials = temporary("partials", (config.workers, *problem.w.shape), "float32", order)
        steps = Const(1 if last else layer.taps), Const(unit.c if last else 1)
        main = launched(grouped_wgrad, partials=Written(partials), steps=steps)
        total = Gather.copy(partials.permute(*range(1, 7), 0), problem.w, problem.epilogue)
        main = chain(main, planner.beside(partials).best(total), main=main)
        return repaired(problem, main, None, planner) if _overhangs(layer, config.task) else main
    nan_flags = temporary("flags", (blocks * roles.consumers,), "int32") if unit.merged > 1 else None
    w = flattened(problem.w.swap(1, 2) if problem.role == "dgrad" else problem.w, problem)
    epilogue = epilogue_params(problem.epilogue, problem.dtype, lambda view: flattened(view, problem))
    filter_params = FilterParams(
        w, tuple(s + s // layer.run * layer.gap for s in w.strides), divisor(layer.run), layer.gap
    )
    main = launched(grouped_forward, w=filter_params, epilogue=epilogue, nan_flags=nan_flags and Written(nan_flags))
    return repaired(problem, main, nan_flags, planner) if nan_flags else main


def _overhangs(layer: Layer, task: WarpTask) -> bool:
    """Whether a weight gradient multiplies real pixels by the zeros of outputs that do not exist."""
    return layer.wgrad and any(size % n for size, n in zip(layer.sizes, task.patch))


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if planner.device.sm < 80 or (layer := layer_of(problem)) is None:
        return

    def rank(config: GroupedConfig) -> float:
        return config.cost + LAUNCH_COST * _overhangs(layer, config.task)

    ranked = (sorted(configs(layer, task, planner), key=rank)[:TIMED_ALIKE] for task in tasks(layer, planner))
    for config in planner.shortlist(itertools.chain(*ranked), rank)[:TIMED]:
        found, roles = schedule(problem, layer, config, planner), config.roles
        route = planner.chose((config.task.patch, roles.parts), (config.height, roles.units), roles)
        yield replace(found, route=found.route | route)


GROUPED = Algorithm("grouped", Conv, propose)
