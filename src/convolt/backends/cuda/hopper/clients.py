"""The host's side of the pipeline: what a client describes, and the choice of stages, splits and grid."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, Gemm, View, cdiv, round_up, temporary
from ..device import Gpu
from ..launch import Launch, TensorMap
from ..portable.repair import repair
from ..portable.tiling import divisor, integer
from . import costs
from . import ring as rings
from .drain import Drain, bulk_map, target
from .operands import Operand, by_rows, by_slabs, row_width
from .pipeline import Order, Pipe, Splits, pipeline

SPARE_REGISTERS = 32  # that a consumer needs beside its sums
BAND = 2048  # columns
SHAPES = ((1, 1), (1, 2), (2, 1), (3, 1), (2, 2), (3, 2), (2, 4))  # consumers, and 64-row tiles for each


class Design(NamedTuple):
    """One way to tile a client's product. A tile takes `steps` stages, `tails` of them `tail` deep, and each stage's
    copies take `loading` clocks. `share` is the part of all stages that is not skipped."""

    consumers: int
    tiles: int
    columns: int
    cluster: int
    a: Operand
    b: Operand
    arriving: int
    loading: float
    batch: int
    row_tiles: int
    column_tiles: int
    steps: int
    tail: int
    tails: int = 0
    share: float = 1.0
    producers: int = 1
    detail: Any = None


def shapes(rows: int, columns: int, promotes: bool, grain: int = 8) -> Iterator[tuple[int, int, int, int]]:
    """(consumers, tiles, columns, cluster) for a product of this size, whose tiles' widths are multiples of `grain`."""
    even = {round_up(cdiv(columns, cdiv(columns, cap)), grain) for cap in (256, 192, 160, 128, 96, 64, 32)}
    widths = sorted(even | ({128, 144, 160, 192, 256} if columns > 1024 else set()))
    for consumers, tiles in SHAPES:
        height = 64 * consumers * tiles
        if height >= rows + 64 * max(tiles - 1, 1):
            continue
        for width in widths:
            fits = width * tiles // (1 if promotes else 2) + SPARE_REGISTERS <= rings.ROLES[consumers].consumer
            if fits and width % grain == 0 and (width >= min(columns, 96) or height <= 128):
                yield consumers, tiles, width, 1
                if rows > height >= 128 and width % 16 == 0 and width >= 96 and consumers > 1:
                    yield consumers, tiles, width, 2


