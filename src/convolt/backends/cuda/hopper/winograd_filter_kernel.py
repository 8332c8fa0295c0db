"""Transforms a filter for `winograd_kernel`, and packs it in the order of that loop's stages.

A thread takes all the taps of one pair of channels, so a channels-first filter's lines are used up while in L1.
"""

import triton
import triton.language as tl

from ..common.epilogue import Strided, address
from ..common.pdl import pdl_wait
from .winograd_kernel import CHANNELS, TAPS

BLOCK_K = tl.constexpr(4)  # output channels of a block: one for each warp


@triton.jit
def winograd_pack(w: Strided, u: Strided, k: tl.tensor, c: tl.tensor, depth: tl.tensor, G: tl.constexpr) -> None:
    """From w (k, c, taps...) to u (middle or outer, tap along d, channel block, tap along h, k, point, channel).

    `G` has its rows in u's order.
    """
    n, within = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[:, None], tl.arange(0, CHANNELS)[None, :]
    block = tl.program_id(1)
    channel = block * CHANNELS + within
    pdl_wait(True)
    for d in range(depth):
        taps = ()
        for i in tl.static_range(TAPS * TAPS):
            tap = tl.load(address(w, (n, channel, d, i // TAPS.value, i % TAPS.value)), (n < k) & (channel < c), 0)
            taps += (tap.to(tl.float32),)
        for h in tl.static_range(TAPS):
            for i in tl.static_range(len(G)):
                point = tl.zeros_like(taps[0])
                for j in tl.static_range(TAPS):
                    if G[i][j] != 0:
                        point += taps[h * TAPS + j] * G[i][j]
                tl.store(address(u, (i // 2, d, block, h, n, i % 2, within)), point, n < k)
