"""The time that the grouped kernels take, from counts of what they do."""

import math
from typing import NamedTuple

from ....problem import cdiv, round_up
from ..costs.grouped import GroupedRates
from ..costs.multiprocessor import SCHEDULERS, at_h100_speed
from ..costs.overlap import blended
from ..device import Gpu
from .layers import Band, Layer, PatchAccess
from .tables import WarpRoles

OTHER_REGISTERS = 28  # for addresses and counters
MOST_WORKING = 64  # registers of fragments and unfinished outputs; past this the assembler reloads instead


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
    """Instructions and registers are counted roughly, from the kernels' text."""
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
        patch,
        parts,
        accesses,
        patches,
        held,
        int(held + min(working, MOST_WORKING)) + OTHER_REGISTERS,
        products,
        banks,
        instructions,
    )


class Traffic(NamedTuple):
    """One band of one slab: the warp-wide `copies` that move it, their `nbytes`, and what those `cost` memory."""

    copies: float
    nbytes: float
    cost: float

    @classmethod
    def of(cls, bands: tuple[Band, ...], units: int, slabs: int, tiles: int, rates: GroupedRates) -> "Traffic":
        copies = nbytes = cost = 0.0
        for tensor, _, pixels, vector, flat in bands:
            moved, own = 16 * tensor.octets * units * pixels, tensor.view.nbytes / (slabs * tiles)
            run = 2 * pixels if tensor.channels_first else 16 * tensor.octets * units
            whole = flat or (slabs == 1 and not tensor.channels_first)
            split = run % 32 or tensor.view.strides[1 if tensor.channels_first else 2] % 16
            ends = 0 if whole else (rates.split_run if split else rates.run) / run
            copies, nbytes = copies + moved / (64 * vector), nbytes + moved  # 32 lanes, 2 bytes an element
            cost += (own + rates.cached * max(moved - own, 0)) * (1 + ends)
        return cls(copies, nbytes, cost)


class Grid(NamedTuple):
    """`blocks` blocks, `resident` at a time on a multiprocessor. In each of their `steps` a warp takes `turns`."""

    blocks: int
    resident: int
    steps: int
    turns: int


def time(layer: Layer, task: WarpTask, roles: WarpRoles, traffic: Traffic, grid: Grid, stages: int, gpu: Gpu) -> float:
    (blocks, resident, steps, turns), rates = grid, gpu.rates[GroupedRates]
    together, waves = min(cdiv(blocks, gpu.multiprocessors), resident), cdiv(blocks, gpu.multiprocessors * resident)
    warps, products = roles.consumers * together, at_h100_speed(gpu, turns * task.products)
    slots, instructions = round_up(warps, SCHEDULERS), turns * task.instructions
    # Cycles in a step: of the schedulers, of one warp on its own, and of one that copies.
    issue = rates.issue * slots * instructions + rates.issue_copy * together * traffic.copies
    shared = rates.mma * slots * products + rates.issue_beside_mma * issue
    alone = rates.warp_step + rates.warp_mma * products + rates.warp_instruction * instructions
    copying = rates.warp_copying + rates.warp_copy * traffic.copies / (roles.producers or roles.warps)
    alone = blended(rates.softness, alone, copying) if roles.producers else alone + copying
    step = blended(rates.softness, shared, issue, warps * turns * task.banks, alone) / rates.clock

    per_byte, per_held = (rates.wgrad_memory, rates.partials) if layer.wgrad else (rates.forward_memory, rates.filter)
    filters = blocks * roles.units * roles.parts * task.held * 128  # bytes: a register of a warp has 128
    memory = (blocks * steps * traffic.cost * per_byte + filters * per_held) / gpu.bandwidth
    memory += layer.wgrad * min(rates.most_eviction, rates.eviction * memory)
    ends = (rates.held * task.held * warps + rates.cold_instruction * task.instructions) / rates.clock
    ends += rates.drain * step
    ends += rates.fill * min(blocks, gpu.multiprocessors * resident) * traffic.nbytes / gpu.bandwidth
    waiting = waves * steps * rates.latency / (stages - 1)
    return rates.start + waves * ends + blended(rates.softness, memory, waves * steps * step, waiting)
