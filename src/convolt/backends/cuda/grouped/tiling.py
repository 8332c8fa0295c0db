"""The ways to cut a layer into slabs, bands and patches."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....planning import Planner
from ....problem import cdiv, round_up
from ..common.accumulation import longest_run
from ..device import Gpu
from .blocks import RESERVED
from .costs import Grid, Task, Traffic, task, time
from .layers import Band, Layer
from .tables import Crew

PATCHES = ((7, 2), (4, 2), (2, 2), (4, 4), (14, 1), (8, 1), (4, 1), (2, 1))  # for a transposed pass, in strides
LINE_PATCHES = ((14, 1), (6, 1), (2, 1))
MOST_HELD = 170  # registers of the filter, or of its sums
MOST_PRODUCTS, MOST_OUTPUTS = 640, 64  # of one patch: the loop must fit the instruction cache
MOST_RESIDENT = 6
COPYING_REGISTERS = 16


def tasks(layer: Layer, planner: Planner[Gpu]) -> Iterator[Task]:
    cut, whole = layer.unit.octets[not layer.weight], (1 + layer.weight) * layer.taps * math.prod(layer.unit.octets)
    splits = [parts for parts in range(1, cut + 1) if cut % parts == 0 and whole // parts <= MOST_HELD]
    for parts, periods in itertools.product(splits[:2], PATCHES if layer.dense.width > 1 else LINE_PATCHES):
        patch = tuple(n * rule.period for n, rule in zip(periods, layer.source.rules))
        outputs = math.prod(patch) * layer.unit.share(parts, layer.weight)[1]
        wanted = outputs <= MOST_OUTPUTS and planner.allows((patch, parts))
        if wanted and (found := task(layer, patch, parts)).products <= MOST_PRODUCTS:
            yield found


class Tiling(NamedTuple):
    """A band has `down` rows of patches, at most `height`. `workers` blocks share a slab, and `resident` ones a
    multiprocessor."""

    cost: float
    task: Task
    crew: Crew
    height: int
    down: int
    bands: tuple[Band, ...]
    stages: int
    resident: int
    workers: int
    shared: int


def _shared(layer: Layer, crew: Crew, stages: int, x: int, y: int) -> int:
    unit, rows = layer.unit, crew.units * layer.unit.merged * layer.unit.k
    if layer.weight:
        return RESERVED.value + max(stages * (x + y), 4 * crew.team * rows * unit.pitch(layer.taps))
    return RESERVED.value + stages * x + 2 * max(y, rows * unit.c * layer.taps // layer.run * (layer.run + layer.gap))


def _crews(layer: Layer, units: int, parts: int, turns: int) -> Iterator[Crew]:
    """Fewer than four movers only round the block up to a warp for each scheduler."""
    for team in sorted({min(warps // (units * parts), turns) for warps in (2, 4, 6, 8, 12, 16)} - {0}):
        for movers in sorted({0, 4, -units * parts * team % 4} - {1}):
            crew = Crew(units, parts, team, movers)
            if 32 * (movers or crew.warps) >= units * max(layer.unit.octets):
                yield crew


def tilings(layer: Layer, task: Task, planner: Planner[Gpu]) -> Iterator[Tiling]:
    gpu, (rows, across) = planner.device, map(cdiv, layer.sizes, task.patch)
    heights = (1, 2, 3, 4, 7, 14) * (across > 1) + tuple(cdiv(n, across) for n in (8, 16, 32, 64, 128, 256))
    widths = {cdiv(layer.units, cdiv(layer.units, n)) for n in (1, 2, 3, 4, 8, 12, 16) if n * task.parts <= 16}
    tried = []
    for height, units in filter(planner.allows, itertools.product(sorted(set(heights)), sorted(widths))):
        down = cdiv(rows, cdiv(rows, height))
        if (down, units) in tried:
            continue
        tried.append((down, units))
        bands = tuple(side.band(down, across) for side in task.sides)
        nbytes = [band.nbytes(units) for band in bands]
        if 2 * sum(nbytes) > gpu.shared_bytes:
            continue
        slabs, items = cdiv(layer.units, units), cdiv(rows, down) * layer.dense.view.shape[0]
        traffic, turns = Traffic.of(bands, units, slabs, items), cdiv(down * across, task.patches)
        for crew in filter(planner.allows, _crews(layer, units, task.parts, turns)):
            registers = round_up(min(task.registers + COPYING_REGISTERS * (not crew.movers), 255), 8)
            most, before = min(min(512 // registers * 4, 48) // crew.warps, MOST_RESIDENT), 0
            for stages in 3, 2:  # fewer only where that makes room for another block
                shared = _shared(layer, crew, stages, *nbytes)
                if (resident := min((gpu.shared_bytes + 1024) // (shared + 1024), most)) > before:
                    steps, before = cdiv(items, max(gpu.multiprocessors * resident // slabs, 1)), resident
                    if layer.weight:  # a block's sum is one run; an MMA takes four pixels of each patch
                        steps = min(steps, longest_run(cdiv(turns, crew.team) * cdiv(math.prod(task.patch), 4)))
                    workers = cdiv(items, steps)
                    grid = Grid(slabs * workers, resident, steps, cdiv(turns, crew.team))
                    cost = time(layer, task, crew, traffic, grid, stages, gpu)
                    yield Tiling(cost, task, crew, height, down, bands, stages, resident, workers, shared)
