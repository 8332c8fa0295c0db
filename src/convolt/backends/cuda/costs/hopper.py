"""The rates of the Hopper kernels."""

from typing import NamedTuple


class HopperRates(NamedTuple):
    """In clocks, unless said otherwise."""

    clock: float = 1810  # in a microsecond, under load
    start: float = 4.59  # microseconds until the first stage is full
    memory: float = 0.914  # of the bandwidth
    softness: float = 8.58  # the power by which overlapping activities add up
    blend: float = 2.5  # the same for a kernel's own time and the memory's
    wgmma_blend: float = 16  # and for the tensor cores' time and shared memory's
    row: float = 1.7  # the least that TMA takes for one row
    line: float = 3.5  # and for each line of a row that lies far from the one before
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
    statistics: float = 1.0  # microseconds to write a megabyte of them and read it again
    wide_operands: float = 0.4  # and that the pipeline waits for a megabyte of its sums' operands in long rows
    plane: float = 100  # the halo kernel's time for each plane, beside its products and stores
    moving: float = 0.314  # and for each column of its accumulators
    transposition: float = 150  # and to transpose a channels-first plane
    transposing: float = 40  # bytes of it that a warpgroup moves in a clock
    transposed: float = 1.1  # over its products' time, for the barriers between them
    scattered_stores: float = 0.5  # the share of its stores' time that holds up its scattered loads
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
    channel_sum: float = 150  # and for each sum over channels, over the tile's columns: shuffles, a root, a quotient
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
