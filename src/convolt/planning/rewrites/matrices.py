"""1x1 and patch convolutions as plain GEMM over views: windows that tile the input need no gathering."""

from collections.abc import Iterator, Sequence

from ...problem import Conv, Epilogue, Gemm, View
from ..planner import Algorithm, Planner, Schedule, chain

# The indices of the product: group, batch, outputs (3), channels of y, channels of x, taps (3).
GROUP, PIXELS, FILTERS, WINDOW = (0,), (1, 2, 3, 4), (5,), (6, 7, 8, 9)


def _runs(axes: Sequence[int], views: Sequence[View]) -> list[tuple[int, ...]]:
    """`axes` in the fewest runs that one stride walks in every view, the longest last."""
    runs: list[tuple[int, ...]] = []
    for axis in sorted((a for a in axes if views[0].shape[a] > 1), key=lambda a: abs(views[0].strides[a])):
        if runs and all(v.permute(axis, *runs[-1]).merge(0, len(runs[-1]) + 1) for v in views):
            runs[-1] = (axis, *runs[-1])
        else:
            runs.append((axis,))
    return sorted(runs, key=lambda run: views[0].permute(*run).size) or [()]


def _arranged(view: View, runs: Sequence[tuple[int, ...]]) -> View:
    merged = [view.permute(*run).merge(0, len(run)) for run in runs]
    return view.restrided([m.shape[0] for m in merged if m], [m.strides[0] for m in merged if m])


def contraction(
    a: View, b: View, result: View, epilogue: Epilogue, m: Sequence[int], n: Sequence[int], k: Sequence[int]
) -> Gemm | None:
    """Views over one list of indices as a GEMM. Rows or columns that do not merge become batch axes."""
    *more_rows, rows = _runs(m, [result, a, *epilogue.views])
    *more_columns, columns = _runs(n, [result, b, *epilogue.views])
    *unmerged, depth = _runs(k, [a, b])
    if unmerged:
        return None
    batch = [GROUP, *more_rows, *more_columns]
    return Gemm(
        _arranged(a, [*batch, rows, depth]),
        _arranged(b, [*batch, depth, columns]),
        _arranged(result, [*batch, rows, columns]),
        epilogue.map(lambda view: _arranged(view, [*batch, rows, columns])),
    )


def as_gemm(problem: Conv) -> Gemm | None:
    """The pass as one GEMM, if the strides allow. A data gradient must write every position of x exactly once."""
    axes, (groups, k, c, *taps) = problem.axes, problem.w.shape
    if any(a.padded or (a.span > a.stride and a.out > 1) for a in axes):
        return None
    if problem.role == "dgrad" and any(a.out * a.taps != a.size for a in axes):
        return None
    shape = (groups, problem.batch, *problem.y.shape[2:], k, c, *taps)

    def windows(x: View) -> View:
        batch, channel, *steps = x.strides
        outs, inner = ([s * f for s, f in zip(steps, factors)] for factors in (problem.stride, problem.dilation))
        start = -sum(s * b for s, b in zip(steps, problem.before))
        return x.restrided(shape, (c * channel, batch, *outs, 0, channel, *inner), start)

    def outputs(y: View) -> View:
        batch, channel, *steps = y.strides
        return y.restrided(shape, (k * channel, batch, *steps, channel, 0, 0, 0, 0))

    x, y, w = windows(problem.x), outputs(problem.y), problem.w.insert(1, *shape[1:5])
    if problem.role == "forward":
        gemm = contraction(x, w, y, problem.epilogue.map(outputs), PIXELS, FILTERS, WINDOW)
    elif problem.role == "dgrad":
        gemm = contraction(y, w, x, problem.epilogue.map(windows), PIXELS, WINDOW, FILTERS)
    else:
        epilogue = problem.epilogue.map(lambda view: view.insert(1, *shape[1:5]))
        gemm = contraction(y, x, w, epilogue, FILTERS, WINDOW, PIXELS)
    return gemm and gemm._replace(precision=problem.precision)


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    if gemm := as_gemm(problem):
        for inner in planner.variants(gemm):
            yield chain(inner, main=inner, why="windows do not overlap, so this is a GEMM")


AS_GEMM = Algorithm("gemm", Conv, propose, takes_expressions=True)
