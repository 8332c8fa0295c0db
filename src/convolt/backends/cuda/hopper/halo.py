"""Plans the halo kernel: which axis to march along, how to slice the filter, and how to pack it.

Small groups, down to depthwise, are merged into block-diagonal filters 16 channels wide.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ....planning import Planner, Schedule, chain
from ....planning.correlation import Correlation, Window, side_by_side
from ....problem import Conv, Gather, Index, View, cdiv, round_up, temporary
from ..common.integers import divisor
from ..common.repair_plan import repair
from ..device import Gpu
from ..jit.launch import Launch, TensorMap
from . import ledgers
from . import ring as rings
from .columns import phased_spots, spots
from .costs import Copies, Marching
from .drain import choose_drain, target
from .halo_kernel import Halo, March, halo
from .operands import STEP, row_widths
from .precision import prepared

SPARE_REGISTERS = 44
MOST_UNROLLED = 84  # wgmmas


class Merged(NamedTuple):
    """`groups` of the problem's groups act as one, with `channels` inputs and `columns` (group, phase, `pitch`)."""

    groups: int
    channels: int
    pitch: int
    columns: int


def merges(form: Correlation) -> Iterator[Merged]:
    """The fewest groups that fill a wgmma's depth, and more if only those write whole sectors."""
    groups, k, c, *_ = form.w.shape
    itemsize = form.source.itemsize
    for count in range(1, min(groups, 16) + 1):
        if count == groups or (count * c * itemsize % 16 == 0 and count * c * itemsize >= STEP):
            pitch = next(p for p in itertools.count(k) if count * form.phases * p % 8 == 0)
            yield Merged(count, count * c, pitch, count * form.phases * pitch)
            if count * c * itemsize % STEP == 0 or count * c >= 40:
                return


class Choice(NamedTuple):
    cost: float
    counts: Marching
    kernel: Halo
    slices: int
    workers: int
    length: int
    pieces: View | None = None


