"""What both Ampere kernels plan alike: the axes' roles, the strands, and an operand's lines in a stage."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....planning import Planner, Schedule
from ....problem import Conv, Gather, View, cdiv, gcd, round_up, temporary
from ....problem.phases import Window
from ..common.integers import NARROW, divisor, integer
from ..costs.multiprocessor import MOST_REGISTERS, REGISTERS, blocks_in_shared
from ..device import Gpu
from .strands_kernel import BANK_ROW, LineLayout, Source, StrandGrid

AXES = ((1, 0, 2), (0, 1, 2), (2, 0, 1))  # of (d, h, w): the slide, the outer and the inner axis
VECTOR = 8  # channels in one copy
MAX_TAPS = 11  # along the slide or in a halo, which are unrolled
MAX_STRIDE = 4  # of those axes; a stage grows with the square of it
MAX_WARPS = 16  # on a multiprocessor: more would leave each under 128 registers
GLUON_BYTES = 16  # that the compiler adds to a launch's shared memory, at most


def serves(problem: Conv, gpu: Gpu) -> bool:
    """Strands and coordinates are counted in 32 bits."""
    types = problem.dtype in ("float16", "bfloat16") and problem.result.itemsize in (2, 4)
    positions = max(problem.x.size // problem.x.shape[1], problem.pixels)
    reach = max(a.out * a.stride + a.span + abs(a.before) for a in problem.axes)
    return gpu.sm >= 80 and types and problem.padding_mode == "zeros" and 16 * max(positions, reach) < NARROW


def orientations(windows: Sequence[Window]) -> Iterator[tuple[int, ...]]:
    """The slide is an axis with the most taps, as those come free; w only if it has more than the others."""
    able = [axes for axes in AXES if windows[axes[0]].taps <= MAX_TAPS and _line_stride(windows[axes[0]]) <= MAX_STRIDE]
    ranks = [(windows[axes[0]].positions > 1, windows[axes[0]].taps > 1) for axes in able]
    best = [axes for axes, rank in zip(able, ranks) if rank == max(ranks)]
    yield from best[:1] + [axes for axes in best[1:] if axes[0] != 2]


def _line_stride(window: Window) -> int:
    return window.stride if window.taps > 1 else 1


def aligned(view: View, groups: int, planner: Planner[Gpu]) -> tuple[View, tuple[Schedule, ...]]:
    """An activation (batch, channels, d, h, w) whose groups are whole 16-byte vectors, and the copy that makes it."""
    channels = view.shape[1] // groups
    if channels % VECTOR == 0 and view.vector(1) == VECTOR:
        return view, ()
    padded = round_up(channels, VECTOR)
    shape = view.shape[0], groups * padded, *view.shape[2:]
    copy = temporary(f"{view.buffer.name} aligned", shape, view.dtype, (0, 2, 3, 4, 1))
    copying = Gather.copy(view.split(1, groups, channels), copy.split(1, groups, padded))  # zeros past the last channel
    return copy, (planner.unforced.best(copying),)


def register_limit(wanted: int, warps: int) -> int:
    """The most for each thread that still admits as many blocks as `wanted` would."""
    blocks = max(min(REGISTERS // (32 * warps * wanted), MAX_WARPS // warps), 1)
    return min(REGISTERS // (32 * warps * blocks) // 8 * 8, MOST_REGISTERS)


def shared_bytes(stage_bytes: int) -> int:
    return BANK_ROW.value + 2 * stage_bytes


def resident(gpu: Gpu, stage_bytes: int, registers: int, warps: int) -> int:
    """Blocks on one multiprocessor."""
    by_registers = REGISTERS // (32 * warps * round_up(register_limit(registers, warps), 8))
    return min(by_registers, blocks_in_shared(gpu, shared_bytes(stage_bytes) + GLUON_BYTES))


class Strands(NamedTuple):
    """`windows` are those of the slide, the outer and the inner axis. With a `halo`, a stage serves all the inner taps;
    without, each has stages of its own, as in im2col. A tile is `per_tile` strands."""

    samples: int
    windows: tuple[Window, ...]
    length: int
    halo: bool
    per_tile: int

    @staticmethod
    def halos(inner: Window) -> tuple[bool, ...]:
        """The choices worth trying. A halo is large where windows are dilated or strided."""
        if not (inner.stride <= min(inner.taps, MAX_STRIDE) and 1 < inner.taps <= MAX_TAPS):
            return (False,)
        return (True,) if inner.stride == inner.dilation == 1 else (True, False)

    @property
    def residues(self) -> int:
        return self.windows[0].dilation if self.windows[0].taps > 1 else 1

    @property
    def segments(self) -> int:
        return cdiv(self.windows[0].positions, self.length * self.residues)

    @property
    def ragged(self) -> bool:
        """Whether some strands pass the end of the slide."""
        return self.windows[0].positions % (self.length * self.residues) != 0

    @property
    def total(self) -> int:
        return self.samples * self.segments * self.residues * self.windows[1].positions * self.windows[2].positions

    @property
    def staged_taps(self) -> tuple[int, int]:
        """The outer and the inner taps that take stages of their own."""
        return self.windows[1].taps, 1 if self.halo else self.windows[2].taps

    def layout(self, channels: int) -> LineLayout:
        slide, _, inner = self.windows
        layout = LineLayout(channels, self.length, _line_stride(slide), slide.taps)
        return replace(layout, slot_stride=inner.stride, inner_taps=inner.taps) if self.halo else layout

    @property
    def _row_slots(self) -> int:
        """Neighbouring rows share their padding."""
        w = self.windows[2]
        if not self.halo:
            return w.positions
        whole = (w.positions - 1) * w.stride + (w.taps - 1) * w.dilation + 1
        return max(min(whole, max(w.size + w.before, whole - w.before)), w.positions * w.stride)

    @property
    def slots(self) -> int:
        w = self.windows[2]
        if not self.halo:
            return self.per_tile
        row_ends = (w.positions - gcd(w.positions, self.per_tile) + self.per_tile - 1) // w.positions  # at most
        gap = self._row_slots - w.positions * w.stride
        return (self.per_tile - 1) * w.stride + (w.taps - 1) * w.dilation + 1 + row_ends * gap

    def stage_bytes(self, channels: int) -> int:
        return self.layout(channels).lines * round_up(2 * channels * self.slots, BANK_ROW.value)

    def grid(self) -> StrandGrid:
        residues, outer = (divisor(n) if n > 1 else None for n in (self.residues, self.windows[1].positions))
        return StrandGrid(divisor(self.segments), residues, outer, divisor(self.windows[2].positions))

    def source(self, view: View, axes: Sequence[int], groups: int, line_step: int = 0) -> Source:
        """Of an `aligned` view. The `line_step` is this operand's own unless it is given."""
        (slide, outer, inner), reach = self.windows, max(map(abs, view.reach))
        pixels = view.permute(0, *(2 + axis for axis in axes))
        return Source(
            pointer=view,
            sizes=pixels.shape,
            strides=tuple(integer(stride if n > 1 else 0, reach) for n, stride in zip(pixels.shape, pixels.strides)),
            steps=(slide.stride, outer.stride, 1 if self.halo else inner.stride),
            dilations=tuple(w.dilation for w in self.windows),
            befores=tuple(w.before for w in self.windows),
            line_step=line_step or (slide.dilation if slide.taps > 1 else slide.stride),
            channels=view.shape[1] // groups,
            row_slots=divisor(self._row_slots),
            slots=self.slots,
        )
