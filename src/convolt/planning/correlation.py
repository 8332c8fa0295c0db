"""A forward pass or a data gradient as one correlation, whose columns hold all the stride phases."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..problem import Conv, Epilogue, Index, View
from ..problem.phases import Window, all_phases


class Correlation(NamedTuple):
    """`source` is (batch, groups * c, ...), `w` (groups, k, c, taps...) and `result` (groups, batch, d, h, w, k).

    Columns count (phases, k); or if they are `interleaved`, as suits a channels-first result, the phase along w is
    innermost, so that pairs of columns are aligned neighbours.
    """

    source: View
    w: View
    result: View
    epilogue: Epilogue
    windows: tuple[Window, ...]
    interleaved: bool = False

    @property
    def phases(self) -> int:
        return math.prod(window.phases for window in self.windows)

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def sparse(self) -> bool:
        """Whether some phase lacks some tap."""
        return self.phases * self.taps != math.prod(self.w.shape[3:])

    def tap_indices(self, rank: int, taps: Sequence[int], phases: Sequence[int], flipped: int = -1) -> list[Index]:
        """The filter's three tap coordinates in a `Gather` of `rank` loop axes, given which count taps and phases.

        The taps of the `flipped` axis are counted downwards.
        """
        indices = []
        for i, (window, j, r) in enumerate(zip(self.windows, taps, phases)):
            step = -window.tap_step if i == flipped else window.tap_step
            start = window.first_tap + (i == flipped) * (window.taps - 1) * window.tap_step
            indices.append(Index(tuple(step if axis == j else int(axis == r) for axis in range(rank)), start))
        return indices


def correlation(problem: Conv, shifts: bool = True) -> Correlation | None:
    """With `shifts`, the phases are aligned so that the fewest products are zero.

    A data gradient with no stride is left to `phases`, which makes a forward pass of it.
    """

    def spread(view: View) -> View:
        return view.split(1, problem.groups, view.shape[1] // problem.groups).permute(1, 0, 3, 4, 5, 2)

    result, epilogue = spread(problem.result), problem.epilogue.map(spread)
    if problem.role == "forward":
        w, windows = problem.w, tuple(map(Window.of, problem.axes))
        if min(w.strides[3:]) < 0:  # a flipped view: walk the filter itself backwards
            for i, window in enumerate(windows):
                w = w.narrow(3 + i, window.taps - 1, window.taps, -1)
            windows = tuple(window._replace(first_tap=window.taps - 1, tap_step=-1) for window in windows)
        return Correlation(problem.x, w, result, epilogue, windows)
    if max(problem.stride) == 1 or any(
        axis.stride > 1 and axis.dilation > 1 and axis.taps > 1 for axis in problem.axes
    ):
        return None
    choices = ([all_phases(axis, shift) for shift in (0, axis.before % axis.stride * shifts)] for axis in problem.axes)
    windows = tuple(min(pair, key=lambda window: window.positions * window.taps) for pair in choices)
    return Correlation(problem.y, problem.w.swap(1, 2), result, epilogue, windows)


def side_by_side(problem: Conv) -> Iterator[Correlation]:
    """The forms for a kernel whose tiles hold all phases."""
    form = correlation(problem)
    if form is None:
        return
    yield form
    result, last = form.result, form.windows[2]
    if last.phases in (2, 4, 8) and result.vector(4) % 2 == result.shape[4] % 2 == 0 and result.vector(4):
        last = all_phases(problem.axes[2], 0) if last.shift % 2 else last
        yield form._replace(windows=(*form.windows[:2], last), interleaved=True)
