"""Lays a channels-first problem out for the `planes` kernels: patches to threads, and runs to shared memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....problem import Conv, View, cdiv, gcd, round_up
from ..common.integers import Divisor, divisor, power_of_two
from ..jit.launch import Const, Wide, Written
from .patches import Format, Shape, Window, windows
from .runs import ZEROS, Side
from .stencil import Reach, Rule, Stencil
from .timing import THREADS, wavefronts


class Tensor(NamedTuple):
    """A view as (outer, channel, depth, height, width). The depth may be two axes, with `plane_stride` the inner.

    If it is `batched`, the depth is really the batch.
    """

    view: View
    share: int = 1
    plane_stride: int | None = None
    batched: bool = False

    def abreast(self, count: int) -> "Tensor":
        """With this many images in each step, along the outer axis."""
        images = self.view.select(0, 0).split(1, self.view.shape[2] // count, count)
        return self._replace(view=images.permute(2, 0, 1, 3, 4))

    @property
    def pitch(self) -> int:
        return self.view.strides[3] if self.view.shape[3] > 1 else self.view.shape[4]

    @property
    def format(self) -> Format:
        return Format(self.view.dtype, gcd(self.view.vector(4), self.view.shape[4]))

    @property
    def flat(self) -> bool:
        """Whether a stretch of rows can be copied as one run, without reading before the view's start."""
        view, (*_, height, width) = self.view, self.view.shape
        rows = view.vector(4) > 0 and width <= self.pitch <= 2 * width + 8 and height * self.pitch < 2**27
        return rows and view.align == 16 and min(view.strides) >= 0

    @property
    def adjacent(self) -> bool:
        """Whether a run can go on from one channel into the next."""
        return self.share == 1 and self.view.strides[1] == self.view.shape[3] * self.pitch

    def fields(self, planes: int, written: bool) -> dict[str, Any]:
        """The tensor's own part of a `Side`, for steps of so many planes."""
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


def tensors(problem: Conv) -> tuple[tuple[Rule, ...], View, tuple[Tensor, ...]] | None:
    """The rules, the filter, and the source, dense tensor and residual if any; None if they are not channels-first.

    Without a depth, blocks step through the batch instead. A transposed pass sums a channel multiplier as depth taps.
    """
    views, rules = Stencil.of(problem)
    k, w, summed = problem.k, problem.w.select(2, 0), problem.role == "dgrad" and problem.k > 1
    if batched := problem.axes[0][:3] == (1, 1, 1) and problem.before[0] == 0:
        views, rules = tuple(view.swap(0, 2) for view in views), (Rule(1, 1, 1, 0), *rules[1:])
    elif summed:
        return None
    found = [Tensor(views[0], k, None, batched), *map(Tensor, views[1:])]
    if summed:
        first = views[0].narrow(1, 0, problem.groups, k)
        found[0] = Tensor(first, 1, views[0].strides[1], batched)
        w, rules = w.swap(1, 2), (Rule(k, k, 1, 0), *rules[1:])
    gapless = problem.role == "wgrad" or found[1].pitch == views[1].shape[4]
    return (rules, w, tuple(found)) if gapless and all(tensor.flat for tensor in found) else None


def sharing(count: int) -> Divisor:
    return divisor(count) if count > 1 else Divisor(Const(1))


class Deal(NamedTuple):
    """The fields of a `Split` that are free to choose."""

    pack: int
    each: int
    lanes: int


