"""The host's side of the pipeline: what a client describes, and the choice of stages, splits and grid."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, Gemm, View, cdiv, distinct, round_up, temporary
from ..common.integers import divisor, integer
from ..common.repair_plan import repair
from ..device import Gpu
from ..jit.launch import Launch, TensorMap
from . import ledgers
from . import ring as rings
from .costs import Copies, Piping
from .drain import Drain, bulk_map, target
from .operands import Operand, by_rows, by_slabs, row_width, straddles
from .pipeline import Order, Pipe, Splits, pipeline
from .tally import Turns

SPARE_REGISTERS = 32  # that a consumer needs beside its sums
RESIDUAL_REGISTERS = 16  # and more to add a residual without spilling
STAGGER = 448  # elements
BAND = 2048  # columns
SHAPES = ((1, 1), (1, 2), (2, 1), (3, 1), (2, 2), (3, 2), (2, 4))  # consumers, and 64-row tiles for each


class Design(NamedTuple):
    """One way to tile a client's product. A tile takes `steps` stages, `tails` of them `tail` deep, and each stage
    these `copies`. `share` is the part of all stages that is not skipped."""

    consumers: int
    tiles: int
    columns: int
    cluster: int
    a: Operand
    b: Operand
    arriving: int
    copies: tuple[Copies, ...]
    batch: int
    row_tiles: int
    column_tiles: int
    steps: int
    tail: int
    tails: int = 0
    share: float = 1.0
    producers: int = 1
    detail: Any = None

    @property
    def items(self) -> int:
        return self.batch * round_up(self.row_tiles, self.cluster) * self.column_tiles

    @property
    def free_registers(self) -> int:
        """What a consumer has left for a larger epilogue."""
        return rings.ROLES[self.consumers].consumer - self.columns * self.tiles // 2 - SPARE_REGISTERS


class Choice(NamedTuple):
    cost: float
    counts: Piping
    design: Design
    drain: Drain
    splits: int
    stages: int
    buffers: int
    resident: int
    turns: Turns | None = None


def shapes(rows: int, columns: int, promotes: bool) -> Iterator[tuple[int, int, int, int]]:
    """(consumers, tiles, columns, cluster) for a product of this size."""
    counts = [cdiv(columns, cap) for cap in (256, 192, 160, 128, 96, 64, 32)]
    even = {round_up(cdiv(columns, count), 16 if count > 1 else 8) for count in counts}  # tiles start on sectors
    widths = sorted(even | (set(range(128, 257, 16)) if columns > 1024 else set()))
    for consumers, tiles in SHAPES:
        height = 64 * consumers * tiles
        if height >= rows + 64 * max(tiles - 1, 1):
            continue
        spare = SPARE_REGISTERS - 8 * (promotes and tiles == 1 and consumers == 2)
        for width in widths:
            fits = width * tiles // (1 if promotes else 2) + spare <= rings.ROLES[consumers].consumer
            if fits and (width >= min(columns, 96) or height <= 128):
                yield consumers, tiles, width, 1
                if rows > height >= 128 and width % 16 == 0 and width >= 96 and consumers > 1:
                    yield consumers, tiles, width, 2


def matrix_side(view: View, extent: int, width: int, transposed: bool, blocks: int = 1) -> tuple[Operand, int, Copies]:
    """An operand that `load_matrix` fills with `width` summed bytes: its layout, its bytes and one block's copies."""
    if not transposed:
        return (
            by_rows(view.dtype, extent, width),
            extent * width,
            Copies(extent / blocks, width, straddles(view, -2, width)),
        )
    across = row_width(2 * extent) if extent != 96 else 64
    rows = cdiv(2 * extent, across) * width // 2
    copies = Copies(rows / blocks, across, straddles(view, -1, across))
    return by_slabs(view.dtype, extent, across, width // 2), rows * across, copies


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

    A product that `flags_nans` multiplies by zeros that are not in the problem, so its NaNs are checked afterwards.
    """

    functions: tuple[Any, Any, Any]
    why: str
    problem: Conv | Gemm
    result: View
    epilogue: Epilogue
    order: tuple[int, ...] = (0, 1, 2, 3, 4, 5)  # of the coordinates, in which partial sums are stored best
    before: tuple[Schedule, ...] = ()
    after: tuple[Schedule, ...] = ()
    pieces: int = 1
    promotes: bool = False
    flags_nans: bool = False
    allows: Callable[[Hashable], bool]

    @abstractmethod
    def designs(self) -> Iterator[Design]: ...

    @abstractmethod
    def arguments(self, design: Design, pipe: Pipe) -> tuple[tuple[TensorMap, ...], Any]:
        """The maps of a and b for each piece, and the kernel's `work`."""

    @abstractmethod
    def drain(self, design: Design, result: View, epilogue: Epilogue) -> Drain: ...

    def shapes(self, rows: int, columns: int) -> Iterator[tuple[int, int, int, int]]:
        """For `designs`: the shapes that the planner wants tried."""
        return filter(self.allows, shapes(rows, columns, self.promotes))

    def schedules(self, planner: Planner[Gpu]) -> Iterator[Schedule]:
        gpu, choices = planner.device, []
        room = planner.limit - sum(b.nbytes or 0 for part in self.before for b in part.steps[-1].writes)
        if room < 0:  # only chunks can fit, and whether they are tried rests on the unhindered cost
            room = planner.limit
        partial = self._partials(1).select(6, 0)
        drains: dict[tuple[int, bool], Drain] = {}
        self.allows = planner.allows
        for design in self.designs():
            if self.epilogue.residual and design.free_registers < RESIDUAL_REGISTERS:
                continue
            for splits in self._splits(design, gpu, room):
                if (key := (design.columns, splits > 1)) not in drains:
                    drains[key] = self.drain(
                        design, *((partial, Epilogue()) if key[1] else (self.result, self.epilogue))
                    )
                if fitted := self._fit(design, drains[key], splits, gpu):
                    counts = self._counts(design, drains[key], splits, fitted[0], fitted[2], gpu)
                    choices.append(Choice(counts.time(gpu), counts, design, drains[key], splits, *fitted))
        for choice in planner.shortlist(
            choices, lambda c: gpu.with_launch_overhead(c.cost, 1 + (c.splits > 1), c.splits > 1)
        ):
            yield self._schedule(choice, planner)

    def tallied(self, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
        """Schedules that also take each column's statistics, over each of `sets` equal runs of rows.

        A batch, if there is one, must be of rows and not of groups.
        """
        self.allows = planner.allows
        choices = filter(None, (self._tallying(design, sets, planner.device) for design in self.designs()))
        return (self._schedule(choice, planner) for choice in planner.shortlist(choices, lambda choice: choice.cost))

    def _tallying(self, d: Design, sets: int, gpu: Gpu) -> Choice | None:
        """Blocks keep their columns from tile to tile if they come in whole teams, one for each tile of columns."""
        channels, team = self.result.shape[5], d.column_tiles * d.cluster
        ragged = self.result.size // channels // sets % (64 * d.consumers * d.tiles * d.cluster)
        if self.flags_nans or (sets > 1 and (ragged or d.batch > 1)) or d.column_tiles * d.columns > BAND:
            return None
        drain = ledgers.tallying(self.drain(d, self.result, self.epilogue))
        gpu = gpu._replace(multiprocessors=gpu.multiprocessors // team * team)
        if not (drain and gpu.multiprocessors and (fitted := self._fit(d, drain, 1, gpu))):
            return None
        if d.free_registers < ledgers.registers(drain, d.columns):
            return None
        tiles = d.items // team // sets
        workers = min(sets * tiles, gpu.multiprocessors * fitted[2] // team)
        parts = min(tiles, workers)
        pieces = ledgers.pieces(drain, channels, sets, parts * d.cluster * d.consumers)
        turns = Turns(ledgers.ledger(pieces), divisor(d.column_tiles), divisor(tiles), divisor(workers), parts)
        counts = self._counts(d, drain, 1, fitted[0], fitted[2], gpu)
        return Choice(counts.time(gpu) + ledgers.cost(pieces), counts, d, drain, 1, *fitted, turns)

    def _partials(self, splits: int) -> View:
        """Room for the parts of a split sum, a little apart so that they do not contend for the same cache sets."""
        one = temporary("partials", self.result.shape, "float32", self.order)
        pitch = round_up(one.size, 64) + STAGGER
        room = temporary("partials", (splits * pitch,), "float32")
        return room.restrided((*one.shape, splits), (*one.strides, pitch))

    def _splits(self, design: Design, gpu: Gpu, room: int) -> list[int]:
        """Counts that fill one wave, or the fewest waves that leave little idle."""
        items = design.items
        blocks = gpu.multiprocessors * (2 if design.consumers == 1 else 1)
        most = min(design.steps // 4, room // (4 * self.result.size + 1024))
        if design.share < 1 or most < 2 or items > 2 * blocks:
            return [1]
        wanted = tuple(min(waves * blocks // items, most) for waves in ((1, 2, 3) if items > 16 else (1,)))
        wanted += (wanted[0] // 2,) * (design.consumers == 1)
        return distinct([1, *(cdiv(design.steps, cdiv(design.steps, count)) for count in wanted if count > 1)])

    def _fit(self, design: Design, drain: Drain, splits: int, gpu: Gpu) -> tuple[int, int, int] | None:
        """The stages, staging buffers and blocks that a multiprocessor's shared memory holds."""
        stage = self.pieces * (design.a.nbytes + design.b.nbytes)
        for resident in (2, 1) if design.consumers == 1 and design.items * splits > gpu.multiprocessors else (1,):
            room = (gpu.shared_bytes + 1024) // resident - 1024 - rings.HEADER - 16
            buffer = design.consumers * drain.buffer_bytes
            chunks = design.tiles * cdiv(design.columns, 64) if drain.bulk else 1
            enough = min(4 if design.steps > 16 else 3, design.steps + 1)
            buffers = max(min(chunks, (room - enough * stage) // max(buffer, 1)), 1)
            stages = min((room - buffers * buffer) // stage, rings.MOST_STAGES)
            if stages >= 3:
                return stages, buffers, resident
        return None

    def _counts(self, d: Design, drain: Drain, splits: int, stages: int, resident: int, gpu: Gpu) -> Piping:
        tiles, products = d.consumers * d.tiles, self.pieces * (self.pieces + 1) // 2
        depth = len(d.a.steps) - (len(d.a.steps) - d.tail) * d.tails / d.steps
        waves: float = cdiv(d.items * splits, gpu.multiprocessors)
        if d.share < 1:  # tiles differ in length, so the waves are ragged, and one of them is whole
            waves = max(waves, d.items / gpu.multiprocessors + 0.35, 1 / d.share)
        return Piping(
            waves=waves,
            steps=cdiv(d.steps, splits) * d.share,
            products=tiles * depth * products,
            columns=d.columns,
            consumers=d.consumers,
            stage_bytes=self.pieces * d.arriving,
            copies=d.copies * self.pieces,
            stages=stages,
            cluster=d.cluster,
            promotes=self.promotes,
            overlapping=resident > 1,
            storing=drain.clocks * min(tiles * d.columns, 1.5 * self.result.size / d.items / 64),
            nbytes=self.problem.bytes,
            partial_bytes=4 * self.result.size * splits * (splits > 1),
            gathers=isinstance(self.problem, Conv),
            idle=1 - d.items * splits / gpu.multiprocessors if getattr(self.problem, "role", "") == "wgrad" else 0,
        )

    def _schedule(self, choice: Choice, planner: Planner[Gpu]) -> Schedule:
        cost, _, design, drain, splits, stages, buffers, resident, turns = choice
        gpu, result, epilogue, after = planner.device, self.result, self.epilogue, []
        whole, parts, drain = result, None, replace(drain, buffers=buffers)
        items = design.items // design.cluster
        if splits > 1:
            whole = self._partials(splits)
            after.append(replace(planner.best(Gather.copy(whole, result, epilogue)), cost=0))
            result, epilogue = whole.select(6, 0), Epilogue()
            parts = Splits(divisor(items), cdiv(design.steps, splits), integer(whole.strides[6], whole.reach[1]))
        pipe = Pipe(
            a=design.a,
            b=design.b,
            consumers=design.consumers,
            tiles=design.tiles,
            columns=design.columns,
            stages=stages,
            tail=design.tail,
            arriving=design.arriving,
            drain=drain,
            cluster=design.cluster,
            pieces=self.pieces,
            promotes=self.promotes,
            producers=design.producers,
            pdl_early=splits == 1,
        )
        blocks = min(items * splits, gpu.multiprocessors * resident // design.cluster) * design.cluster
        if turns:
            blocks = turns.workers.size * design.column_tiles * design.cluster
        flags = temporary("flags", (blocks * design.consumers * 4,), "int32") if self.flags_nans else None
        if flags:
            after.append(repair(self.problem, flags, gpu))
        maps, work = self.arguments(design, pipe)
        out = target(result, epilogue, flags, whole)
        order_of_items = _order(design, items * splits, parts)._replace(turns=turns)
        values = (maps + bulk_map(result, drain), work, order_of_items, out, pipe, *self.functions)
        launch = Launch(
            pipeline,
            (blocks,),
            dict(zip(pipeline.arg_names, values)),
            pipe.roles.warps,
            registers=pipe.roles.entry,
            # Blocks that start early would otherwise pair up on the first multiprocessors to fall idle.
            shared=max(pipe.shared, gpu.shared_bytes // 2 + 1024) if resident == 1 else pipe.shared,
            cluster=design.cluster,
            pdl=True,
        )
        tiles = {"rows": pipe.rows, "columns": pipe.columns, "depth": pipe.elements}
        tiles |= {"consumers": pipe.consumers, "stages": stages, "cluster": pipe.cluster, "splits": splits}
        why = self.why + (f"; {splits} partial sums, added in a fixed order" if splits > 1 else "")
        why += f"; float32 as {self.pieces} bfloat16 pieces" if self.pieces > 1 else ""
        main = Schedule((launch,), cost, why, tiles, route=planner.chose(design[:4]))
        return chain(*self.before, main, *after, *self.after, main=main)


def _order(design: Design, count: int, splits: Splits | None) -> Order:
    rows, columns = cdiv(design.row_tiles, design.cluster), design.column_tiles
    band = cdiv(columns, math.ceil(columns * design.columns / BAND))
    rest = columns // band * band
    bands = divisor(band), divisor(max(columns - rest, 1))
    return Order(count, divisor(rows * columns), divisor(rows), *bands, rest * rows, rest, splits)
