"""The rates of the depthwise kernels."""

from typing import NamedTuple


class DepthwiseRates(NamedTuple):
    """Times are in cycles of a multiprocessor, unless said otherwise."""

    clock: float = 1750  # cycles in a microsecond
    softness: float = 4  # the power by which overlapping activities add up
    latency: float = 1.2  # microseconds from a block's start to its first data
    latency_overlap: float = 1.5  # by which later loads are quicker than that first one
    lone_block: float = 0.7  # more time for a block alone on a multiprocessor: one warp cannot keep a scheduler busy
    tail: float = 0.3  # of a wave, by which the busiest multiprocessor outlasts the mean
    cached: float = 0.25  # the cost of a byte that comes from the cache, over that of one from memory
    partials: float = 4  # and of a byte of split-K partial sums

    # Over the time at full bandwidth. Multiprocessors get unequal shares of it, which many short blocks even out.
    one_wave: float = 1.08
    imbalance: float = 0.9  # more, for the busiest multiprocessor's blocks over the mean
    few_waves: float = 0.25  # more than 1, over the number of waves

    # Channels-first.
    first_issue: float = 1.1  # for each instruction
    first_banks: float = 1.1  # for each wavefront of shared memory
    first_mma: float = 6.4  # for one MMA in each of a block's warps, at an H100's speed
    first_copy: float = 96  # bytes that cp.async writes to shared memory in a wavefront's time
    first_copy_instruction: float = 80  # bytes that a block copies for the cost of one instruction of each thread
    first_setup: float = 400  # before and after a block's steps
    first_tap: float = 3  # more for each register of the filter
    first_band: float = 8  # or of its band
    first_reduction: float = 250  # and for a weight gradient

    # Channels-last.
    last_issue: float = 1.05
    last_setup: float = 300
    last_tap: float = 6
    last_reduction: float = 4  # more for each register of a weight gradient
    last_narrow_halo: float = 0.3  # the share of a halo that reaches L2, where copies under 16 bytes pass through L1
    last_memory_4: float = 1.08  # memory's slowdown, by the bytes that a thread copies at once
    last_memory_8: float = 1.02
    last_memory_16: float = 1.07
