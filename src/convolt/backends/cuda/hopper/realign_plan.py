"""Plans the copy into channels-first planes that start off sectors."""

from collections.abc import Iterator

from ....planning import Planner, Schedule
from ....problem import Gather, cdiv
from ..common.integers import divisor, integer
from ..costs.hopper import HopperRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, Written
from .realign_kernel import LINE, PIXELS, SECTOR, START, THREADS, Planes, realign


def schedules(problem: Gather, planner: Planner[Gpu]) -> Iterator[Schedule]:
    gpu, size = planner.device, problem.result.itemsize
    if gpu.sm != 90 or problem.source is None or len(problem.result.shape) != 5 or size not in (2, 4):
        return
    if problem != Gather.copy(problem.source, problem.result) or problem.over:
        return
    source, result = problem.source.merge(2, 5), problem.result.merge(2, 5)
    if not (source and result and source.dtype == result.dtype and result.strides[2] == 1):
        return
    samples, channels, pixels = result.shape
    in_vectors = source.vector(1) * size == 16 and channels * size % 16 == 0
    if not in_vectors or pixels < PIXELS.value or result.strides[1] * size % SECTOR.value == 0:
        return
    early = SECTOR.value // size
    lines, tiles = cdiv(channels * size, LINE.value), cdiv(pixels + early - 1, PIXELS.value)
    steps = (tuple(integer(v.strides[i], v.reach[1]) for i in axes) for v, axes in ((source, (0, 2)), (result, (0, 1))))
    planes = Planes(divisor(lines), divisor(tiles), channels, pixels, *steps)
    arguments = {"source": source, "result": Written(result), "planes": planes, "ITEMSIZE": size}
    shared = START.value + (PIXELS.value + early) * LINE.value
    launch = Launch(realign, (samples * tiles * lines,), arguments, THREADS.value // 32, shared=shared, pdl=True)
    cost = LAUNCH_COST + problem.bytes / gpu.bandwidth / gpu.rates[HopperRates].memory
    yield Schedule((launch,), cost, "each channel's pixels are shifted onto whole sectors")
