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
    wgmma_blend: float = 16  # and for the tensor cores' time and shared memory's
    row: float = 1.7  # the least that TMA takes for one row
    cache: float = 72.1  # bytes that L2 delivers in a clock
    straddling: float = 2.05  # how much dearer rows are that cross lines or the tensor's edge
    shared: float = 0.909  # over the time of moving 128 bytes a clock through shared memory
    latency: float = 336  # of a stage's copies
    rows: float = 2.76  # more for each 64 bytes of them
    traffic: float = 0.175  # the share of the copies' time that no product hides
    noticed_idle: float = 0.1  # the share of idle multiprocessors from which L2 serves the others faster
    relief: float = 0.6  # of a stage's time beyond its products, at most, that this saves
    sharing: float = 1.12  # what two blocks on one multiprocessor lose to each other
    stage: float = 43.3  # a consumer's own time for each stage
    promotion: float = 100  # and more, with a clock for each column, to wait for a stage's product and add it
    cluster: float = 1.04  # what keeping two blocks in step costs when they load by im2col
    pairing: float = 0.822  # and the microseconds that starting them takes
    tile: float = 393  # between one tile's last product and the next one's first
    storing: float = 1.17  # over `StoreConfig.clocks`
    summing: float = 3.79  # microseconds for the split-K reduction
    partials: float = 0.306  # and more for each megabyte of partial sums
    spilling: float = 68.8  # megabytes at which, having left the cache, they cost twice that
    plane: float = 100  # the halo kernel's time for each plane, beside its products and stores
    moving: float = 0.314  # and for each column of its accumulators
    refetch: float = 825  # from releasing a stage to having it full again
    filter: float = 200  # bytes in a clock while all multiprocessors load their filters
    narrow: float = 9.37  # bytes that memory wastes on each row that is only part of a pixel
    overlap: float = 0.228  # the share of rows that two segments both load and memory serves twice


class StoreClocks(NamedTuple):
    """For how long one column of 64 rows occupies the path to memory, by the way in which it is stored."""

    tma: float = 1.2
    staged: float = 3  # by threads, 16 bytes each
    split_sector: float = 500  # more, over the tile's columns, where two tiles share a sector
    statistics: float = 3.5  # more to take them
    expression: float = 1.5  # more to take the staged values through registers again
    instruction: float = 0.5  # and for each of an expression's: a warpgroup issues one for 128 elements in a clock
    row_operand: float = 1.5  # and for its skip, and each operand that varies by row
    direct: float = 7  # from registers, in whole sectors
    direct_off_sectors: float = 20  # float32 along m, in runs that start anywhere
    direct_narrow: float = 48  # along n in less than a sector, over the elements in a store
    interleaved_off_sectors: float = 30
    interleaved_short_runs: float = 60
    m_major: float = 24  # staged, over the elements in a store
    m_major_short_runs: float = 70
    short_rows: float = 10  # more where a large result's short rows start off sectors
    part_sectors: float = 64  # neighbours complete each sector, but later
    scattered: float = 130  # a sector for each element
    wgrad_contiguous: float = 28  # the halo weight gradient's, over the bytes of an element
    wgrad_scattered: float = 140


H100 = Rates()
STORE_CLOCKS = StoreClocks()
PIECES_MEGABYTE = 1.0  # microseconds to write a megabyte of statistics and read it again


class TmaRows(NamedTuple):
    """What TMA brings to a stage: `rows` of `width` bytes, which may be `straddling` lines or an edge."""

    rows: float
    width: int
    straddling: float = 0

    def clocks(self, r: Rates) -> float:
        return self.rows * max(r.row, self.width / r.cache) * r.straddling**self.straddling


def _wgmma_clocks(r: Rates, count: float, n: int, tma_bytes: float) -> float:
    """A wgmma takes the tensor cores n / 2 clocks. Shared memory moves 128 bytes in a clock: 32 for each of its
    64 + n rows, and the stage's own bytes."""
    return blended(r.wgmma_blend, count * n / 2, r.shared * (count * (16 + n / 4) + tma_bytes / 128))


def _microseconds(r: Rates, clocks: float, nbytes: float, gpu: Gpu) -> float:
    return r.start + blended(r.blend, clocks / r.clock, nbytes / gpu.bandwidth / r.memory)


class PipelineCounts(NamedTuple):
    """The busiest multiprocessor runs `waves` tiles of `k_blocks` stages, two at once if it holds `two_blocks`."""

    waves: float
    k_blocks: float
    wgmmas: float  # in a stage
    block_n: int
    num_consumers: int
    stage_bytes: int
    copies: tuple[TmaRows, ...]
    num_stages: int
    cluster_size: int
    promotes: bool
    two_blocks: bool
    store_clocks: float
    nbytes: float
    partial_bytes: int
    im2col: bool = True
    idle: float = 0  # the share of the multiprocessors that a weight gradient leaves without a tile

    def time(self, gpu: Gpu, r: Rates = H100) -> float:
        multiplying = _wgmma_clocks(r, self.wgmmas, self.block_n, self.stage_bytes)
        if self.num_consumers == 1 and not self.two_blocks:  # no other warpgroup fills the gaps
            multiplying += r.stage + self.promotes * (r.promotion + self.block_n)
        waiting = (r.latency + r.rows * self.stage_bytes / 64) / (self.num_stages - 1) / (1 + self.two_blocks)
        copying = total([copies.clocks(r) for copies in self.copies])
        stage = blended(r.softness, multiplying, copying, waiting) + r.traffic * copying
        if self.idle > r.noticed_idle:
            stage -= min(2 * (self.idle - r.noticed_idle), r.relief) * (stage - self.wgmmas * self.block_n / 2)
        mainloop = self.k_blocks * stage * r.cluster ** ((self.cluster_size - 1) * self.im2col)
        epilogue = r.tile + r.storing * self.store_clocks
        if self.two_blocks:  # one block's epilogue hides behind the other's main loop
            tile = r.sharing * blended(r.softness, mainloop, epilogue) + r.tile / 2
        else:
            tile = mainloop + epilogue
        megabytes = self.partial_bytes / 1e6
        reduction = r.summing + r.partials * megabytes * (1 + megabytes / r.spilling) if megabytes else 0
        return _microseconds(r, self.waves * tile, self.nbytes, gpu) + reduction + r.pairing * (self.cluster_size - 1)


class HaloCounts(NamedTuple):
    """The busiest warpgroup of the halo kernel takes `planes` planes."""

    planes: float
    wgmmas: int  # for a plane
    wgmma_n: int
    acc_columns: int
    num_consumers: int
    copies: TmaRows
    num_stages: int
    store_clocks: float
    filter_bytes: int
    nbytes: float
    sliced_rows: float
    reloaded_bytes: float

    def time(self, gpu: Gpu, r: Rates = H100) -> float:
        multiplying = _wgmma_clocks(r, self.wgmmas, self.wgmma_n, self.copies.rows * self.copies.width)
        storing = r.storing * self.store_clocks
        alone = multiplying + r.plane + r.moving * self.acc_columns + storing
        together = (self.num_consumers * clocks for clocks in (multiplying, self.copies.clocks(r), storing))
        plane = blended(r.softness, *together, alone, r.refetch / (self.num_stages - 1))
        moved = self.nbytes + r.narrow * self.sliced_rows + r.overlap * self.reloaded_bytes
        return _microseconds(r, self.planes * plane + self.filter_bytes / r.filter, moved, gpu)
