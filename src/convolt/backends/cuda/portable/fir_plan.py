"""The FIR kernel's grid and cost."""

from collections.abc import Iterator

from ....planning import Algorithm, Planner, Schedule
from ....planning.fir import is_fir
from ....problem import Conv, cdiv
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, Wide, Written
from .fir_kernel import LANES, ROWS, WARPS, Axis, fir

CYCLES_PER_US = 1700
LOAD_CYCLES = {"float32": 2, "float64": 3}  # of L1, for a warp's unaligned row
CHUNK_LATENCY = 150  # cycles from a chunk's first load to its last multiply-add, when the warp runs alone
CHUNK_TAPS = 7


def _schedule(problem: Conv, gpu: Gpu, folded: bool) -> Schedule:
    x, w, y, (deep, high, wide) = problem.x, problem.w, problem.y, problem.axes
    lanes, rows, warps = LANES.value, ROWS.value, WARPS.value
    block_h = 1 if folded else warps * rows
    block_w = lanes * warps * rows // block_h
    blocks = problem.batch * deep.out * cdiv(high.out, block_h) * cdiv(wide.out, block_w)
    axes = tuple(
        Axis(a.size, a.out, a.taps, a.before, *(Wide(view.strides[i]) for view in (x, w, y)))
        for i, a in enumerate(problem.axes, -3)
    )
    arguments = {"x": x, "w": w, "y": Written(y), "axes": axes, "FOLDED": folded}
    launch = Launch(fir, (blocks,), arguments | {"batch_strides": (Wide(x.strides[0]), Wide(y.strides[0]))}, warps)

    columns, taps = (min(wide.taps, lanes), cdiv(wide.taps, lanes)) if folded else (wide.taps, high.taps)
    chunks = min(deep.taps, deep.size) * columns * cdiv(taps, CHUNK_TAPS)
    loads = chunks * (rows - 1 + 1.5 * min(taps, CHUNK_TAPS))
    busy = cdiv(blocks, gpu.multiprocessors) * warps * loads * LOAD_CYCLES[problem.dtype]
    cost = LAUNCH_COST + max(max(busy, chunks * CHUNK_LATENCY) / CYCLES_PER_US, problem.bytes / gpu.bandwidth)
    return Schedule((launch,), cost, "one filter over one channel", {"block_h": block_h, "block_w": block_w})


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if is_fir(problem):
        if problem.axes[1].taps == 1:
            yield _schedule(problem, planner.device, folded=True)
        yield _schedule(problem, planner.device, folded=False)


FIR = Algorithm("fir", Conv, propose, when="asked")
