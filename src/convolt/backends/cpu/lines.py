"""Walks the lines of a depthwise box, and covers each with sliding tiles."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...problem import ITEMSIZE
from .boxes import Box
from .host import Isa
from .indices import BATCH, GROUP, OUTS, Indexed, Phase, Sweep
from .jit.language import Int, Rows, Variable, loop, minimum, when
from .jit.records import Many
from .sliding import slide
from .staging import Layout

MOST_ROWS = 1024  # of a filter, over its first two axes


class _Strip(NamedTuple):
    kernel: Int
    width: Int


class _Run(NamedTuple):
    """Kernels for some neighbouring phases along W. The first three fields are as in a `Phase`."""

    first_out: Int
    outs: Int
    start: Int
    out_step: Int  # between the outputs of a tile
    strips: Any  # widest first


class _Axis(NamedTuple):
    size: Int
    move: Int
    reach: Int
    period: Int
    tap_period: Int
    phases: Any
    strides: tuple[Int, Int, Int]  # of the image, the filter and the outputs


class Walk(NamedTuple):
    """Calls the sliding kernels for each line of a box."""

    axes: tuple[_Axis, _Axis, _Axis]
    joint: _Run  # of all the phases, as far as each has outputs
    single: Any  # a run for each phase, to do the rest
    new_rows: Int  # of the image, that each line brings in from memory
    batch_strides: tuple[Int, Int]
    sizes: tuple[Int, Int, Int]  # of their elements

    def _outputs(self, box: Box, axis: int) -> Iterator[tuple[Phase, Int, Int]]:
        """Each output of the box along an axis: its phase, its first tap's position in the image, and its offset."""
        (first, count), a = box[OUTS[axis]], self.axes[axis]
        for q in loop(first + count, first):
            for phase in a.phases:
                with when(q < phase.outs):
                    yield phase, phase.start + q * a.move, (phase.first_out + q * a.period) * a.strides[2]

    def _taps(self, axis: int, phase: Phase, start: Int) -> Iterator[tuple[Int, Int]]:
        """The offsets, in the image and in the filter, of the taps that meet the image."""
        a = self.axes[axis]
        for j in loop(phase.taps):
            at = start + j * a.reach
            with when((at >= 0) & (at < a.size)):
                yield at * a.strides[0], (phase.first_tap + j * a.tap_period) * a.strides[1]

    def __call__(self, box: Box, origins: tuple[Int, Int, Int]) -> None:
        (group, groups), (first, count), rows = box[GROUP], box[BATCH], Rows.local(MOST_ROWS, 2)
        image, filter, outputs = (origin + group * size for origin, size in zip(origins, self.sizes))
        for n in loop(first + count, first):
            for deep, front, plane in self._outputs(box, 0):
                for high, top, line in self._outputs(box, 1):
                    found = Variable(0)
                    for x_plane, w_plane in self._taps(0, deep, front):
                        for x_line, w_line in self._taps(1, high, top):
                            rows[found.value] = x_plane + x_line, w_plane + w_line
                            found.value += 1
                    x, y = image + n * self.batch_strides[0], outputs + n * self.batch_strides[1] + plane + line
                    self._line(box, x, filter, y, (rows.address, found.value, self.new_rows, groups))

    def _line(self, box: Box, x: Int, w: Int, y: Int, rest: tuple[Int, ...]) -> None:
        (first, count), a = box[OUTS[2]], self.axes[2]
        x_step, w_step, y_step = a.strides

        def cover(run: _Run, begin: Int) -> Int:
            q, end = Variable(begin), minimum(first + count, run.outs)
            for kernel, width in run.strips:
                tiles, column = (end - q.value) // width, run.start + q.value * a.move
                with when(tiles > 0):
                    at = y + (run.first_out + q.value * a.period) * y_step
                    kernel(x, w, at, x_step, w_step, y_step * run.out_step, column, a.size, tiles, *rest)
                    q.value += tiles * width
            return q.value

        done = cover(self.joint, first)
        for run in self.single:
            cover(run, done)


def _joins(isa: Isa, sweep: Sweep) -> bool:
    """Whether one tile holds all the phases. It then writes whole runs of memory, and the phases share its loads."""
    return len(sweep.phases) == sweep.period <= isa.registers // 8


def tile_widths(isa: Isa, sweep: Sweep) -> tuple[int, ...]:
    """Outputs of a phase to a tile. Networks' maps are mostly multiples of seven or of eight wide. A short or strided
    filter waits on memory, where a narrow tile has fewer lines in flight."""
    if sweep.period > 1 and _joins(isa, sweep):
        widest = isa.registers // 2 // sweep.period
        return widest, widest // 2, 1
    short = sweep.taps <= 4 or sweep.move > 1
    if sweep.outs % 7 == 0 and not (short and sweep.outs > 14):
        return (14, 7, 1) if isa.registers == 32 else (7, 4, 1)
    return (16, 4, 1) if isa.registers == 32 and not short else (8, 4, 1)


def _run(sweep: Sweep, phases: Sequence[Phase], widths: Sequence[int], kind: tuple[Any, ...]) -> _Run:
    """`kind` holds the first arguments of `slide`."""
    start, outs = min((phase.start for phase in phases if phase.taps), default=0), phases[-1].outs
    taps = [
        (i, phase.start - start + j * sweep.reach, phase.first_tap + j * sweep.tap_period)
        for i, phase in enumerate(phases)
        for j in range(phase.taps)
    ]
    shape = len(phases), sweep.move, tuple(sorted(taps, key=lambda tap: tap[1]))
    strips = [_Strip(slide(*kind, n, *shape), n) for n in widths if n <= outs]
    return _Run(phases[0].first_out, outs, start, sweep.period // len(phases), Many(strips, _Strip(0, 0)))


def walk_of(conv: Indexed, layouts: list[Layout], weight: bool, few: bool, isa: Isa) -> Walk:
    dtypes, sweep = tuple(layout.dtype for layout in layouts), conv.sweeps[2]
    axes = [
        _Axis(*s[:5], Many(s.phases), tuple(layout.strides[axis] for layout in layouts))  # type: ignore[call-arg,arg-type]
        for axis, s in enumerate(conv.sweeps, 3)
    ]
    widths, joins, kind = tile_widths(isa, sweep), _joins(isa, sweep), (dtypes, weight, few)
    joint = _run(sweep, sweep.phases, widths if joins else (), kind)
    left = [phase for phase in sweep.phases if not joins or phase.outs > joint.outs]
    single = Many([_run(sweep, [phase], (1,) if joins else widths, kind) for phase in left], like=joint)
    new_rows = 0 if layouts[0].nbytes else conv.sweeps[1].move
    batch_strides = layouts[0].strides[1], layouts[2].strides[1]
    return Walk(tuple(axes), joint, single, new_rows, batch_strides, tuple(map(ITEMSIZE.get, dtypes)))  # type: ignore[arg-type]
