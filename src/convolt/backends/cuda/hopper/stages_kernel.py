"""Warp specialisation: producer warps fill a ring of stages in shared memory, and consumer warpgroups empty it.

Each stage has two mbarriers. Its full barrier completes a phase when all the stage's TMA bytes have landed, and its
empty barrier when every consumer warp has finished reading it. Both flip once for each trip round the ring.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx

BARRIER_REGION = 1024  # bytes before the stages, which the 128-byte swizzle needs aligned to 1024
MAX_STAGES = 12  # the barriers of three such rings fit in that region
GLUON_BYTES = tl.constexpr(16)  # at the start of shared memory: see `ptx.shared_base`
BARRIER_PAIR = tl.constexpr(16)  # bytes of one stage's barriers: the full one, then the empty one
EMPTY_OFFSET = tl.constexpr(8)


@dataclass(frozen=True)
class WarpRoles:
    """A block's warps, the registers of a thread at `entry`, and how `setmaxnreg` then divides them."""

    warps: int
    entry: int
    consumer: int
    producer: int


# By consumer warpgroups, beside one of producers. Each fills 64K registers; the first half, so that two blocks fit.
WARP_ROLES = {1: WarpRoles(8, 128, 216, 40), 2: WarpRoles(12, 168, 232, 40), 3: WarpRoles(16, 128, 160, 32)}


class PipelineState(NamedTuple):
    """Where the barriers and the stages' buffers start, the `stage` that is next, and the `phase` of this trip."""

    barriers: Any
    buffers: Any
    stage: Any
    phase: Any


@gluon.jit
def start_state(barriers: tl.tensor, buffers: tl.tensor) -> PipelineState:
    return PipelineState(barriers, buffers, barriers * 0, barriers * 0)  # zeros that a loop can carry


@gluon.jit
def init_barriers(barriers: tl.tensor, NUM_STAGES: tl.constexpr, CONSUMER_WARPS: tl.constexpr) -> None:
    """One producer lane arrives at a full barrier, and one lane of each consumer warp at an empty one."""
    for stage in tl.static_range(NUM_STAGES):
        ptx.barrier_init(barriers + BARRIER_PAIR * stage, 1)
        ptx.barrier_init(barriers + BARRIER_PAIR * stage + EMPTY_OFFSET, CONSUMER_WARPS)


@gluon.jit
def prologue(
    maps: tl.tuple, warp: tl.tensor, CLUSTER_SIZE: tl.constexpr, WARPS: tl.constexpr, PDL_EARLY: tl.constexpr
) -> None:
    """Show the barriers that warp 0 has set up to the whole cluster, then wait for the kernel before this one.

    With `PDL_EARLY` the next kernel may start early (programmatic dependent launch). That is withheld from
    one of many blocks, which would crowd onto the idle multiprocessors.
    """
    if warp == 1:
        for i in tl.static_range(len(maps)):
            ptx.effect("prefetch.tensormap [{0}];", maps[i])
    ptx.effect("fence.mbarrier_init.release.cluster;")
    # Wait for warp 0 of every block whose barriers this one will touch.
    if CLUSTER_SIZE > 1:
        ptx.effect("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
    else:
        ptx.sync(0, 32 * WARPS)
    # Wait for the kernel before this one to finish its writes.
    if PDL_EARLY:
        ptx.pdl_wait()
    else:
        ptx.effect("griddepcontrol.wait;")


@gluon.jit
def advance(state: PipelineState, NUM_STAGES: tl.constexpr) -> PipelineState:
    wraps = state.stage == NUM_STAGES - 1
    stage = tl.where(wraps, 0, state.stage + 1)
    return PipelineState(state.barriers, state.buffers, stage, state.phase ^ wraps.to(tl.int32))


@gluon.jit
def wait_empty(state: PipelineState) -> tl.tensor:
    """Wait until the consumers have released this stage from the trip before, and give its full barrier."""
    full_barrier = state.barriers + BARRIER_PAIR * state.stage
    empty_barrier = full_barrier + EMPTY_OFFSET
    ptx.barrier_wait(empty_barrier, state.phase ^ 1)  # a new barrier counts as past phase 1, so the first trip is free
    return full_barrier


@gluon.jit
def producer_acquire(state: PipelineState, tma_bytes: tl.tensor, is_leader: tl.tensor) -> tl.tensor:
    """Wait until this stage is empty, and give the full barrier on which its copies must land."""
    full_barrier = wait_empty(state)
    ptx.barrier_expect(full_barrier, tma_bytes, is_leader)
    return full_barrier


@gluon.jit
def consumer_wait(state: PipelineState) -> tl.tensor:
    """Wait until this stage's TMA copies have landed, and give the empty barrier at which to release it."""
    full_barrier = state.barriers + BARRIER_PAIR * state.stage
    ptx.barrier_wait(full_barrier, state.phase)
    return full_barrier + EMPTY_OFFSET


@gluon.jit
def descriptor_address(address: tl.tensor) -> tl.tensor:
    """A wgmma descriptor holds the low 18 bits of a shared address, in units of 16 bytes."""
    return (address & 0x3FFFF) >> 4
