"""Which epilogue stores can take statistics, what that costs, and the workspace that their pieces go to."""

from collections.abc import Sequence
from dataclasses import replace

from .....planning.correlation import Correlation
from .....planning.rewrites.cropping import crops
from .....planning.rewrites.phases import as_forward
from .....problem import Conv, Epilogue, View, WithStatistics, WithSums, cdiv, temporary
from .....problem.phases import phases
from ...costs.hopper import HopperRates, StoreClocks
from ...device import Gpu
from ...jit.launch import Written
from ..integers import divisor
from ..statistics import NAME
from .epilogue_kernel import StoreConfig
from .epilogue_plan import expression_registers, varies
from .statistics_kernel import StatisticsSchedule

LONG_ROW = 256  # columns, from which sums on the pipeline were measured to lose to a pass


def counted(problem: WithStatistics) -> Conv | None:
    """The convolution as the kernels take it, if an epilogue could count its result."""
    conv = problem.conv
    if conv.result.itemsize != 2 or not (conv.x.size and conv.y.size) or conv.padding_mode != "zeros":
        return None
    results = len(conv.epilogue.expression.results) if conv.epilogue.expression else 1
    assert results == (3 if isinstance(problem, WithSums) else 1), "an expression's results are a value and two sums"
    if conv.role == "dgrad" and max(conv.stride) == 1:
        conv = as_forward(conv, tuple(phases(axis)[0] for axis in conv.axes))
    return None if crops(conv) else conv


def with_statistics(gpu: Gpu, store: StoreConfig | None, epilogue: Epilogue, sets: int) -> StoreConfig | None:
    """An expression with further results has those summed instead. With `sets`, a tile keeps to one sample."""
    if store is None or not store.staged or store.m_major:
        return None
    sums = epilogue.expression is not None and len(epilogue.expression.results) > 1
    row_operands = tuple(varies(view, range(2 if sets > 1 else 1, 5)) for view in epilogue.operands)
    r = gpu.rates[StoreClocks]
    clocks = r.statistics - r.row_operand * (sum(store.row_operands) - sum(row_operands))
    return replace(store, statistics=True, sums=sums, row_operands=row_operands, clocks=store.clocks + clocks)


def registers(store: StoreConfig, block_n: int) -> int:
    """The count with its `Rows`, and four for each chunk; and those of an expression."""
    return 4 + 4 * cdiv(block_n, store.chunk_n) + expression_registers(store)


def whole_rows(form: Correlation) -> bool:
    """Whether a row that holds the phases side by side has all of them or none, so that its columns share a count."""
    return all(w.shift == 0 and size % w.phases == 0 for w, size in zip(form.windows, form.result.shape[2:5]))


def survives_zero_taps(problem: Conv) -> bool:
    """Whether statistics may be taken before the NaN repair, in a kernel that adds taps of zero to this problem.

    Such a tap makes a NaN only of an infinity or a NaN in the source. If every element of the source reaches all the
    channels of its sample through real taps too, and nothing bounds the sums, those statistics are lost either way.
    """
    if problem.role == "forward":
        reached = all(a.before >= 0 and a.after >= 0 and a.taps >= a.stride for a in problem.axes)
    else:
        reached = all(max(a.before, a.after) < a.taps for a in problem.axes)
    linear = problem.epilogue.activation is None and problem.epilogue.expression is None
    return reached and linear and problem.groups == max(problem.dilation) == 1


def schedule(
    store: StoreConfig, channels: int, phases: int, sets: int, m_blocks: int, n_blocks: int, teams: int, warpgroups: int
) -> StatisticsSchedule:
    """Each set has `m_blocks`, at which `teams` take turns; `warpgroups` of a team share each column."""
    parts = min(m_blocks, teams)
    pieces = temporary(NAME, (channels, sets, parts * warpgroups * phases, 2 if store.sums else 4), "float32")
    sizes = divisor(channels), divisor(n_blocks), divisor(m_blocks), divisor(teams)
    return StatisticsSchedule(Written(pieces), sets * pieces.shape[2], phases, *sizes, parts)


def waiting(gpu: Gpu, store: StoreConfig, operands: Sequence[View]) -> float:
    """The pipeline's consumers all store at once, so no products hide their loads, as they do in the halo kernel."""
    wide = tuple(view for view, by_row in zip(operands, store.row_operands) if by_row and view.shape[5] >= LONG_ROW)
    return store.sums * gpu.rates[HopperRates].wide_operands * Epilogue(operands=wide).bytes / 1e6


def cost(gpu: Gpu, statistics: StatisticsSchedule) -> float:
    pieces = statistics.pieces.view
    return gpu.rates[HopperRates].statistics * pieces.nbytes / 1e6 if pieces.size < 2**31 else float("inf")
