"""Depthwise convolution near the speed of memory, for sm_80 and newer.

    algorithm        offers both layouts, and cuts a filter that is too large into slices
    channels_first   a thread keeps one patch of one channel; `_copy_kernel` moves its data through shared memory
    channels_last    a thread slides over one vector of channels
    block_kernel     the epilogue, and a block's reduction of a weight gradient; `split_k_plan` adds the blocks' sums

A layout's `_kernel` is device code, its `_tables` list the products that it unrolls, and its `_plan` picks the patch.
"""

from .algorithm import DEPTHWISE

ALGORITHMS = (DEPTHWISE,)
