"""The textbook algorithms: im2col then a GEMM, and a GEMM then col2im. Columns exist for one chunk at a time."""

from collections.abc import Iterator

from ...problem import Conv, Epilogue, Gather, Gemm, View, accumulator, temporary
from ...problem.unfold_call import fold, unfold
from ..planner import Algorithm, Planner, Schedule, chain
from .matrices import FILTERS, PIXELS, WINDOW, contraction
from .pieces import Solver, count, fitted, halvings, layout, sample

COLUMN_BYTES = 64 << 20  # larger chunks gain nothing, whatever the limit allows
MANY_CHUNKS = 64  # past this many, they may be larger, since each takes time to plan


def _window_order(problem: Conv) -> tuple[int, ...]:
    """A window's axes in the columns. Channels go innermost only if they do in w and there is one group."""
    return (2, 3, 4, 1) if problem.groups == 1 and layout(problem.w)[-1] == 2 else (1, 2, 3, 4)


def _columns(problem: Conv, dtype: str) -> View:
    """(batch, channels, taps..., outputs...), with each window innermost if the channels of y are."""
    order = (
        (0, 5, 6, 7, *_window_order(problem)) if layout(problem.y)[-1] == 1 else (*_window_order(problem), 0, 5, 6, 7)
    )
    return temporary("columns", (*problem.x.shape[:2], *problem.w.shape[3:], *problem.y.shape[2:]), dtype, order)


def _product(problem: Conv, columns: View) -> Gemm | None:
    """The pass as a GEMM with `columns` in the place of x, unless the summed axes of w or y do not merge."""
    groups, k, *window = problem.w.shape

    def outputs(y: View) -> View:
        return y.split(1, groups, k).permute(1, 0, 3, 4, 5, 2).insert(6, *window)

    def weights(w: View) -> View:
        return w.insert(1, problem.batch, *problem.y.shape[2:])

    x = columns.split(1, groups, problem.c).permute(1, 0, 6, 7, 8, 2, 3, 4, 5).insert(5, k)
    y, w = outputs(problem.y), weights(problem.w)
    if problem.role == "forward":
        gemm = contraction(x, w, y, problem.epilogue.map(outputs), PIXELS, FILTERS, WINDOW)
    elif problem.role == "wgrad":
        gemm = contraction(y, x, w, problem.epilogue.map(weights), FILTERS, WINDOW, PIXELS)
    else:
        gemm = contraction(y, w, x, Epilogue(), PIXELS, WINDOW, FILTERS)
    return gemm and gemm._replace(precision=problem.precision)


def _im2col(problem: Conv, planner: Planner) -> Schedule:
    columns = _columns(problem, problem.dtype)
    copies = [unfold(problem.x, columns, problem.axes)]
    if (gemm := _product(problem, columns)) is None:
        if problem.role == "forward":
            dense = temporary(
                "weight", problem.w.shape, problem.dtype, (0, 1, *(i + 1 for i in _window_order(problem)))
            )
            copies.append(Gather.copy(problem.w, dense))
            gemm = _product(problem._replace(w=dense), columns)
        else:
            order = (0, 2, 3, 4, 1) if layout(problem.y)[-1] == 1 else (1, 0, 2, 3, 4)
            dense = temporary("grad_output", problem.y.shape, problem.dtype, order)
            copies.append(Gather.copy(problem.y, dense))
            gemm = _product(problem._replace(y=dense), columns)
    assert gemm is not None
    room = planner.beside(*(copy.result for copy in copies))
    product = room.best(gemm)
    return chain(*map(room.best, copies), product, main=product, why="windows are copied into columns for a GEMM")


def _col2im(problem: Conv, planner: Planner) -> Schedule:
    columns = _columns(problem, accumulator(problem.dtype))
    room, gemm = planner.beside(columns), _product(problem, columns)
    assert gemm is not None
    product = room.best(gemm)
    total = room.best(fold(columns, problem.x, problem.axes)._replace(epilogue=problem.epilogue))
    return chain(product, total, main=product, why="a GEMM writes columns, which are summed into their pixels")


def _in_chunks(problem: Conv, planner: Planner, solve: Solver) -> Schedule:
    def small(shape: tuple[int, ...]) -> bool:
        dtype = accumulator(problem.dtype) if problem.role == "dgrad" else problem.dtype
        return _columns(sample(problem, shape), dtype).nbytes <= COLUMN_BYTES or count(problem, shape) > MANY_CHUNKS

    return fitted(problem, planner.without("chunks"), solve, filter(small, halvings(problem)))


def propose_im2col(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    if problem.role != "dgrad":
        yield _in_chunks(problem, planner, _im2col)


def propose_col2im(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    if problem.role == "dgrad" and problem.padding_mode == "zeros":
        yield _in_chunks(problem, planner, _col2im)


IM2COL = Algorithm("im2col", Conv, propose_im2col, when="asked")
COL2IM = Algorithm("col2im", Conv, propose_col2im, when="asked")
