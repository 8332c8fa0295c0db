"""The Hopper kernels' times, from counts of what they do. The rates are fitted to timings on an H100."""

from typing import NamedTuple

from ....problem import total
from ..costs.overlap import blended
from ..device import Gpu


class Rates(NamedTuple):
    """In clocks, unless said otherwise."""

    clock: float = 1810  # in a microsecond, under load
    start: float = 4.59  # microseconds until the first stage is full
    memory: float = 0.914  # of the bandwidth
    softness: float = 8.58  # the power by which overlapping activities add up
    blend: float = 2.5  # the same for a kernel's own time and the memory's
    row: float = 1.7  # the least that TMA takes for one row
    cache: float = 72.1  # bytes that the second-level cache delivers in a clock
    straddling: float = 2.05  # how much dearer rows are that cross lines or the tensor's edge
    shared: float = 0.909  # over the time of moving 128 bytes a clock through shared memory
    latency: float = 336  # of a stage's copies
    traffic: float = 0.175  # the share of the copies' time that no product hides
    relief: float = 0.6  # of a stage's time beyond its products, at most, when the cache serves fewer multiprocessors
    sharing: float = 1.12  # what two blocks on one multiprocessor lose to each other
    stage: float = 43.3  # a consumer's own time for each stage
    cluster: float = 1.04  # what keeping two blocks in step costs when they gather windows
    pairing: float = 0.822  # and the microseconds that starting them takes
    rows: float = 2.76  # more for each 64 bytes of them
    tile: float = 393  # between one tile's last product and the next one's first
    storing: float = 1.17  # over `Drain.clocks`
    summing: float = 3.79  # microseconds for the kernel that adds partial sums
    partials: float = 0.306  # and more for each megabyte of them
    spilling: float = 68.8  # megabytes at which, having left the cache, they cost twice that
    plane: float = 100  # the halo kernel's time for each plane, beside its products and stores
    moving: float = 0.314  # and for each column of its sums
    refetch: float = 825  # from handing a stage back to having it full again
    filter: float = 200  # bytes in a clock while all multiprocessors load their filters
    narrow: float = 9.37  # bytes that memory wastes on each row that is only part of a pixel
    overlap: float = 0.228  # the share of rows that two segments both load and memory serves twice


H100 = Rates()
NOTICED_IDLE = 0.1


class Copies(NamedTuple):
    """What TMA brings to a stage: `rows` of `width` bytes, which may be `straddling` lines or an edge."""

    rows: float
    width: int
    straddling: float = 0

    def clocks(self, r: Rates) -> float:
        return self.rows * max(r.row, self.width / r.cache) * r.straddling**self.straddling


def _multiplying(r: Rates, count: float, columns: int, nbytes: float) -> float:
    """wgmmas take the tensor cores' time or, with the stage's own bytes, that of shared memory."""
    return blended(16, count * columns / 2, r.shared * (count * (16 + columns / 4) + nbytes / 128))


def _total(r: Rates, clocks: float, nbytes: float, gpu: Gpu) -> float:
    return r.start + blended(r.blend, clocks / r.clock, nbytes / gpu.bandwidth / r.memory)


class Piping(NamedTuple):
    """The busiest multiprocessor runs `waves` tiles of `steps` stages, two at once if `overlapping`."""

    waves: float
    steps: float
    products: float
    columns: int
    consumers: int
    stage_bytes: int
    copies: tuple[Copies, ...]
    stages: int
    cluster: int
    promotes: bool
    overlapping: bool
    storing: float
    nbytes: float
    partial_bytes: int
    gathers: bool = True
    idle: float = 0  # the share of the multiprocessors that a weight gradient leaves without a tile

    def time(self, gpu: Gpu, r: Rates = H100) -> float:
        multiplying = _multiplying(r, self.products, self.columns, self.stage_bytes)
        if self.consumers == 1 and not self.overlapping:
            multiplying += r.stage + self.promotes * (100 + self.columns)
        waiting = (r.latency + r.rows * self.stage_bytes / 64) / (self.stages - 1) / (1 + self.overlapping)
        copying = total([copies.clocks(r) for copies in self.copies])
        step = blended(r.softness, multiplying, copying, waiting) + r.traffic * copying
        if self.idle > NOTICED_IDLE:
            step -= min(2 * (self.idle - NOTICED_IDLE), r.relief) * (step - self.products * self.columns / 2)
        running, storing = (
            self.steps * step * r.cluster ** ((self.cluster - 1) * self.gathers),
            r.tile + r.storing * self.storing,
        )
        tile = r.sharing * blended(r.softness, running, storing) + r.tile / 2 if self.overlapping else running + storing
        megabytes = self.partial_bytes / 1e6
        adding = r.summing + r.partials * megabytes * (1 + megabytes / r.spilling) if megabytes else 0
        return _total(r, self.waves * tile, self.nbytes, gpu) + adding + r.pairing * (self.cluster - 1)


class Marching(NamedTuple):
    """The busiest warpgroup of the halo kernel takes `planes` planes."""

    planes: float
    products: int
    columns: int
    sums: int
    consumers: int
    copies: Copies
    stages: int
    storing: float
    filter_bytes: int
    nbytes: float
    sliced_rows: float
    reloaded_bytes: float

    def time(self, gpu: Gpu, r: Rates = H100) -> float:
        multiplying = _multiplying(r, self.products, self.columns, self.copies.rows * self.copies.width)
        storing = r.storing * self.storing
        alone = multiplying + r.plane + r.moving * self.sums + storing
        together = (self.consumers * clocks for clocks in (multiplying, self.copies.clocks(r), storing))
        plane = blended(r.softness, *together, alone, r.refetch / (self.stages - 1))
        moved = self.nbytes + r.narrow * self.sliced_rows + r.overlap * self.reloaded_bytes
        return _total(r, self.planes * plane + self.filter_bytes / r.filter, moved, gpu)