def matrix_side(dtype: str, extent: int, width: int, transposed: bool) -> tuple[Operand, int, float]:
    """An operand that `load_matrix` fills with `width` summed bytes: its layout, its bytes and its copies' clocks."""
    if not transposed:
        return by_rows(dtype, extent, width), extent * width, costs.copying(extent, width)
    across = row_width(2 * extent) if extent != 96 else 64
    rows = cdiv(2 * extent, across) * width // 2
    return by_slabs(dtype, extent, across, width // 2), rows * across, costs.copying(rows, across)


def matrix_map(view: View, operand: Operand, extent: int, blocks: int = 1) -> TensorMap:
    """For `load_matrix`, of a view (*outer, side, depth)."""
    outer = (1,) * (len(view.shape) - 2)
    if operand.transposed:
        box = (*outer, operand.slab_stride // operand.width // blocks, operand.slab)
        return TensorMap(view.swap(-1, -2), box, operand.width)
    box = (*outer, extent // cdiv(extent, 256) // blocks, operand.slab)
    return TensorMap(view, box, operand.width, tf32=view.dtype == "float32")


class Client(ABC):
    """`result` and `epilogue` are over the coordinates that PLACE gives. `before` prepares the operands.

    A `suspect` product multiplies by zeros that are not in the problem, so its NaNs are checked afterwards.
    """

    functions: tuple[Any, Any, Any]
    why: str
    problem: Conv | Gemm
    result: View
    epilogue: Epilogue
    before: tuple[Schedule, ...] = ()
    after: tuple[Schedule, ...] = ()
    pieces: int = 1
    promotes: bool = False
    suspect: bool = False

    @abstractmethod
    def designs(self) -> Iterator[Design]: ...

    @abstractmethod
    def arguments(self, design: Design, pipe: Pipe) -> tuple[tuple[TensorMap, ...], Any]:
        """The maps of a and b for each piece, and the kernel's `work`."""

    @abstractmethod
    def drain(self, design: Design, result: View, epilogue: Epilogue) -> Drain: ...

    def schedules(self, planner: Planner[Gpu]) -> Iterator[Schedule]:
        gpu, rated = planner.device, []
        room = planner.limit - sum(b.nbytes or 0 for part in self.before for b in part.steps[-1].writes)
        drains: dict[int, Drain] = {}
        for design in self.designs():
            if design.columns not in drains:
                drains[design.columns] = self.drain(design, self.result, self.epilogue)
            for splits in self._splits(design, gpu, room):
                drain = drains[design.columns] if splits == 1 else Drain(False, False, 2)
                if fitted := self._fit(design, drain, gpu):
                    rated.append((self._cost(design, drain, splits, *fitted, gpu), design, splits, fitted))
        for cost, design, splits, fitted in planner.shortlist(rated, lambda entry: entry[0]):
            yield self._schedule(cost, design, splits, *fitted, planner)

    def _splits(self, design: Design, gpu: Gpu, room: int) -> set[int]:
        """Counts that fill one wave, or the fewest waves that leave little idle."""
        items = design.batch * round_up(design.row_tiles, design.cluster) * design.column_tiles
        blocks = gpu.multiprocessors * (2 if design.consumers == 1 else 1)
        most = min(design.steps // 4, room // (4 * self.result.size + 1024))
        if design.share < 1 or most < 2 or items > 2 * blocks:
            return {1}
        wanted = (min(waves * blocks // items, most) for waves in ((1, 2, 3) if items > 16 else (1,)))
        return {1} | {cdiv(design.steps, cdiv(design.steps, count)) for count in wanted if count > 1}

    def _fit(self, design: Design, drain: Drain, gpu: Gpu) -> tuple[int, int, int] | None:
        """The stages, staging buffers and blocks that a multiprocessor's shared memory holds."""
        stage = self.pieces * (design.a.nbytes + design.b.nbytes)
        for resident in (2, 1) if design.consumers == 1 else (1,):
            room = (gpu.shared_bytes + 1024) // resident - 1024 - rings.HEADER - 16
            buffer = design.consumers * drain.buffer_bytes
            chunks = design.tiles * cdiv(design.columns, 64) if drain.bulk else 1
            enough = min(4 if design.steps > 16 else 3, design.steps + 1)
            buffers = max(min(chunks, (room - enough * stage) // max(buffer, 1)), 1)
            stages = min((room - buffers * buffer) // stage, rings.MOST_STAGES)
            if stages >= 3:
                return stages, buffers, resident
        return None

    def _cost(self, d: Design, drain: Drain, splits: int, stages: int, buffers: int, resident: int, gpu: Gpu) -> float:
        tiles, products = d.consumers * d.tiles, self.pieces * (self.pieces + 1) // 2
        depth = len(d.a.steps) - (len(d.a.steps) - d.tail) * d.tails / d.steps
        issued = tiles * depth * products
        shared = issued * (16 + d.columns / 4) + self.pieces * d.arriving / 128
        items = d.batch * round_up(d.row_tiles, d.cluster) * d.column_tiles * splits
        overlapping = resident > 1 and items > gpu.multiprocessors
        latency = 900 / (stages - 1) / (2 if overlapping else 1)
        step = costs.softly(max(issued * d.columns / 2, shared), self.pieces * d.loading, latency)
        if self.promotes and d.consumers == 1 and not overlapping:
            step += 100 + d.tiles * d.columns
        storing = 300 + tiles * (drain.clocks(d.columns) if splits == 1 else 10 * d.columns)
        running = cdiv(d.steps, splits) * d.share * step
        tile = costs.softly(running, storing) + 150 if overlapping else running + storing
        waves = cdiv(items, gpu.multiprocessors)
        if d.share < 1 and waves > 1:  # tiles differ in length, and the short ones come last
            waves = items / gpu.multiprocessors + 0.5
        total = costs.kernel_time(waves * tile, self.problem.bytes, gpu)
        return total + (2 + 4 * self.result.size * splits / gpu.bandwidth if splits > 1 else 0)

    def _schedule(
        self, cost: float, design: Design, splits: int, stages: int, buffers: int, resident: int, planner: Planner[Gpu]
    ) -> Schedule:
        gpu, result, epilogue, after = planner.device, self.result, self.epilogue, []
        whole, parts = result, None
        items = design.batch * cdiv(design.row_tiles, design.cluster) * design.column_tiles
        if splits > 1:
            order = sorted(range(6), key=lambda axis: -abs(result.strides[axis]))
            whole = temporary("partials", (*result.shape, splits), "float32", (6, *order))
            adding = planner.best(Gather.copy(whole, result, epilogue))
            after.append(replace(adding, cost=0))
            result, epilogue = whole.select(6, 0), Epilogue()
            parts = Splits(divisor(items), cdiv(design.steps, splits), integer(result.size, whole.size))
        drain = replace(self.drain(design, result, epilogue), buffers=buffers)
        pipe = Pipe(
            *(design.a, design.b, design.consumers, design.tiles, design.columns, stages, design.tail),
            *(design.arriving, drain, design.cluster, self.pieces, self.promotes, design.producers),
        )
        blocks = min(items * splits, gpu.multiprocessors * resident // design.cluster) * design.cluster
        flags = temporary("flags", (blocks * design.consumers * 4,), "int32") if self.suspect else None
        if flags:
            after.append(repair(self.problem, flags, gpu))
        maps, work = self.arguments(design, pipe)
        out = target(result, epilogue, flags, whole)
        order_of_items = _order(design, items * splits, parts)
        values = (maps + bulk_map(result, drain), work, order_of_items, out, pipe, *self.functions)
        launch = Launch(
            pipeline,
            (blocks,),
            dict(zip(pipeline.arg_names, values)),
            pipe.roles.warps,
            registers=pipe.roles.entry,
            shared=pipe.shared,
            cluster=design.cluster,
            waits=True,
        )
        tiles = {"rows": pipe.rows, "columns": pipe.columns, "depth": pipe.elements}
        tiles |= {"consumers": pipe.consumers, "stages": stages, "cluster": pipe.cluster, "splits": splits}
        why = self.why + (f"; {splits} partial sums, added in a fixed order" if splits > 1 else "")
        why += f"; float32 as {self.pieces} bfloat16 pieces" if self.pieces > 1 else ""
        main = Schedule((launch,), cost, why, tiles)
        return chain(*self.before, main, *after, *self.after, main=main)


def _order(design: Design, count: int, splits: Splits | None) -> Order:
    rows, columns = cdiv(design.row_tiles, design.cluster), design.column_tiles
    band = cdiv(columns, math.ceil(columns * design.columns / BAND))
    rest = columns // band * band
    return Order(count, *map(divisor, (rows * columns, rows, band, max(columns - rest, 1))), rest * rows, rest, splits)
