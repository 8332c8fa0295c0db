"""Lays a channels-first problem out for its kernels: patches to threads, and runs to shared memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....problem import Conv, View, cdiv, gcd, round_up
from ..common.integers import NARROW, Divisor, divisor, power_of_two
from ..common.stencil import AxisRule, Footprint, Stencil
from ..jit.launch import Const, Wide, Written
from .channels_first_copy_kernel import ZEROS, TensorParams
from .channels_first_tables import PatchShape, RowFormat, Window, windows
from .costs import THREADS, wavefronts

MOST_PLANE = 2**27  # elements, so that byte offsets within a plane fit 32 bits
WARP_PATCHES = 8  # banded patches in a warp, one for each row of an MMA's fragment


class Operand(NamedTuple):
    """A view as (outer, channel, depth, height, width). The depth may be two axes, with `plane_stride` the inner.

    If it is `batched`, the depth is really the batch.
    """

    view: View
    share: int = 1
    plane_stride: int | None = None
    batched: bool = False

    def side_by_side(self, count: int) -> "Operand":
        """With this many images in each step, along the outer axis."""
        images = self.view.select(0, 0).split(1, self.view.shape[2] // count, count)
        return self._replace(view=images.permute(2, 0, 1, 3, 4))

    @property
    def pitch(self) -> int:
        return self.view.strides[3] if self.view.shape[3] > 1 else self.view.shape[4]

    @property
    def format(self) -> RowFormat:
        return RowFormat(self.view.dtype, gcd(self.view.vector(4), self.view.shape[4]))

    @property
    def flat(self) -> bool:
        """Whether a stretch of rows can be copied as one run, without reading before the view's start."""
        view, (*_, height, width) = self.view, self.view.shape
        # The gaps between rows are copied too, so they may be about as long as the rows and no longer.
        rows = view.vector(4) > 0 and width <= self.pitch <= 2 * width + 8 and height * self.pitch < MOST_PLANE
        return rows and view.align == 16 and min(view.strides) >= 0

    @property
    def adjacent(self) -> bool:
        """Whether a run can go on from one channel into the next."""
        return self.share == 1 and self.view.strides[1] == self.view.shape[3] * self.pitch

    def fields(self, planes: int, written: bool) -> dict[str, Any]:
        """The tensor's own part of a `TensorParams`, for steps of so many planes."""
        view, (depth, height, width) = self.view, self.view.shape[2:]
        outer, channel, plane = (s * (n > 1) for n, s in zip(view.shape[:3], view.strides))
        step = plane * planes
        if self.plane_stride is not None:
            view = view.restrided((*view.shape, planes), (*view.strides, self.plane_stride))
            step, plane, depth = plane, self.plane_stride, depth * planes
        strides = {"outer_stride": outer, "channel_stride": channel, "step_stride": step, "plane_stride": plane}
        return {
            "pointer": Written(view) if written else view,
            **{name: Wide(stride * view.itemsize) for name, stride in strides.items()},
            **{"pitch": self.pitch * view.itemsize, "share": sharing(self.share)},
            **{"depth": depth, "height": height, "width": width},
        }


def operands_of(problem: Conv) -> tuple[tuple[AxisRule, ...], View, tuple[Operand, ...]] | None:
    """The rules, the filter, and the source, dense tensor and residual if any; None if they are not channels-first.

    Without a depth, blocks step through the batch instead. A transposed pass sums a channel multiplier as depth taps.
    """
    views, rules = Stencil.of(problem)
    k, w, summed = problem.k, problem.w.select(2, 0), problem.role == "dgrad" and problem.k > 1
    if batched := problem.axes[0][:3] == (1, 1, 1) and problem.before[0] == 0:
        views, rules = tuple(view.swap(0, 2) for view in views), (AxisRule(1, 1, 1, 0), *rules[1:])
    elif summed:
        return None
    found = [Operand(views[0], k, None, batched), *map(Operand, views[1:])]
    if summed:
        first = views[0].narrow(1, 0, problem.groups, k)
        found[0] = Operand(first, 1, views[0].strides[1], batched)
        w, rules = w.swap(1, 2), (AxisRule(k, k, 1, 0), *rules[1:])
    gapless = problem.role == "wgrad" or found[1].pitch == views[1].shape[4]
    return (rules, w, tuple(found)) if gapless and all(tensor.flat for tensor in found) else None


def sharing(count: int) -> Divisor:
    return divisor(count) if count > 1 else Divisor(Const(1))


class RunConfig(NamedTuple):
    """The fields of a `ThreadMap` that are free to choose."""

    pack: int
    run_patches: int
    lanes: int


