"""Cuts float32 operands into bfloat16 pieces that add up to them, so that tensor cores can multiply them exactly.

Three pieces hold all 24 bits, and their six largest products give float32 accuracy. TF32 serves "fast" where the
summed axis is contiguous; elsewhere two pieces do, which is more exact. An infinity's lower pieces are NaN,
so every sum that it enters is flagged and recomputed.
"""

import triton
import triton.language as tl

from ..common.pdl import pdl_wait
from ..common.tile_kernel import MN, MN_AXES, load, locate, tile_coords
from ..common.tile_plan import Access, Output, TileScheduler, Walks


@triton.jit
def split(
    a: Access, output: Output, walks: Walks, scheduler: TileScheduler, TILE: tl.constexpr, PIECES: tl.constexpr
) -> None:
    """A copy in which each piece takes what the ones before it left over."""
    rows, columns = tile_coords(walks, tl.program_id(0), scheduler, TILE)
    at = (0, rows, columns)
    pdl_wait(True)
    rest = load(a, at, MN_AXES)
    for i in tl.static_range(PIECES):
        piece = rest.to(tl.bfloat16)
        rest -= piece.to(tl.float32)
        if i == 2:  # bits below bfloat16's least subnormal would be lost
            piece = tl.where(rest == 0, piece, float("nan"))
        pointers, mask = locate(output.result, at, MN_AXES, MN, i * output.pitch)
        tl.store(pointers, piece, mask)
