"""Warp specialisation: producer warps fill a ring of stages in shared memory, consumer warpgroups empty it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx

HEADER = 1024  # bytes of shared memory before the stages, for barriers
MOST_STAGES = 12


@dataclass(frozen=True)
class Roles:
    """A block's warps, the registers of a thread at `entry`, and how consumers and producers then divide them."""

    warps: int
    entry: int
    consumer: int
    producer: int


ROLES = {1: Roles(8, 128, 216, 40), 2: Roles(12, 168, 232, 40), 3: Roles(16, 128, 160, 32)}  # by consumers


class Ring(NamedTuple):
    """Where the barriers and the stages start, and the stage that is next with the parity of its round."""

    barriers: Any
    stages: Any
    index: Any
    parity: Any


@gluon.jit
def open_ring(barriers: tl.tensor, stages: tl.tensor) -> Ring:
    return Ring(barriers, stages, barriers * 0, barriers * 0)


@gluon.jit
def init_ring(barriers: tl.tensor, STAGES: tl.constexpr, READERS: tl.constexpr) -> None:
    """Each stage has a barrier for being full and, 8 bytes on, one for being empty, at which `READERS` warps arrive."""
    for i in tl.static_range(STAGES):
        ptx.barrier_init(barriers + 16 * i, 1)
        ptx.barrier_init(barriers + 16 * i + 8, READERS)


@gluon.jit
def begin(maps: tl.tuple, warp: tl.tensor, CLUSTER: tl.constexpr, WARPS: tl.constexpr, PDL_EARLY: tl.constexpr) -> None:
    """After the barriers are set up: show them to all, then wait for the kernel before.

    With `PDL_EARLY` the next kernel may start early; one of many blocks would crowd onto the idle multiprocessors.
    """
    if warp == 1:
        for i in tl.static_range(len(maps)):
            ptx.effect("prefetch.tensormap [{0}];", maps[i])
    ptx.effect("fence.mbarrier_init.release.cluster;")
    if CLUSTER > 1:
        ptx.effect("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
    else:
        ptx.sync(0, 32 * WARPS)
    if PDL_EARLY:
        ptx.pdl_wait()
    else:
        ptx.effect("griddepcontrol.wait;")


@gluon.jit
def advanced(ring: Ring, STAGES: tl.constexpr) -> Ring:
    wraps = ring.index == STAGES - 1
    return Ring(ring.barriers, ring.stages, tl.where(wraps, 0, ring.index + 1), ring.parity ^ wraps.to(tl.int32))


@gluon.jit
def claim(ring: Ring, nbytes: tl.tensor, announces: tl.tensor) -> tl.tensor:
    """Wait until the next stage is empty, and give the barrier on which its `nbytes` of copies must land."""
    full = ring.barriers + 16 * ring.index
    ptx.barrier_wait(full + 8, ring.parity ^ 1)
    ptx.barrier_expect(full, nbytes, announces)
    return full


@gluon.jit
def await_full(ring: Ring) -> tl.tensor:
    """Wait until the next stage is full, and give the barrier at which to hand it back."""
    full = ring.barriers + 16 * ring.index
    ptx.barrier_wait(full, ring.parity)
    return full + 8


@gluon.jit
def descriptor_address(address: tl.tensor) -> tl.tensor:
    return (address & 0x3FFFF) >> 4


@gluon.jit
def swizzled(offset: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    """Where TMA expects a byte of rows that are `PITCH` bytes long."""
    return offset ^ (((offset >> 7) & (PITCH // 16 - 1)) << 4)
