"""The halo kernel's compile-time configuration, and the layout of shared memory that follows from it."""

from dataclasses import dataclass
from functools import cached_property

from ....problem import cdiv, round_up
from ..common.store.epilogue_kernel import StoreConfig
from .operands_kernel import WGMMA_K_BYTES, SmemLayout
from .stages_kernel import BARRIER_REGION, WARP_ROLES, WarpRoles

MAX_UNROLLED_TAPS = 7  # along w, in a filter of one row


@dataclass(frozen=True)
class HaloConfig:
    """`axes` names which of (batch, d, h) is the outer axis, the slide and the patch's height; `taps`,
    `dilations` and `strides` are along the last two and w. A warpgroup has `m_tiles` side by side, each `height` x
    64 / `height`.

    A thread block serves `filter_blocks` diagonal blocks of the filter, which start `channels` input channels apart,
    read `k_steps` wgmma steps of them and write `block_n` columns each. Input rows are `swizzle` bytes.

    A channels-first input has a `lead`: the pixels between the aligned start of a row and the first that a tap needs.
    """

    dtype: str
    itemsize: int
    axes: tuple[int, ...]
    taps: tuple[int, ...]
    dilations: tuple[int, ...]
    strides: tuple[int, ...]
    lead: int | None
    num_consumers: int
    height: int
    m_tiles: int
    filter_blocks: int
    channels: int
    k_steps: int
    block_n: int
    swizzle: int
    store: StoreConfig
    num_stages: int = 2

    @property
    def tile_width(self) -> int:
        return 64 // self.height

    @property
    def columns(self) -> int:
        """That a thread block writes."""
        return self.filter_blocks * self.block_n

    @property
    def transposes(self) -> bool:
        return self.lead is not None

    @property
    def needed_width(self) -> int:
        """The input pixels along w that a patch's taps meet."""
        return (self.m_tiles * self.tile_width - 1) * self.strides[2] + (self.taps[2] - 1) * self.dilations[2] + 1

    @cached_property
    def box(self) -> tuple[int, int]:
        """The patch with its halo, for one stride phase along w."""
        height = (self.height - 1) * self.strides[1] + (self.taps[1] - 1) * self.dilations[1] + 1
        return height, cdiv(self.needed_width, self.strides[2]) + self.transposes

    @property
    def num_runs(self) -> int:
        """Of 16 bytes, in the channels that a thread block reads."""
        return ((self.filter_blocks - 1) * self.channels * self.itemsize + self.k_steps * WGMMA_K_BYTES) // 16

    @property
    def channel_boxes(self) -> int:
        return cdiv(16 * self.num_runs, self.swizzle)

    @property
    def num_boxes(self) -> int:
        """A plane's boxes count (phase along w, channels)."""
        return self.strides[2] * self.channel_boxes

    @property
    def box_bytes(self) -> int:
        return self.box[0] * self.box[1] * self.swizzle

    @property
    def box_pitch(self) -> int:
        """Each box starts a swizzle pattern of 8 rows."""
        return round_up(self.box_bytes, 8 * self.swizzle)

    @property
    def plane_bytes(self) -> int:
        return self.num_boxes * self.box_pitch

    @property
    def raw_width(self) -> int:
        """Of a channels-first row. An odd multiple of 8 pixels spreads the channels over the banks."""
        return (cdiv((self.lead or 0) + self.needed_width, 8) | 1) * 8

    @property
    def raw_pitch(self) -> int:
        return self.raw_width * self.itemsize

    @property
    def run_bytes(self) -> int:
        """Of the channels-first rows that make one run."""
        return 16 * self.raw_width

    def run_offset(self, index: int) -> int:
        """Where the first pixel's run goes, for an `index` that counts (row, run)."""
        row, run = divmod(index, self.num_runs)
        box, within = divmod(16 * run, self.swizzle)
        return box * self.box_pitch + row * self.box[1] * self.swizzle + within

    @property
    def tma_bytes(self) -> int:
        return self.box[0] * self.num_runs * self.run_bytes if self.transposes else self.num_boxes * self.box_bytes

    @property
    def stage_bytes(self) -> int:
        return self.tma_bytes if self.transposes else self.plane_bytes

    @property
    def slots(self) -> int:
        """The outputs along the slide that are being summed at once."""
        return cdiv(self.taps[0], self.strides[0])

    @property
    def acc_n(self) -> int:
        return self.slots * self.block_n

    @property
    def filter_n(self) -> int:
        """The filter's columns count (tap along the slide, from the last, and output channel)."""
        return self.taps[0] * self.block_n

    @property
    def wgmma_n(self) -> int:
        """With a stride, a plane meets taps that are no neighbours, so each has a wgmma of its own."""
        return self.filter_n if self.strides[0] == 1 else self.block_n

    def num_wgmmas(self, phase: int) -> int:
        """Side by side, for a plane of this phase along the slide."""
        return 1 if self.strides[0] == 1 else cdiv(self.taps[0] - phase, self.strides[0])

    @property
    def num_acc(self) -> int:
        """A thread's accumulators."""
        return self.m_tiles * self.filter_blocks * self.acc_n // 2

    @property
    def tap_bytes(self) -> int:
        return self.k_steps * WGMMA_K_BYTES * self.filter_n

    @property
    def filter_block_bytes(self) -> int:
        return self.taps[1] * self.taps[2] * self.tap_bytes

    @property
    def filter_offset(self) -> int:
        """Shared memory holds the barriers, the filter, the staging buffers, each consumer's transposed plane if it has
        one, and then each consumer's stages."""
        return BARRIER_REGION

    @property
    def staging_offset(self) -> int:
        return self.filter_offset + round_up(self.filter_blocks * self.filter_block_bytes, BARRIER_REGION)

    @property
    def planes_offset(self) -> int:
        return self.staging_offset + self.num_consumers * self.store.nbytes

    @property
    def stages_offset(self) -> int:
        return self.planes_offset + self.num_consumers * self.plane_bytes * self.transposes

    @property
    def shared_bytes(self) -> int:
        return self.stages_offset + self.num_consumers * self.num_stages * self.stage_bytes

    @property
    def roles(self) -> WarpRoles:
        return WARP_ROLES[self.num_consumers]

    @property
    def a(self) -> SmemLayout:
        """The next 8 pixels lie further along the row, or in a patch 8 wide, a row of the box down."""
        pixels = 8 if self.height == 1 else self.strides[1] * self.box[1]
        return SmemLayout(self.dtype, self.swizzle, False, pixels * self.swizzle)

    @property
    def b(self) -> SmemLayout:
        """Unswizzled core matrices of 8 columns by 16 bytes."""
        return SmemLayout(self.dtype, 16, False, 8 * 16, 16 * self.filter_n)

    @property
    def tap_loops(self) -> tuple[int, int, int]:
        """The plane's taps as a loop around an unrolled one: both counts, and the rows that an outer turn shifts."""
        if self.taps[1] == 1 and self.taps[2] > MAX_UNROLLED_TAPS and self.taps[2] % self.strides[2] == 0:
            return self.taps[2] // self.strides[2], self.strides[2], self.dilations[2]
        return self.taps[1], self.taps[2], self.dilations[1] * self.box[1]

    def a_offset(self, index: int, tap: int, k_step: int) -> int:
        """`index` counts (m-tile, filter block)."""
        m_tile, block = divmod(index, self.filter_blocks)
        box, within = divmod(block * self.channels * self.itemsize + k_step * WGMMA_K_BYTES, self.swizzle)
        shift, phase = divmod(tap * self.dilations[2], self.strides[2])
        box, pixel = box + phase * self.channel_boxes, m_tile * self.tile_width + shift
        return (box * self.box_pitch + pixel * self.swizzle + within) // 16

    def b_offset(self, index: int, tap: int, k_step: int, phase: int, age: int) -> int:
        """For the wgmma that adds a plane of this `phase` to the output that is `age` older than the newest."""
        column = 0 if self.strides[0] == 1 else (self.taps[0] - 1 - phase - age * self.strides[0]) * self.block_n
        start = index % self.filter_blocks * self.filter_block_bytes + tap * self.tap_bytes
        return (start + k_step * WGMMA_K_BYTES * self.filter_n) // 16 + column

    def acc_start(self, index: int, age: int) -> int:
        """The first of that wgmma's accumulators."""
        return ((index + 1) * self.acc_n - (age + 1) * self.wgmma_n) // 2