class Slicer:
    def __init__(self, problem: Conv, form: Correlation, merge: Merged, gpu: Gpu) -> None:
        self.problem, self.form, self.merge, self.gpu = problem, form, merge, gpu
        batch = Window(problem.batch, problem.batch, 1, 1, 1, 0)
        self.windows = (batch, *form.windows)
        self.count = cdiv(problem.groups, merge.groups)
        self.result, self.epilogue = form.result, form.epilogue
        self.simple = form.phases == 1 and merge.pitch == form.result.shape[5]
        if self.simple:  # the columns are just the channels
            self.result, self.epilogue = _ungrouped(form.result), form.epilogue.map(_ungrouped)

    def _slicings(self, along: int) -> Iterator[tuple[int, int]]:
        """(blocks, columns) for a filter with this many taps along the march."""
        merge, nbytes = self.merge, self.merge.channels * self.form.source.itemsize
        fewest = cdiv(merge.columns, 256 // along // 8 * 8)
        for columns in {round_up(cdiv(merge.columns, parts), 8) for parts in range(fewest, fewest + 4)}:
            if self.count == 1 or merge.columns % columns == 0:
                yield 1, columns
        if nbytes % STEP == 0:
            yield from ((n, merge.columns) for n in (2, 4) if n <= self.count and n * nbytes <= 128 and fewest == 1)

    def kernels(self, planner: Planner[Gpu]) -> Iterator[Halo]:
        source, merge = self.form.source, self.merge
        depth = cdiv(merge.channels * source.itemsize, STEP)
        for axes in itertools.permutations(range(3)):
            outer, along, down = (self.windows[axis] for axis in axes)
            if outer.taps > 1 or outer.before or outer.size < outer.positions or along.taps > 32:
                continue
            if (along.dilation > 1 and along.taps > 1) or (along.positions == 1 and outer.positions > 1):
                continue
            taps, dilations = zip(*((w.taps, w.dilation) for w in (along, down, self.windows[3])))
            heights = (1, 8) if down.positions > 2 else (1,) if down.taps > 1 or axes[0] < axes[2] else ()
            for (blocks, columns), height in itertools.product(self._slicings(along.taps), heights):
                if not planner.allows((axes, blocks, columns, height)):
                    continue
                nbytes = (blocks - 1) * merge.channels * source.itemsize + depth * STEP
                run = 64 // height if self.windows[3].phases == 1 or self.form.interleaved else 1
                drain = choose_drain(self.result, self.epilogue, blocks * columns, run, False, self.form.interleaved)
                widths = row_widths(nbytes)
                for (consumers, tiles), width in itertools.product(((3, 1), (3, 2), (2, 1), (2, 2)), widths):
                    if not planner.allows((consumers, tiles, width)):
                        continue
                    if tiles * blocks * along.taps * columns // 2 + SPARE_REGISTERS <= rings.ROLES[consumers].consumer:
                        shape = consumers, height, tiles, blocks, merge.channels, depth, columns, width
                        yield Halo(source.dtype, source.itemsize, axes, taps, dilations, *shape, drain)

    def _patches(self, h: Halo) -> tuple[int, int, int]:
        outer, _, down = (self.windows[axis] for axis in h.axes)
        return outer.positions, cdiv(down.positions, h.height), cdiv(self.windows[3].positions, h.tiles * h.run)

    def choice(self, h: Halo) -> Choice | None:
        stage = h.stage_bytes
        stages = min((self.gpu.shared_bytes - 16 - h.first_stage) // (h.consumers * stage), rings.MOST_STAGES)
        issued = h.tiles * h.blocks * h.depth
        if stages < 2 or max(h.box) > 256 or h.depth > 128 or issued * h.loops[1] > MOST_UNROLLED:
            return None
        slices = cdiv(self.count, h.blocks) * cdiv(self.merge.columns, h.columns)
        patches, along = math.prod(self._patches(h)), self.windows[h.axes[1]]
        workers = min(max(self.gpu.multiprocessors // slices, 1), patches * along.positions)
        crews, warming = workers * h.consumers, h.taps[0] - 1

        def planes(length: int) -> float:
            return cdiv(patches * cdiv(along.positions, length), crews) * (length + warming + 0.5)

        segments = [max(rounds * crews // patches, 1) for rounds in range(1, 9)] + [1, 2, 3]
        length = min({cdiv(along.positions, count) for count in segments}, key=planes)
        columns, source = h.tiles * h.blocks * h.columns, self.form.source
        outputs = self.form.phases * self.problem.result.shape[1]
        counts = Marching(
            planes=planes(length) * cdiv(slices, self.gpu.multiprocessors),
            products=issued * h.taps[1] * h.taps[2],
            columns=h.wide,
            sums=columns * h.taps[0],
            consumers=h.consumers,
            copies=Copies(h.chunks * h.box[0] * h.box[1], h.width, source.shape[1] * h.itemsize % h.width != 0),
            stages=stages,
            storing=h.drain.clocks * min(columns, h.tiles * outputs),
            filter_bytes=h.blocks * h.block_bytes,
            nbytes=self.problem.bytes,
            sliced_rows=self.problem.bytes / (h.chunks * h.width) * (self.count > h.blocks),
            reloaded_bytes=source.nbytes * warming / length * (length < along.positions),
        )
        return Choice(counts.time(self.gpu), counts, replace(h, stages=stages), slices, workers, length)

    def tallying(self, h: Halo, sets: int) -> Choice | None:
        """The choice that also takes each channel's statistics, over the batch or, with `sets`, in each sample."""
        drain = ledgers.tallying(h.drain)
        if not (drain and self.simple) or self._foreign or (sets > 1 and h.axes[0] != 0):
            return None
        registers = h.tiles * h.blocks * h.wide // 2 + ledgers.registers(drain, h.blocks * h.columns)
        if registers + SPARE_REGISTERS > h.roles.consumer or not (choice := self.choice(replace(h, drain=drain))):
            return None
        items = math.prod(self._patches(h)) * cdiv(self.windows[h.axes[1]].positions, choice.length)
        pieces = ledgers.pieces(drain, self.result.shape[5], sets, items // sets)
        return choice._replace(cost=choice.cost + ledgers.cost(pieces), pieces=pieces)

    @property
    def _foreign(self) -> bool:
        """Whether a group's products take in other groups' channels, times zero."""
        return self.merge.groups > 1 or (self.count > 1 and self.merge.channels * self.form.source.itemsize % STEP != 0)

    def _packing(self, h: Halo) -> tuple[Gather, View]:
        """The filter as wgmma reads it, (taps in the plane x 16-byte runs of channels, taps along the march,
        columns / 8, 8 columns x one run), and the gather that makes it."""
        form, merge, run = self.form, self.merge, 16 // h.itemsize
        columns = (self.count, merge.groups, *(w.phases for w in form.windows), merge.pitch)
        order = (*range(8), 9, 8, 10) if form.interleaved else None
        packed = temporary("filter", (*h.taps[1:], 2 * h.depth, h.taps[0], *columns, run), h.dtype, order)

        def index(steps: dict[int, int]) -> Index:
            return Index(tuple(steps.get(axis, 0) for axis in range(11)))

        own = index({4: merge.groups, 5: 1}), index({9: 1}), index({2: run, 5: -form.w.shape[2], 10: 1})
        counted = {h.axes[1]: 3, h.axes[2]: 0, 3: 1}
        taps = form.tap_indices(11, [counted.get(axis, -1) for axis in (1, 2, 3)], (6, 7, 8), flipped=h.axes[1] - 1)
        shape = (h.taps[1] * h.taps[2] * 2 * h.depth, h.taps[0], math.prod(columns) // 8, 8 * run)
        return Gather(form.w, packed, (*own, *taps)), packed.restrided((packed.size,), (1,)).split(0, *shape)

    def schedule(self, choice: Choice, to_repair: Conv | None, planner: Planner[Gpu]) -> Schedule:
        h, form, merge = choice.kernel, self.form, self.merge
        packing, packed = self._packing(h)
        (source,), copies = prepared(form.source.permute(0, 2, 3, 4, 1), range(5), 1, planner)
        source = source.permute(*h.axes, 3, 4)
        maps = (
            TensorMap(source, (1, 1, *h.box, h.width // h.itemsize), h.width, tf32=h.itemsize == 4),
            TensorMap(packed, (2 * h.depth, h.taps[0], h.columns // 8, packed.shape[3]), tf32=h.itemsize == 4),
        )
        outer, down, across = self._patches(h)
        along = self.windows[h.axes[1]]
        segments = cdiv(along.positions, choice.length)
        if self.simple:
            landing = spots(self.result, h.axes[2], 3)
        else:
            landing = phased_spots(self.result, form, merge.pitch, self.problem.groups)
        march = March(
            slices=divisor(choice.slices),
            parts=divisor(cdiv(merge.columns, h.columns)),
            workers=choice.workers,
            items=outer * down * across * segments,
            across=divisor(across),
            down=divisor(down),
            segments=divisor(segments),
            length=choice.length,
            positions=along.positions,
            befores=tuple(self.windows[axis].before for axis in (*h.axes[1:], 3)),
            nothing=-0.0,
            spots=landing,
            ledger=choice.pieces and ledgers.ledger(choice.pieces),
        )
        blocks = choice.slices * choice.workers
        to_repair = to_repair or (self.problem if self._foreign or form.sparse else None)
        flags = to_repair and temporary("flags", (blocks * h.consumers * 4,), "int32")
        arguments = {"maps": maps, "march": march, "out": target(self.result, self.epilogue, flags), "H": h}
        launch = Launch(halo, (blocks,), arguments, h.roles.warps, registers=h.roles.entry, shared=h.shared, pdl=True)
        tiles = {"march": "ndh"[h.axes[1]], "patch": f"{h.height}x{h.tiles * h.run}", "columns": h.columns}
        tiles |= {"blocks": h.blocks, "width": h.width, "consumers": h.consumers, "stages": h.stages}
        why = "the filter stays in shared memory and each input row is loaded once"
        why += f"; {merge.groups} groups to a block-diagonal tile" * (merge.groups > 1)
        why += f"; {form.phases} stride phases side by side" * (form.phases > 1)
        route = planner.chose((h.axes, h.blocks, h.columns, h.height), (h.consumers, h.tiles, h.width))
        main = Schedule((launch,), choice.cost, why, tiles, route=route)
        after = [repair(to_repair, flags, self.gpu)] if to_repair else []
        return chain(planner.best(packing), *copies, main, *after, main=main)


def _ungrouped(view: View) -> View:
    """(groups, ..., k) as (1, ..., groups * k); the groups of a result always follow each other evenly."""
    joined = view.permute(1, 2, 3, 4, 0, 5).merge(4, 6)
    assert joined is not None
    return joined.insert(0, 1)


def schedules(problem: Conv, planner: Planner[Gpu], to_repair: Conv | None = None, sets: int = 0) -> Iterator[Schedule]:
    """`to_repair` is the problem to check NaNs against, if this one is a rewrite of it that added zero taps.

    With `sets`, the schedules are those of `Slicer.tallying`.
    """
    for form in side_by_side(problem):
        if form.phases > 256 or any(w.stride > 1 for w in form.windows):
            return
        for merge in merges(form):
            way = merge, form.interleaved
            if planner.allows(way) and merge.channels * form.taps <= 8192 and merge.columns <= 1024:
                slicer = Slicer(problem, form, merge, planner.device)
                choose = partial(slicer.tallying, sets=sets) if sets else slicer.choice
                choices = filter(None, map(choose, slicer.kernels(planner)))
                for choice in planner.shortlist(choices, lambda c: c.cost):
                    yield planner.marked(slicer.schedule(choice, to_repair, planner), way)