class ThreadMapper:
    """The thread maps of one shape of patch on one problem."""

    def __init__(
        self, rules: tuple[AxisRule, ...], operands: tuple[Operand, ...], shape: PatchShape, wgrad: bool
    ) -> None:
        self.operands, self.shape, self.wgrad, self.footprints = operands, shape, wgrad, shape.footprints(rules)
        self.formats = (*(tensor.format for tensor in operands), None)[:3]
        self.windows = tuple(filter(None, windows(rules, shape, self.formats)))
        self.outer, self.channels, *sizes = operands[1].view.shape
        self.total_steps, self.patches_h, self.patches_w = map(cdiv, sizes, (f.outs for f in self.footprints))
        self.patches = self.patches_h * self.patches_w
        if shape.banded and operands[0].batched:  # small planes fill a warp with several images
            self.outer = gcd(self.total_steps, max(WARP_PATCHES // power_of_two(self.patches), 1))
            self.operands = tuple(tensor.side_by_side(self.outer) for tensor in operands)
            self.total_steps //= self.outer
        self.lines = all(tensor.view.shape[3] == 1 for tensor in operands)

    def run_configs(self) -> Iterator[RunConfig]:
        """Runs hold whole rows of patches. A banded warp, and a team that sums a filter, keep to one channel."""
        shape, unit, room = self.shape, 1 if self.lines else self.patches_w, THREADS // self.shape.threads
        if unit > room:
            return
        if not shape.banded and all(tensor.adjacent for tensor in self.operands):
            if not self.wgrad:
                yield RunConfig(min(self.channels, NARROW // self.patches), room // unit * unit, THREADS)
            elif self.patches <= room:
                yield RunConfig(room // self.patches, room // self.patches * self.patches, THREADS)
        for most in sorted({room // runs // unit * unit for runs in (1, 2, 3, 4, 8)} - {0}):
            count = round_up(cdiv(self.patches, cdiv(self.patches, most)), unit)
            padded = min(round_up(count, WARP_PATCHES), power_of_two(count))  # whole warps, or an even part of one
            yield RunConfig(1, count, padded * shape.threads if shape.banded else count)

    def pieces(self, runs: RunConfig) -> int:
        return cdiv(runs.pack * self.patches, runs.run_patches)

    def together(self, runs: RunConfig) -> int:
        """The runs that must be of one channel."""
        return cdiv(32, runs.lanes) if self.shape.banded else 1

    def parts(self, runs: RunConfig) -> int:
        return round_up(self.outer * self.pieces(runs), self.together(runs))

    def blocks(self, runs: RunConfig) -> int:
        return cdiv(cdiv(self.channels, runs.pack) * self.parts(runs), THREADS // runs.lanes)

    def slot(self, i: int, runs: RunConfig) -> int:
        """Bytes that hold any run of tensor `i`, wherever it starts. An odd number of pieces spreads the banks."""
        tensor, window, (height, width) = self.operands[i], self.windows[i], self.operands[i].view.shape[3:]
        if self.lines:
            columns = Footprint(0, window.columns, window.left, window.width, ())
            elements = _extent(columns, runs.run_patches, self.patches_w, width, runs.pack)
        else:
            rows = self.footprints[1] if i == 0 else Footprint.plain(self.shape.rows)
            count = runs.run_patches // self.patches_w
            elements = _extent(rows, count, self.patches_h, height, runs.pack) * tensor.pitch
        return round_up(elements * window.itemsize + 16 * window.ragged + 2 * window.edge * self.lines, 16) | 16

    @property
    def zeros(self) -> int:
        """Bytes of zeros that any row of a window fits in. As many are left free after the last buffer."""
        return max(round_up((max(w.high, 0) - min(w.low, 0) + w.columns) * w.itemsize, 16) for w in self.windows) + 16

    def tensor_params(self, runs: RunConfig, stages: int, steps: int) -> tuple[list[TensorParams], int]:
        """Each tensor's argument, and the shared memory that they take in a block of so many steps."""
        found, base = [], ZEROS.value + self.zeros
        for i, (tensor, window) in enumerate(zip(self.operands, self.windows)):
            written, slot = i == 1 and not self.wgrad, self.slot(i, runs)
            front, top = (self.footprints[0].lead, self.footprints[1].lead) if i == 0 else (0, 0)
            buffer = slot * (THREADS // runs.lanes)
            fields = tensor.fields(window.planes, written)
            found.append(TensorParams(**fields, front=front, top=top, base=base, buffer=buffer, slot=slot))
            base += buffer * window.planes * min(2 if written else stages, steps)  # results are double-buffered
        return found, base + self.zeros

    def conflicts(self, i: int, runs: RunConfig) -> int:
        """Cycles of shared memory in which a warp reads one row of its windows in tensor `i`."""
        tensor, window, slot = self.operands[i], self.windows[i], self.slot(i, runs)
        addresses = []
        for thread in range(32):
            run, lane = divmod(thread, runs.lanes)
            rest, column = divmod(min(lane // self.shape.threads, runs.run_patches - 1), self.patches_w)
            channel, row = divmod(rest, self.patches_h)
            at = (channel * tensor.view.shape[3] + row * window.rows) * tensor.pitch + column * window.columns
            addresses.append(run * slot + (at + lane % self.shape.threads * 2) * window.itemsize)
        return _row_cycles(window, addresses)


def _row_cycles(window: Window, addresses: list[int]) -> int:
    counts = [count for _, count in window.loads]
    return sum(counts.count(count) * wavefronts(addresses, count * window.itemsize) for count in set(counts))


def _extent(footprint: Footprint, count: int, patches: int, size: int, pack: int) -> int:
    """The most inputs from the first that `count` patches in a row read to the last, with `patches` to a channel."""
    extent = (count - 1) * footprint.ins + footprint.window
    if pack > 1:  # a window that lies wholly outside its channel is moved to the nearest element
        extent += cdiv(count - 1, patches) * max(size - patches * footprint.ins, 0)
        extent += max(footprint.lead + 1, 0) + max(1 - footprint.lead - footprint.window, 0)
    return min(extent, pack * size)
