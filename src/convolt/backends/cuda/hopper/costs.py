"""The Hopper kernels' times, from counts of what they do."""

from typing import NamedTuple

from ....problem import cdiv, total
from ..costs.hopper import HopperRates
from ..costs.overlap import blended
from ..device import Gpu

A_CLOCKS = 16  # in which shared memory gives a wgmma its first operand


class TmaRows(NamedTuple):
    """What TMA brings to a stage: `rows` of `width` bytes, which may be `straddling` lines or an edge."""

    rows: float
    width: int
    straddling: float = 0
    lines: float = 0  # that each touches, if they lie far apart

    def clocks(self, r: HopperRates) -> float:
        if self.lines:
            return self.rows * self.lines * r.line
        return self.rows * max(r.row, self.width / r.cache) * r.straddling**self.straddling


def scattered_rows(rows: float, width: int, aligned: bool = False) -> TmaRows:
    """The rows of a channels-first box. Unless they are `aligned` to their width, they start at any 16 bytes."""
    return TmaRows(rows, width, lines=cdiv(width, 128) if aligned else (width + 112) / 128)


def _wgmma_clocks(r: HopperRates, count: float, n: int, tma_bytes: float, a_clocks: int = A_CLOCKS) -> float:
    """A wgmma takes the tensor cores n / 2 clocks. Shared memory moves 128 bytes in a clock: 32 for each of its
    64 + n rows, and the stage's own bytes."""
    return blended(r.wgmma_blend, count * n / 2, r.shared * (count * (a_clocks + n / 4) + tma_bytes / 128))


def _microseconds(r: HopperRates, clocks: float, nbytes: float, gpu: Gpu) -> float:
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
    a_clocks: int = A_CLOCKS
    serial_clocks: int = 0

    def time(self, gpu: Gpu) -> float:
        r = gpu.rates[HopperRates]
        multiplying = _wgmma_clocks(r, self.wgmmas, self.block_n, self.stage_bytes, self.a_clocks)
        multiplying += self.serial_clocks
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
    """The busiest warpgroup of the halo kernel takes `planes` planes; or with a stride along the slide, as many
    strides."""

    planes: float
    wgmmas: int  # for a plane
    wgmma_n: int
    acc_columns: int
    num_consumers: int
    copies: TmaRows
    num_stages: int
    stages_per_plane: int
    transposed_bytes: float
    store_clocks: float
    filter_bytes: int
    nbytes: float
    sliced_rows: float
    reloaded_bytes: float

    def time(self, gpu: Gpu) -> float:
        r = gpu.rates[HopperRates]
        through_shared = self.copies.rows * self.copies.width + 2 * self.transposed_bytes
        multiplying = _wgmma_clocks(r, self.wgmmas, self.wgmma_n, through_shared)
        storing = r.storing * self.store_clocks
        alone = multiplying + r.plane * self.stages_per_plane + r.moving * self.acc_columns + storing
        if self.transposed_bytes:
            alone += r.transposition * self.stages_per_plane + self.transposed_bytes / r.transposing
        refetch = r.refetch * self.stages_per_plane / (self.num_stages - 1)
        copying = self.copies.clocks(r)
        if self.transposed_bytes:
            multiplying, copying = r.transposed * multiplying, copying + r.scattered_stores * storing
        together = (self.num_consumers * clocks for clocks in (multiplying, copying, storing))
        plane = blended(r.softness, *together, alone, refetch)
        moved = self.nbytes + r.narrow * self.sliced_rows + r.overlap * self.reloaded_bytes
        return _microseconds(r, self.planes * plane + self.filter_bytes / r.filter, moved, gpu)
