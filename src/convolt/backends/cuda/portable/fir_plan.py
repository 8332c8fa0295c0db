"""The FIR kernel's grid and cost."""

import math
from collections.abc import Iterator

from ....planning import Algorithm, Planner, Schedule
from ....planning.fir import is_fir
from ....problem import Conv, cdiv
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, Wide, Written
from .fir_kernel import LANES, WARPS, Axis, fir

CYCLES_PER_US = 1700
LOAD_CYCLES = {"float32": 2, "float64": 3}  # of L1, for a warp's unaligned row
# Cycles from a chunk's first load to its last multiply-add, when the warp runs alone: to start, and for each product.
CHUNK_LATENCY, PRODUCT_LATENCY = 200, {"float32": 4, "float64": 9}
COLUMN_LOADS = 12  # that take as long as starting and ending a column
CHUNK_TAPS = 7
MOST_ALONG = 256  # taps; that walk has no subtotals
ROWS = (8, 2)  # the fewer give a small problem more threads


def _schedule(problem: Conv, gpu: Gpu, walk: str, rows: int) -> Schedule:
    x, w, y, (deep, high, wide) = problem.x, problem.w, problem.y, problem.axes
    lanes, warps = LANES.value, WARPS.value
    block_h = warps * rows if walk == "columns" else 1
    block_w = lanes * warps * rows // block_h
    blocks = problem.batch * deep.out * cdiv(high.out, block_h) * cdiv(wide.out, block_w)
    axes = tuple(
        Axis(a.size, a.out, a.taps, a.before, *(Wide(view.strides[i]) for view in (x, w, y)))
        for i, a in enumerate(problem.axes, -3)
    )
    arguments = {"x": x, "w": w, "y": Written(y), "axes": axes, "WALK": walk, "ROWS": rows}
    launch = Launch(fir, (blocks,), arguments | {"batch_strides": (Wide(x.strides[0]), Wide(y.strides[0]))}, warps)

    folded = min(wide.taps, lanes), cdiv(wide.taps, lanes)
    columns, taps = {"columns": (wide.taps, high.taps), "folded": folded, "along": (1, wide.taps)}[walk]
    columns, chunks = columns * min(deep.taps, deep.size), cdiv(taps, CHUNK_TAPS)
    loads = columns * (COLUMN_LOADS + taps / 2 + (rows * taps if walk == "along" else (rows - 1) * chunks + taps))
    busy = cdiv(blocks, gpu.multiprocessors) * warps * loads * LOAD_CYCLES[problem.dtype]
    alone = columns * (chunks * CHUNK_LATENCY + rows * taps * PRODUCT_LATENCY[problem.dtype])
    cost = LAUNCH_COST + math.hypot(math.hypot(busy, alone) / CYCLES_PER_US, problem.bytes / gpu.bandwidth)
    return Schedule((launch,), cost, "one filter over one channel", {"walk": walk, "rows": rows})


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if not is_fir(problem):
        return
    _, high, wide = problem.axes
    walks = ["columns", *["folded"] * (high.taps == 1), *["along"] * (high.taps == 1 and wide.taps <= MOST_ALONG)]
    schedules = (_schedule(problem, planner.device, walk, rows) for walk in walks for rows in ROWS)
    yield from planner.shortlist(schedules, lambda schedule: schedule.cost)


FIR = Algorithm("fir", Conv, propose, when="asked")
