"""The Hopper kernels' times, from counts of what they do. The rates are fitted to timings on an H100."""

from typing import NamedTuple

from ..device import Gpu


class Rates(NamedTuple):
    """In clocks, unless said otherwise."""

    clock: float = 1740  # in a microsecond, under load
    start: float = 4.46  # microseconds until the first stage is full
    memory: float = 0.883  # of the bandwidth
    softness: float = 4.79  # the power by which overlapping activities add up
    blend: float = 2.99  # the same for a kernel's own time and the memory's
    row: float = 1.82  # the least that TMA takes for one row
    cache: float = 64.2  # bytes that the second-level cache delivers in a clock
    straddling: float = 1.92  # how much dearer rows are that cross lines or the tensor's edge
    shared: float = 0.915  # over the time of moving 128 bytes a clock through shared memory
    latency: float = 434  # of a stage's copies
    issuing: float = 120  # the least that a producer takes for a stage
    stage: float = 8.73  # a consumer's own time for each stage
    cluster: float = 1.04  # what keeping two blocks in step costs
    pairing: float = 0.716  # and the microseconds that starting them takes
    rows: float = 2.48  # more for each 64 bytes of them
    tile: float = 883  # between one tile's last product and the next one's first
    storing: float = 1.1  # over `Drain.clocks`
    summing: float = 3.56  # microseconds for the kernel that adds partial sums
    partials: float = 0.457  # and more for each megabyte of them
    plane: float = 100  # the halo kernel's time for each plane, beside its products and stores
    moving: float = 0.634  # and for each column of its sums
    refetch: float = 966  # from handing a stage back to having it full again
    filter: float = 200  # bytes in a clock while all multiprocessors load their filters
    narrow: float = 9.96  # bytes that memory wastes on each row that is only part of a pixel
    overlap: float = 0.346  # the share of rows that two segments both load and memory serves twice


H100 = Rates()


class Copies(NamedTuple):
    """What TMA brings to a stage: `rows` of `width` bytes, which may be `straddling`."""

    rows: float
    width: int
    straddling: bool = False

    def clocks(self, r: Rates) -> float:
        return self.rows * max(r.row, self.width / r.cache) * (r.straddling if self.straddling else 1)


def _softly(r: Rates, *times: float) -> float:
    """Activities that overlap: the longest, and a little more where others come close."""
    return sum(time**r.softness for time in times) ** (1 / r.softness)


def _multiplying(r: Rates, count: float, columns: int, nbytes: float) -> float:
    """wgmmas take the tensor cores' time or, with the stage's own bytes, that of shared memory."""
    return _softly(r._replace(softness=16), count * columns / 2, r.shared * (count * (16 + columns / 4) + nbytes / 128))


def _total(r: Rates, clocks: float, nbytes: float, gpu: Gpu) -> float:
    return r.start + _softly(r._replace(softness=r.blend), clocks / r.clock, nbytes / gpu.bandwidth / r.memory)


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

    def time(self, gpu: Gpu, r: Rates = H100) -> float:
        multiplying = _multiplying(r, self.products, self.columns, self.stage_bytes)
        if self.consumers == 1 and not self.overlapping:
            multiplying += r.stage + self.promotes * (100 + self.columns)
        waiting = (r.latency + r.rows * self.stage_bytes / 64) / (self.stages - 1) / (1 + self.overlapping)
        step = _softly(
            r, multiplying, sum(copies.clocks(r) for copies in self.copies), waiting, r.issuing / (1 + self.overlapping)
        )
        running, storing = self.steps * step * r.cluster ** (self.cluster - 1), r.tile + r.storing * self.storing
        tile = _softly(r, running, storing) + r.tile / 2 if self.overlapping else running + storing
        adding = r.summing + r.partials * self.partial_bytes / 1e6 if self.partial_bytes else 0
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
        plane = _softly(r, *together, alone, r.refetch / (self.stages - 1))
        moved = self.nbytes + r.narrow * self.sliced_rows + r.overlap * self.reloaded_bytes
        return _total(r, self.planes * plane + self.filter_bytes / r.filter, moved, gpu)
