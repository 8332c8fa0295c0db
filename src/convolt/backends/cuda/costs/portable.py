"""The rates of the gather and product kernels. Work is counted in instructions of one thread."""

from typing import NamedTuple


class PortableRates(NamedTuple):
    """Times are in microseconds."""

    issue: float = 0.13e6  # instructions that a multiprocessor gets through in a microsecond, on integer-heavy code
    latency: float = 0.6  # of a load
    l2_speedup: float = 2.9  # L2's bandwidth over the memory's
    exposed: float = 0.12  # the share of the shorter activities that the longest does not hide
    partials: float = 6  # bytes of memory traffic that one split-K partial sum is worth; most stay in L2

    gather_start: float = 128 * 80  # instructions in which a block finds its coordinates
    gather_reduction: float = 48  # instructions' worth for each value that warps add through shared memory
    direct_delay: float = 3.5  # by which a sum of products outlasts a copy's estimate

    product_start: float = 1  # beyond the launch
    product_busy: float = 1.12  # over the time that the counts of instructions and products give
    product_memory: float = 1.06  # over the time of moving its bytes at the full bandwidth
    k_block: float = 30  # a thread's instructions for each turn of the main loop
    block: float = 120  # and for its coordinates and epilogue
    unrolled_load: float = 0.8  # over a load's instructions, where its tap is a constant
    vector_load: float = 1.2  # where it takes 8 elements, or walks a window
    other_load: float = 2.1
    gathered_columns: float = 8  # where the second operand of a split product is gathered along the sum
    full_width: float = 170  # each row of a tile's narrow side adds 1 / this to a quarter of the tensor cores' rate
    narrow_split: float = 0.5  # in place of that quarter, where each product is three
    transposed_tf32: float = 0.42  # of the rate, where operands must be transposed in registers

    # Products a microsecond, over those of 16-bit operands.
    triton_mma_sync: float = 0.77  # 16-bit ones too, where Triton has only `mma.sync`: its fragments fill shared memory
    float8: float = 0.8  # widened to float16
    tf32: float = 0.35
    tf32x3: float = 0.11
