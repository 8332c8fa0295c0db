"""The rates of the Ampere kernels."""

from typing import NamedTuple


class AmpereRates(NamedTuple):
    """In clocks of a multiprocessor, unless said otherwise."""

    clock: float = 1750  # in a microsecond, under load
    start: float = 4  # microseconds until the first stage is full
    softness: float = 4  # the power by which overlapping activities add up
    blend: float = 4  # the same for a kernel's own time and the memory's
    memory: float = 0.9  # of the bandwidth
    tensor: float = 1.05  # over the time of the MMAs at `Gpu.sm_flops`
    fragment: float = 1.1  # to load 128 bytes of fragments, from shared memory or L1
    request: float = 1.2  # for each slot of each line that is copied
    cache: float = 27  # bytes that L2 delivers to a multiprocessor in a clock
    narrow: float = 12  # bytes more that each slot is worth there
    filter_miss: float = 1  # the times that a block's filter comes from L2
    latency: float = 1200  # of a stage's copies
    stage: float = 300  # a block's own time for each stage
    copy: float = 25  # and for each copy that a warp issues
    alone: float = 1.1  # over the tensor cores' time, that a block's products take with no other block to wait for
    tile: float = 800  # a block's own time for each tile
    storing: float = 3  # over `StoreConfig.clocks`
    summing: float = 4  # microseconds for the split-K reduction
    partials: float = 0.4  # and more for each megabyte of partial sums
