"""Cuts a layer into slabs, bands and patches, and estimates the time of each way to do so."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....problem import Axis, View, cdiv, round_up
from ..depthwise.timing import CLOCK
from ..device import Gpu
from ..launch import LAUNCH_COST
from .kernels import RESERVED
from .tables import Crew, Unit

PATCHES = ((7, 2), (4, 2), (2, 2), (4, 4), (14, 1), (8, 1), (4, 1))
LINE_PATCHES = ((14, 1), (6, 1))
MOST_HELD = 170  # registers of the filter, or of its sums
MOST_PRODUCTS = 640  # for one patch: the loop must fit the instruction cache
PRODUCT_CYCLES = 1.6  # of an H100's multiprocessor, for one mma.sync


def odd_pitch(nbytes: int) -> int:
    """An odd number of 16-byte units spreads eight rows over all the banks."""
    return round_up(nbytes, 16) | 16


class Tensor(NamedTuple):
    """x or y as (batch, channels, pixels), and the `axes` along which outputs meet it."""

    view: View
    axes: tuple[Axis, ...]
    planar: bool
    octets: int  # in one unit
    written: bool

    @property
    def width(self) -> int:
        return self.axes[1].size

    def offsets(self, axis: int, outputs: int) -> list[int]:
        """The rows or columns that a patch meets."""
        _, _, taps, stride, dilation, before = self.axes[axis]
        return sorted({o * stride + tap * dilation - before for o in range(outputs) for tap in range(taps)})

    def vector(self, rows: int) -> int:
        """The elements that every copy of a band can take. For a tile that is read, 1 means ragged."""
        whole = math.gcd(rows * self.width, self.view.shape[2]) if self.planar and self.written else 0
        return math.gcd(self.view.vector(2 if self.planar else 1), whole)

    def words(self, columns: int, weight: bool) -> bool:
        if self.planar:
            return (
                self.width % 2 == columns * self.axes[1].stride % 2 == self.view.vector(2) % 2 * (not self.written) == 0
            )
        return not weight

    def pixels(self, rows: int, columns: int) -> int:
        """In the tile of a band of so many outputs."""
        high, wide = ((n - 1) * axis.stride + axis.span for n, axis in zip((rows, columns), self.axes))
        if self.written:
            return rows * self.width
        vector = max(self.vector(rows), 2) if self.planar else 1
        return round_up((high - 1) * self.width + wide + vector - 1, vector)

    def pitch(self, pixels: int, units: int) -> int:
        return odd_pitch(2 * pixels if self.planar else 16 * self.octets * units)

    def nbytes(self, pixels: int, units: int) -> int:
        return round_up(self.pitch(pixels, units) * (8 * self.octets * units if self.planar else pixels), 128)


class Layer(NamedTuple):
    weight: bool
    x: Tensor
    y: Tensor
    unit: Unit
    units: int
    residual: bool

    @property
    def taps(self) -> int:
        return self.x.axes[0].taps * self.x.axes[1].taps

    def patches(self, patch: tuple[int, int]) -> tuple[int, int]:
        return cdiv(self.x.axes[0].out, patch[0]), cdiv(self.x.axes[1].out, patch[1])


class Task(NamedTuple):
    """A warp's turn at `patches` patches, and the cycles for which it occupies each part of a multiprocessor."""

    patch: tuple[int, int]
    parts: int
    patches: int
    held: int
    registers: int
    products: float
    banks: float
    issue: float


