"""The rates of the grouped kernels."""

from typing import NamedTuple


class GroupedRates(NamedTuple):
    """Times are in cycles of a multiprocessor, unless said otherwise."""

    clock: float = 1750  # cycles in a microsecond
    softness: float = 4.5  # the power by which overlapping activities add up
    start: float = 3.7  # microseconds
    latency: float = 0.85  # microseconds for a tile to arrive

    # A step, for the four schedulers that all the resident warps share.
    issue: float = 0.207  # for each instruction of each warp
    issue_copy: float = 5.7  # for each warp-wide copy
    mma: float = 0.81  # for each MMA of each warp, at an H100's speed
    issue_beside_mma: float = 1.18  # over the time of issuing, which the MMAs do not hide

    # A step, for one warp on its own.
    warp_step: float = 840
    warp_mma: float = 4.24
    warp_instruction: float = 1.67
    warp_copying: float = 450  # for a warp that copies
    warp_copy: float = 28  # more for each copy

    # Memory.
    forward_memory: float = 1.08  # over the time at full bandwidth
    wgrad_memory: float = 1.12
    cached: float = 0.05  # the cost of a byte that another block has just read, over that of one from memory
    filter: float = 0.5  # and of a byte of the filter
    partials: float = 1.66  # and of split-K partial sums
    run: float = 9.5  # bytes wasted on each run of memory
    split_run: float = 24.5  # and on one whose ends share sectors with others
    eviction: float = 0.3  # of its memory time, that a kernel which only reads spends writing back what the cache held
    most_eviction: float = 5.4  # microseconds, at most

    # Filling and draining a block's pipeline.
    held: float = 6.1  # for each register of the filter, or of its gradient, in each warp
    cold_instruction: float = 1.16  # for the first fetch of each instruction
    drain: float = 0.76  # steps
    fill: float = 0.27  # of the time in which all the blocks load one tile
