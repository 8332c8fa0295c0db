"""The ways to cut a layer into slabs, bands and patches."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....planning import Planner
from ....problem import cdiv, round_up
from ..common.accumulation import longest_run
from ..costs.grouped import GroupedRates
from ..costs.multiprocessor import MOST_REGISTERS, REGISTERS, SCHEDULERS, blocks_in_shared
from ..device import Gpu
from .costs import Grid, Traffic, WarpTask, task, time
from .layers import Band, Layer
from .pipeline_kernel import RESERVED
from .tables import WarpRoles

PATCHES = ((7, 2), (4, 2), (2, 2), (4, 4), (14, 1), (8, 1), (4, 1), (2, 1))  # for a transposed pass, in strides
LINE_PATCHES = ((14, 1), (6, 1), (2, 1))
MOST_HELD = 170  # registers of the filter, or of its gradient
MOST_PRODUCTS, MOST_OUTPUTS = 640, 64  # of one patch: the loop must fit the instruction cache
MOST_RESIDENT = 6  # blocks on a multiprocessor
MOST_WARPS = 48  # on a multiprocessor, of the GPUs that hold fewest
LANE_REGISTERS = REGISTERS // (32 * SCHEDULERS)  # that the warps of one scheduler share, for each lane
MOST_CONSUMERS = 16  # warps of a block
COPYING_REGISTERS = 16  # more, for a consumer that copies too


def tasks(layer: Layer, planner: Planner[Gpu]) -> Iterator[WarpTask]:
    cut, whole = layer.unit.octets[not layer.wgrad], (1 + layer.wgrad) * layer.taps * math.prod(layer.unit.octets)
    splits = [parts for parts in range(1, cut + 1) if cut % parts == 0 and whole // parts <= MOST_HELD]
    for parts, periods in itertools.product(splits[:2], PATCHES if layer.dense.width > 1 else LINE_PATCHES):
        patch = tuple(n * rule.period for n, rule in zip(periods, layer.source.rules))
        outputs = math.prod(patch) * layer.unit.warp_octets(parts, layer.wgrad)[1]
        wanted = outputs <= MOST_OUTPUTS and planner.allows((patch, parts))
        if wanted and (found := task(layer, patch, parts)).products <= MOST_PRODUCTS:
            yield found


class GroupedConfig(NamedTuple):
    """A band has `down` rows of patches, at most `height`. `workers` blocks share a slab, and `resident` ones a
    multiprocessor."""

    cost: float
    task: WarpTask
    roles: WarpRoles
    height: int
    down: int
    bands: tuple[Band, ...]
    stages: int
    resident: int
    workers: int
    shared: int


def _shared(layer: Layer, roles: WarpRoles, stages: int, x: int, y: int) -> int:
    unit, rows = layer.unit, roles.units * layer.unit.merged * layer.unit.k
    if layer.wgrad:
        return RESERVED.value + max(stages * (x + y), 4 * roles.team * rows * unit.pitch(layer.taps))
    return RESERVED.value + stages * x + 2 * max(y, rows * unit.c * layer.taps // layer.run * (layer.run + layer.gap))


def _warp_roles(layer: Layer, units: int, parts: int, turns: int) -> Iterator[WarpRoles]:
    """Fewer than four producers only round the block up to a warp for each scheduler."""
    for team in sorted({min(warps // (units * parts), turns) for warps in (2, 4, 6, 8, 12, 16)} - {0}):
        for producers in sorted({0, 4, -units * parts * team % 4} - {1}):
            roles = WarpRoles(units, parts, team, producers)
            if 32 * (producers or roles.warps) >= units * max(layer.unit.octets):
                yield roles


def configs(layer: Layer, task: WarpTask, planner: Planner[Gpu]) -> Iterator[GroupedConfig]:
    gpu, (rows, across) = planner.device, map(cdiv, layer.sizes, task.patch)
    # Bands of so many rows of patches, or of so many patches; slabs of so many units.
    heights = (1, 2, 3, 4, 7, 14) * (across > 1) + tuple(cdiv(n, across) for n in (8, 16, 32, 64, 128, 256))
    widths = {
        cdiv(layer.units, cdiv(layer.units, n)) for n in (1, 2, 3, 4, 8, 12, 16) if n * task.parts <= MOST_CONSUMERS
    }
    tried = []
    for height, units in filter(planner.allows, itertools.product(sorted(set(heights)), sorted(widths))):
        down = cdiv(rows, cdiv(rows, height))
        if (down, units) in tried:
            continue
        tried.append((down, units))
        bands = tuple(access.band(down, across) for access in task.accesses)
        nbytes = [band.nbytes(units) for band in bands]
        if 2 * sum(nbytes) > gpu.shared_bytes:  # not even two stages
            continue
        slabs, tiles = cdiv(layer.units, units), cdiv(rows, down) * layer.dense.view.shape[0]
        traffic = Traffic.of(bands, units, slabs, tiles, gpu.rates[GroupedRates])
        turns = cdiv(down * across, task.patches)
        for roles in filter(planner.allows, _warp_roles(layer, units, task.parts, turns)):
            registers = round_up(min(task.registers + COPYING_REGISTERS * (not roles.producers), MOST_REGISTERS), 8)
            most, before = (
                min(min(LANE_REGISTERS // registers * SCHEDULERS, MOST_WARPS) // roles.warps, MOST_RESIDENT),
                0,
            )
            for stages in 3, 2:  # fewer only where that makes room for another block
                shared = _shared(layer, roles, stages, *nbytes)
                if (resident := min(blocks_in_shared(gpu, shared), most)) > before:
                    steps, before = cdiv(tiles, max(gpu.multiprocessors * resident // slabs, 1)), resident
                    if layer.wgrad:  # a block adds into one accumulator; an MMA takes four pixels of each patch
                        steps = min(steps, longest_run(cdiv(turns, roles.team) * cdiv(math.prod(task.patch), 4)))
                    workers = cdiv(tiles, steps)
                    grid = Grid(slabs * workers, resident, steps, cdiv(turns, roles.team))
                    cost = time(layer, task, roles, traffic, grid, stages, gpu)
                    yield GroupedConfig(cost, task, roles, height, down, bands, stages, resident, workers, shared)