def _conflicts(tensor: Tensor, patch: tuple[int, int], weight: bool) -> float:
    """The cycles that one read takes, from the distance between the patches of neighbouring threads."""
    axis = int(tensor.width > 1)
    apart, patches = patch[axis] * tensor.axes[axis].stride, 4 if weight else 8
    if not tensor.planar:
        return max(math.gcd(apart, 8) * patches / 8, 1)
    return 1 if apart <= 2 else 2 if apart % 4 else math.gcd(apart // 2, patches)


def tasks(layer: Layer, gpu: Gpu) -> Iterator[Task]:
    weight, x, y, unit, *_ = layer
    cut = unit.inputs if weight else unit.outputs
    whole = (2 if weight else 1) * layer.taps * unit.inputs * unit.outputs
    splits = [parts for parts in range(1, cut + 1) if cut % parts == 0 and whole // parts <= MOST_HELD]
    for parts, patch in itertools.product(splits[:2], PATCHES if y.width > 1 else LINE_PATCHES):
        inputs, outputs = (unit.inputs // parts, unit.outputs) if weight else (unit.inputs, unit.outputs // parts)
        chunks, size = layer.taps * inputs, math.prod(patch)
        products = (cdiv(chunks, 2) / 4 if weight else chunks / 4) * size * outputs
        if products > MOST_PRODUCTS:
            continue
        banks, instructions = 0.0, 45 + products * (1.2 + (4 if weight else 2 if patch[1] == 1 else 1) / outputs)
        for tensor, octets in (x, inputs), (y, outputs):
            rows, columns = (tensor.offsets(axis, n) for axis, n in enumerate(patch))
            loads = len(rows) * len(columns) * (1 if weight else 2)
            if tensor.words(patch[1], weight):
                loads = loads * len({column // 2 for column in columns}) / len(columns) if tensor.planar else loads / 2
            banks += loads * octets * _conflicts(tensor, patch, weight)
            instructions += loads * octets * (2.4 if tensor.planar or weight else 1.7)
        banks += layer.residual * 16 * size * outputs
        held = 4 * cdiv(chunks, 2) * outputs if weight else chunks * outputs
        rows = x.axes[0].taps / x.axes[0].stride
        working = (2 + rows) * (2 + x.axes[1].taps) * inputs / 2 if weight else 6 * inputs
        working += 2 * outputs if weight else 4 * outputs * min(1 + rows * patch[1] / 2, size / 2)
        cycles = products * PRODUCT_CYCLES * 6.06e6 / gpu.sm_flops, banks, instructions / 4
        yield Task(patch, parts, 4 if weight else 8, held, int(held + min(working, 64)) + 44, *cycles)


class Tiling(NamedTuple):
    """A band has `down` rows of patches. `pixels` and `nbytes` are those of x's tile and y's."""

    cost: float
    task: Task
    crew: Crew
    down: int
    stages: int
    resident: int
    workers: int
    registers: int
    shared: int
    pixels: tuple[int, ...]
    nbytes: tuple[int, ...]


def _blended(*times: float) -> float:
    return float(sum(time**3 for time in times) ** (1 / 3))


def _shared(layer: Layer, crew: Crew, stages: int, x: int, y: int) -> int:
    elements = crew.units * layer.taps * layer.unit.merged * layer.unit.c * layer.unit.k
    if layer.weight:
        return RESERVED.value + max(stages * (x + y), 4 * crew.team * layer.unit.merged * elements)
    return RESERVED.value + stages * x + max(y, 2 * elements)


def tilings(layer: Layer, task: Task, gpu: Gpu) -> Iterator[Tiling]:
    (rows, across), tensors = layer.patches(task.patch), (layer.x, layer.y)
    downs = {cdiv(rows, cdiv(rows, n)) for n in (1, 2, 3, 4, 7, 14, *(cdiv(n, across) for n in (32, 64, 128, 256)))}
    widths = {cdiv(layer.units, cdiv(layer.units, n)) for n in (1, 2, 3, 4, 8, 12, 16) if n * task.parts <= 16}
    for down, units in itertools.product(sorted(downs), sorted(widths)):
        high, slabs, bands = down * task.patch[0], cdiv(layer.units, units), cdiv(rows, down)
        pixels = tuple(tensor.pixels(high, across * task.patch[1]) for tensor in tensors)
        nbytes = tuple(tensor.nbytes(n, units) for tensor, n in zip(tensors, pixels))
        if sum(nbytes) > gpu.shared_bytes:
            continue
        items, turns, moving, memory = bands * layer.x.view.shape[0], cdiv(down * across, task.patches), 0.0, 0.0
        for tensor, count in zip(tensors, pixels):
            moved, own = 16 * tensor.octets * units * count, tensor.view.nbytes / (slabs * items)
            run = 2 * count if tensor.planar else 16 * tensor.octets * units
            whole = not tensor.planar and slabs == 1
            moving += moved / (64 * max(tensor.vector(high), 2 - tensor.written)) * 4.0
            memory += (own + 0.2 * max(moved - own, 0)) * (1 if whole else 1 + (8 + 16 * (run % 32 > 0)) / run)
        for team in sorted({min(n // (units * task.parts), turns) for n in (4, 6, 8, 12, 16)} - {0}):
            crew = Crew(units, task.parts, team)
            warps = crew.threads // 32
            if crew.threads < max(units * tensor.octets for tensor in tensors):
                continue
            for stages in 1, 2, 3:
                shared = _shared(layer, crew, stages, *nbytes)
                room = (gpu.shared_bytes + 1024) // (shared + 1024)
                resident = min(room, 512 // round_up(min(task.registers, 255), 8) * 4 // warps, 48 // warps, 6)
                if resident == 0:
                    continue
                workers = min(max(gpu.multiprocessors * resident // slabs, 1), items)
                rounds = cdiv(items, workers)
                workers = cdiv(items, rounds)
                together = min(cdiv(slabs * workers, gpu.multiprocessors), resident)
                waves = cdiv(slabs * workers, gpu.multiprocessors * resident)
                lanes = round_up(warps * together, 4)  # a multiprocessor has four schedulers
                each = cdiv(turns, team)
                busy = _blended(lanes * task.products, warps * together * task.banks, lanes * task.issue) * each
                busy = (busy * (1 + 2 / lanes) + together * moving + 300) / CLOCK
                waiting = busy / together + 1.2 if stages == 1 else 1.2 / (stages - 1)
                setup = (task.held * warps * together * 4 + 500) / CLOCK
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
                registers = min(512 // cdiv(warps * resident, 4) // 8 * 8, 255)
                sizes = resident, workers, registers, shared, pixels, nbytes
                yield Tiling(LAUNCH_COST + 1 + time + 0.02 * stages, task, crew, down, stages, *sizes)
