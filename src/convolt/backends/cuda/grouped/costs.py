"""The time that the kernels take. The constants were fitted to an H100."""

import math
from typing import NamedTuple

from ....problem import cdiv, round_up
from ..costs.overlap import blended
from ..device import Gpu
from .layers import Band, Layer, PatchAccess
from .tables import WarpRoles

CLOCK = 1750  # cycles in a microsecond
SOFTNESS = 4.5  # the power by which overlapping activities add up
START = 3.7  # microseconds
LATENCY = 0.85  # microseconds for a tile to arrive
RUN, SPLIT_RUN = 9.5, 24.5  # bytes wasted on each run of memory, and on one whose ends share sectors with others
CACHED = 0.05  # the cost of a byte that another block has just read, over that of one from memory
EVICTION = 5.4  # microseconds, at most, that a kernel which only reads spends writing back what the cache held


class WarpTask(NamedTuple):
    """A warp's turn at `patches` patches: its tensor-core `products`, its cycles of shared memory's `banks`, and all
    its `instructions`. The filter, or its gradient, is `held` in that many of its `registers`."""

    patch: tuple[int, ...]
    parts: int
    accesses: tuple[PatchAccess, ...]
    patches: int
    held: int
    registers: int
    products: float
    banks: float
    instructions: float


def _conflicts(access: PatchAccess, patches: int) -> float:
    """The cycles that one read takes, from the distance between the patches of neighbouring threads."""
    apart = access.footprints[access.tensor.width > 1].ins
    if not access.tensor.channels_first:
        return max(math.gcd(apart, 8) * patches / 8, 1)
    return 1 if apart <= 2 else 2 if apart % 4 else math.gcd(apart // 2, patches)


def task(layer: Layer, patch: tuple[int, ...], parts: int) -> WarpTask:
    wgrad, (rows, columns), patches = layer.wgrad, layer.source.rules, 4 if layer.wgrad else 8
    inputs, outputs = layer.unit.warp_octets(parts, wgrad)
    chunks, size, accesses = layer.taps * inputs, math.prod(patch), tuple(layer.accesses(patch))
    products = (cdiv(chunks, 2) if wgrad else chunks) * size * outputs / (4 * rows.period * columns.period)
    banks, instructions = layer.residual * 16.0 * size * outputs, 45 + products * (1.1 + 3 * wgrad / outputs)
    for access, octets in zip(accesses, (inputs, outputs)):
        channels_first = access.tensor.channels_first
        words = {column >> (access.words and channels_first) for column in access.offsets(1)}
        loads = octets * len(access.offsets(0)) * len(words) * (2 if channels_first and not wgrad else 1)
        banks += loads * _conflicts(access, patches)
        instructions += loads * (2.8 if channels_first else 2)
    held, high = 4 * cdiv(chunks, 2) * outputs if wgrad else chunks * outputs, rows.taps / rows.stride
    if wgrad:
        working = (2 + high) * (2 + columns.taps) * inputs / 2 + 2 * outputs
    else:
        working = 6 * inputs + 4 * outputs * min(1 + high * patch[1] / 2, size / 2)
    return WarpTask(
        patch, parts, accesses, patches, held, int(held + min(working, 64)) + 28, products, banks, instructions
    )


class Traffic(NamedTuple):
    """One band of one slab: the warp-wide `copies` that move it, their `nbytes`, and what those `cost` memory."""

    copies: float
    nbytes: float
    cost: float

    @classmethod
    def of(cls, bands: tuple[Band, ...], units: int, slabs: int, tiles: int) -> "Traffic":
        copies = nbytes = cost = 0.0
        for tensor, _, pixels, vector, flat in bands:
            moved, own = 16 * tensor.octets * units * pixels, tensor.view.nbytes / (slabs * tiles)
            run = 2 * pixels if tensor.channels_first else 16 * tensor.octets * units
            whole = flat or (slabs == 1 and not tensor.channels_first)
            split = run % 32 or tensor.view.strides[1 if tensor.channels_first else 2] % 16
            ends = 0 if whole else (SPLIT_RUN if split else RUN) / run
            copies, nbytes = copies + moved / (64 * vector), nbytes + moved
            cost += (own + CACHED * max(moved - own, 0)) * (1 + ends)
        return cls(copies, nbytes, cost)


class Grid(NamedTuple):
    """`blocks` blocks, `resident` at a time on a multiprocessor. In each of their `steps` a warp takes `turns`."""

    blocks: int
    resident: int
    steps: int
    turns: int


def time(layer: Layer, task: WarpTask, roles: WarpRoles, traffic: Traffic, grid: Grid, stages: int, gpu: Gpu) -> float:
    blocks, resident, steps, turns = grid
    together, waves = min(cdiv(blocks, gpu.multiprocessors), resident), cdiv(blocks, gpu.multiprocessors * resident)
    warps, products = roles.consumers * together, turns * task.products * 6.06e6 / gpu.sm_flops
    # Cycles in a step: of the four schedulers, of one warp on its own, and of one that copies.
    issue = 0.207 * round_up(warps, 4) * turns * task.instructions + 5.7 * together * traffic.copies
    shared = 0.81 * round_up(warps, 4) * products + 1.18 * issue
    alone = 840 + 4.24 * products + 1.67 * turns * task.instructions
    copying = 450 + 28 * traffic.copies / (roles.producers or roles.warps)
    alone = blended(SOFTNESS, alone, copying) if roles.producers else alone + copying
    step = blended(SOFTNESS, shared, issue, warps * turns * task.banks, alone) / CLOCK

    filters = blocks * roles.units * roles.parts * task.held * 128 * (1.66 if layer.wgrad else 0.5)
    memory = (blocks * steps * traffic.cost * (1.12 if layer.wgrad else 1.08) + filters) / gpu.bandwidth
    memory += layer.wgrad * min(EVICTION, 0.3 * memory)
    ends = (6.1 * task.held * warps + 1.16 * task.instructions) / CLOCK + 0.76 * step
    ends += 0.27 * min(blocks, gpu.multiprocessors * resident) * traffic.nbytes / gpu.bandwidth
    waiting = waves * steps * LATENCY / (stages - 1)
    return START + waves * ends + blended(SOFTNESS, memory, waves * steps * step, waiting)