class Dealing:
    """One shape of patch on one problem."""

    def __init__(self, rules: tuple[Rule, ...], parts: tuple[Tensor, ...], shape: Shape, weight: bool) -> None:
        self.tensors, self.shape, self.weight, self.reaches = parts, shape, weight, shape.reaches(rules)
        self.formats = (*(tensor.format for tensor in parts), None)[:3]
        self.windows = tuple(filter(None, windows(rules, shape, self.formats)))
        self.outer, self.channels, *sizes = parts[1].view.shape
        self.total, self.down, self.along = (cdiv(size, reach.outs) for size, reach in zip(sizes, self.reaches))
        self.patches = self.down * self.along
        if shape.banded and parts[0].batched:  # small planes fill a warp with several images
            self.outer = gcd(self.total, max(8 // power_of_two(self.patches), 1))
            self.tensors, self.total = tuple(tensor.abreast(self.outer) for tensor in parts), self.total // self.outer
        self.lines = all(tensor.view.shape[3] == 1 for tensor in parts)

    def deals(self) -> Iterator[Deal]:
        """Runs hold whole rows of patches. A banded warp, and a team that sums a filter, keep to one channel."""
        shape, unit, room = self.shape, 1 if self.lines else self.along, THREADS // self.shape.threads
        if unit > room:
            return
        if not shape.banded and all(tensor.adjacent for tensor in self.tensors):
            if not self.weight:
                yield Deal(min(self.channels, 2**30 // self.patches), room // unit * unit, THREADS)
            elif self.patches <= room:
                yield Deal(room // self.patches, room // self.patches * self.patches, THREADS)
        for most in sorted({room // runs // unit * unit for runs in (1, 2, 3, 4, 8)} - {0}):
            count = round_up(cdiv(self.patches, cdiv(self.patches, most)), unit)
            yield Deal(1, count, min(round_up(count, 8), power_of_two(count)) * 4 if shape.banded else count)

    def pieces(self, deal: Deal) -> int:
        return cdiv(deal.pack * self.patches, deal.each)

    def together(self, deal: Deal) -> int:
        """The runs that must be of one channel."""
        return cdiv(32, deal.lanes) if self.shape.banded else 1

    def parts(self, deal: Deal) -> int:
        return round_up(self.outer * self.pieces(deal), self.together(deal))

    def blocks(self, deal: Deal) -> int:
        return cdiv(cdiv(self.channels, deal.pack) * self.parts(deal), THREADS // deal.lanes)

    def slot(self, i: int, deal: Deal) -> int:
        """Bytes that hold any run of tensor `i`, wherever it starts. An odd number of pieces spreads the banks."""
        tensor, window, (height, width) = self.tensors[i], self.windows[i], self.tensors[i].view.shape[3:]
        if self.lines:
            columns = Reach(0, window.columns, window.left, window.width, ())
            elements = _extent(columns, deal.each, self.along, width, deal.pack)
        else:
            rows = self.reaches[1] if i == 0 else Reach.plain(self.shape.rows)
            elements = _extent(rows, deal.each // self.along, self.down, height, deal.pack) * tensor.pitch
        return round_up(elements * window.size + 16 * window.ragged + 2 * window.edge * self.lines, 16) | 16

    @property
    def zeros(self) -> int:
        """Bytes of zeros that any row of a window fits in. As many are left free after the last buffer."""
        return max(round_up((max(w.high, 0) - min(w.low, 0) + w.columns) * w.size, 16) for w in self.windows) + 16

    def sides(self, deal: Deal, stages: int, steps: int) -> tuple[list[Side], int]:
        """Each tensor's argument, and the shared memory that they take in a block of so many steps."""
        found, base = [], ZEROS.value + self.zeros
        for i, (tensor, window) in enumerate(zip(self.tensors, self.windows)):
            written, slot = i == 1 and not self.weight, self.slot(i, deal)
            front, top = (self.reaches[0].lead, self.reaches[1].lead) if i == 0 else (0, 0)
            buffer = slot * (THREADS // deal.lanes)
            found.append(
                Side(**tensor.fields(window.planes, written), front=front, top=top, base=base, buffer=buffer, slot=slot)
            )
            base += buffer * window.planes * min(2 if written else stages, steps)
        return found, base + self.zeros

    def conflicts(self, i: int, deal: Deal) -> int:
        """Cycles of shared memory in which a warp reads one row of its windows in tensor `i`."""
        tensor, window, slot = self.tensors[i], self.windows[i], self.slot(i, deal)
        addresses = []
        for thread in range(32):
            run, lane = divmod(thread, deal.lanes)
            rest, column = divmod(min(lane // self.shape.threads, deal.each - 1), self.along)
            channel, row = divmod(rest, self.down)
            at = (channel * tensor.view.shape[3] + row * window.rows) * tensor.pitch + column * window.columns
            addresses.append(run * slot + (at + lane % self.shape.threads * 2) * window.size)
        return _row_cycles(window, addresses)


def _row_cycles(window: Window, addresses: list[int]) -> int:
    counts = [count for _, count in window.loads]
    return sum(counts.count(count) * wavefronts(addresses, count * window.size) for count in set(counts))


def _extent(reach: Reach, count: int, patches: int, size: int, pack: int) -> int:
    """The most inputs from the first that `count` patches in a row read to the last, with `patches` to a channel."""
    extent = (count - 1) * reach.ins + reach.window
    if pack > 1:  # a window that lies wholly outside its channel is moved to the nearest element
        extent += cdiv(count - 1, patches) * max(size - patches * reach.ins, 0)
        extent += max(reach.lead + 1, 0) + max(1 - reach.lead - reach.window, 0)
    return min(extent, pack * size)
