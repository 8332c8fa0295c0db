"""A main loop whose first operand is in registers ("RS"), which threads gather from a patch of x in shared memory.

A descriptor can neither transpose TF32, nor shift or stride along the contiguous axis. A thread's loads can, so any
layout, stride and tap is only an address: one for each row of the operand, plus a constant for each step along k.
"""

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from .stages_kernel import WARP_ROLES, PipelineState, advance, consumer_wait, descriptor_address


def fragment_registers(m_tiles: int) -> int:
    """Two groups of fragments, and their addresses."""
    return 8 * max(m_tiles, 2) + 2 * m_tiles


def assembles(num_consumers: int, block_n: int) -> bool:
    """ptxas 12.8 takes a wgmma of 200 columns to fit the 128 registers at entry, ignores `setmaxnreg`, and then
    lacks two. Wider ones get the consumers' share."""
    return block_n != 200 or WARP_ROLES[num_consumers].entry > 128


@gluon.jit
def multiply_stages(
    acc: tl.tuple,
    state: PipelineState,
    num_k_blocks: tl.tensor,
    offsets: tl.tuple,
    ctx: tl.tuple,
    C: tl.constexpr,
    LOAD_FRAGMENT: tl.constexpr,
    PREPARE_B: tl.constexpr,
) -> tl.tuple:
    """Overwrite `acc` with the sum over these stages. LOAD_FRAGMENT(stage, an m-tile's `offsets`, lane, k step, C)
    gives one wgmma's registers. One group of wgmmas runs while the next one's are loaded.

    PREPARE_B(b's address, ctx, C), unless it is None, first rearranges the second operand."""
    STEPS: tl.constexpr = 2 if C.m_tiles == 1 else 1  # along k, in a group
    acc = ptx.filled(len(acc), 0.0)
    for _ in range(num_k_blocks):
        empty_barrier = consumer_wait(state)
        stage = state.buffers + state.stage * C.stage_bytes
        if PREPARE_B is not None:
            PREPARE_B(stage + C.a.nbytes, ctx, C)
        for first in tl.static_range(0, tl.constexpr(C.k_steps), STEPS):
            fragments = ()
            for i in tl.static_range(min(STEPS, C.k_steps - first) * C.m_tiles):
                fragment = LOAD_FRAGMENT(stage, offsets[i % C.m_tiles], ctx.lane, first + i // C.m_tiles, C)
                fragments = fragments + (fragment,)
            acc = ptx.wgmma_fence(acc)
            for i in tl.static_range(len(fragments)):
                b_desc = descriptor_address(stage) + C.descriptor_offset(1, first + i // C.m_tiles, C.k_steps)
                sums = ptx.part(acc, i % C.m_tiles * C.block_n // 2, C.block_n // 2)
                acc = ptx.spliced(acc, i % C.m_tiles * C.block_n // 2, ptx.wgmma(sums, fragments[i], b_desc, True, C))
            ptx.effect("wgmma.commit_group.sync.aligned;")
            # The group before gives up its fragments. None stays in flight into the next turn, which reuses them.
            acc = ptx.wgmma_wait(acc, 1 if first + STEPS < C.k_steps else 0)
        ptx.barrier_arrive(empty_barrier, ctx.lane, 1)
        state = advance(state, C.num_stages)
    return acc, state
