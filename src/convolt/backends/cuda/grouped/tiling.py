"""Cuts a layer into slabs, bands and patches, and estimates the time of each way to do so."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....problem import cdiv, round_up
from ..depthwise.timing import CLOCK
from ..device import Gpu
from ..launch import LAUNCH_COST
from .kernels import RESERVED
from .layers import Band, Layer, Patched
from .tables import Crew

PATCHES = ((7, 2), (4, 2), (2, 2), (4, 4), (14, 1), (8, 1), (4, 1), (2, 1))  # for a transposed pass, in strides
LINE_PATCHES = ((14, 1), (6, 1), (2, 1))
MOST_HELD = 170  # registers of the filter, or of its sums
MOST_PRODUCTS, MOST_OUTPUTS = 640, 64  # of one patch: the loop must fit the instruction cache
PRODUCT_CYCLES = 1.6  # of an H100's multiprocessor, for one mma.sync


class Task(NamedTuple):
    """A warp's turn at `patches` patches, and the cycles for which it occupies each part of a multiprocessor."""

    patch: tuple[int, ...]
    parts: int
    sides: tuple[Patched, ...]
    patches: int
    held: int
    registers: int
    products: float
    banks: float
    issue: float


def _conflicts(side: Patched, patches: int) -> float:
    """The cycles that one read takes, from the distance between the patches of neighbouring threads."""
    apart = side.reaches[side.tensor.width > 1].ins
    if not side.tensor.planar:
        return max(math.gcd(apart, 8) * patches / 8, 1)
    return 1 if apart <= 2 else 2 if apart % 4 else math.gcd(apart // 2, patches)


def tasks(layer: Layer, gpu: Gpu) -> Iterator[Task]:
    weight, unit, rules, patches = layer.weight, layer.unit, layer.source.rules, 4 if layer.weight else 8
    cut, whole = unit.octets[not weight], (2 if weight else 1) * layer.taps * math.prod(unit.octets)
    splits = [parts for parts in range(1, cut + 1) if cut % parts == 0 and whole // parts <= MOST_HELD]
    for parts, periods in itertools.product(splits[:2], PATCHES if layer.dense.width > 1 else LINE_PATCHES):
        patch = tuple(n * rule.period for n, rule in zip(periods, rules))
        inputs, outputs = unit.share(parts, weight)
        chunks, size = layer.taps * inputs, math.prod(patch)
        products = (cdiv(chunks, 2) if weight else chunks) * math.prod(periods) * outputs / 4
        if products > MOST_PRODUCTS or size * outputs > MOST_OUTPUTS:
            continue
        sides, banks, instructions = tuple(layer.patched(patch)), layer.residual * 16.0 * size * outputs, 45.0
        instructions += products * (1.2 + (4 if weight else 0.5) / outputs)
        for side, octets in zip(sides, (inputs, outputs)):
            planar = side.tensor.planar
            columns = {column >> (side.words and planar) for column in side.offsets(1)}
            loads = octets * len(side.offsets(0)) * len(columns) * (2 if planar and not weight else 1)
            banks += loads * _conflicts(side, patches)
            instructions += loads * (2.4 if planar or weight else 1.7)
        held = 4 * cdiv(chunks, 2) * outputs if weight else chunks * outputs
        rows = rules[0].taps / rules[0].stride
        working = (2 + rows) * (2 + rules[1].taps) * inputs / 2 if weight else 6 * inputs
        working += 2 * outputs if weight else 4 * outputs * min(1 + rows * patch[1] / 2, size / 2)
        cycles = products * PRODUCT_CYCLES * 6.06e6 / gpu.sm_flops, banks, instructions / 4
        yield Task(patch, parts, sides, patches, held, int(held + min(working, 64)) + 44, *cycles)


class Tiling(NamedTuple):
    """A band has `down` rows of patches. `workers` blocks share a slab, and `resident` ones a multiprocessor."""

    cost: float
    task: Task
    crew: Crew
    down: int
    bands: tuple[Band, ...]
    stages: int
    resident: int
    workers: int
    shared: int


def _blended(*times: float) -> float:
    return float(sum(time**3 for time in times) ** (1 / 3))


def _shared(layer: Layer, crew: Crew, stages: int, x: int, y: int) -> int:
    unit, rows = layer.unit, crew.units * layer.unit.merged * layer.unit.k
    if layer.weight:
        return RESERVED.value + max(stages * (x + y), 4 * crew.team * rows * unit.pitch(layer.taps))
    return RESERVED.value + stages * x + 2 * max(y, rows * unit.c * layer.taps // layer.run * (layer.run + layer.gap))


def tilings(layer: Layer, task: Task, gpu: Gpu) -> Iterator[Tiling]:
    rows, across = map(cdiv, layer.sizes, task.patch)
    downs = {cdiv(rows, cdiv(rows, n)) for n in (1, 2, 3, 4, 7, 14, *(cdiv(n, across) for n in (32, 64, 128, 256)))}
    widths = {cdiv(layer.units, cdiv(layer.units, n)) for n in (1, 2, 3, 4, 8, 12, 16) if n * task.parts <= 16}
    for down, units in itertools.product(sorted(downs), sorted(widths)):
        slabs, bands = cdiv(layer.units, units), tuple(side.band(down, across) for side in task.sides)
        nbytes = tuple(band.nbytes(units) for band in bands)
        if sum(nbytes) > gpu.shared_bytes:
            continue
        items, turns, moving, memory = (
            cdiv(rows, down) * layer.dense.view.shape[0],
            cdiv(down * across, task.patches),
            0.0,
            0.0,
        )
        for tensor, _, count, vector, _ in bands:
            moved, own = 16 * tensor.octets * units * count, tensor.view.nbytes / (slabs * items)
            run = 2 * count if tensor.planar else 16 * tensor.octets * units
            whole = not tensor.planar and slabs == 1
            moving += moved / (64 * vector) * 4.0
            memory += (own + 0.2 * max(moved - own, 0)) * (1 if whole else 1 + (8 + 16 * (run % 32 > 0)) / run)
        teams = {min(n // (units * task.parts), turns) for n in (2, 4, 6, 8, 12, 16)} - {0}
        for team, movers in itertools.product(sorted(teams), (0, 2, 3, 4)):
            crew = Crew(units, task.parts, team, movers)
            warps = crew.warps
            if (movers < 4 and warps % 4 and movers) or 32 * (movers or warps) < units * max(layer.unit.octets):
                continue
            for stages in 2, 3:
                shared = _shared(layer, crew, stages, *nbytes)
                room = (gpu.shared_bytes + 1024) // (shared + 1024)
                needed = min(task.registers - 16 * bool(movers), 255)
                resident = min(room, 512 // round_up(needed, 8) * 4 // warps, 48 // warps, 6)
                if resident == 0:
                    continue
                workers = min(max(gpu.multiprocessors * resident // slabs, 1), items)
                rounds = cdiv(items, workers)
                workers = cdiv(items, rounds)
                together = min(cdiv(slabs * workers, gpu.multiprocessors), resident)
                waves = cdiv(slabs * workers, gpu.multiprocessors * resident)
                lanes = round_up(crew.multipliers * together, 4)  # a multiprocessor has four schedulers
                each = cdiv(turns, team)
                copying = 600 + moving * 10 / (movers or warps)
                alone = each * max(4 * task.products, 9 * task.issue) + 200
                alone = max(alone, copying) if movers else alone + copying
                busy = each * _blended(
                    lanes * task.products, crew.multipliers * together * task.banks, lanes * task.issue
                )
                busy = _blended(busy + together * moving * 0.7, alone) / CLOCK
                waiting = 1.2 / (stages - 1)
                setup = (task.held * crew.multipliers * together * 4 + 500) / CLOCK
                traffic = 1.08 * memory * slabs * rounds * workers / gpu.bandwidth
                traffic += (
                    (1 if layer.weight else 0.5)
                    * slabs
                    * workers
                    * task.held
                    * 128
                    * units
                    * task.parts
                    / gpu.bandwidth
                )
                time = _blended(traffic, waves * rounds * max(busy, waiting)) + waves * (setup + busy / 2)
                yield Tiling(LAUNCH_COST + 1 + time, task, crew, down, bands, stages, resident, workers, shared)
