"""Whether the pass after a convolution runs as its own kernel or in the convolution's epilogue."""

import contextlib
import math
from collections.abc import Iterator

from ....planning import Algorithm, NoFit, Planner, Schedule, chain
from ....problem import Conv, View, WithStatistics, WithSums, temporary
from ....problem.expression import ELEMENTWISE, FUNCTIONS, Expression, Op
from ....problem.passes import ConvPass, Moments, Pass, Sums
from ..common.statistics import statistics_of
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch
from .combine_plan import combining_moments, combining_sums

_SERVED = ELEMENTWISE | {"operand", "constant", "channel_sum"}
_COSTLY = {"div", *FUNCTIONS}
MANY_ELEMENTS = 4 << 20  # over which computing a costly step again and again outlasts a launch


def _hoisted(after: Pass) -> tuple[Pass | None, Pass]:
    """A pass keeps its channels, but an epilogue meets new ones all the time. So costly steps that depend on the
    channel alone, such as Snake's 1 / alpha, get a small pass of their own, and become operands."""
    ops, varying, costly = after.expression.ops, set[int](), set[int]()
    small = [view if isinstance(view, View) and view.size <= view.shape[1] else None for view in after.operands]
    for i, op in enumerate(ops):
        if (op.name == "operand" and not small[op.detail]) or not varying.isdisjoint(op.inputs):
            varying.add(i)
        elif op.name in _COSTLY or not costly.isdisjoint(op.inputs):
            costly.add(i)
    steps = sorted(costly & {j for i in varying for j in ops[i].inputs})
    if not steps or math.prod(after.shape) < MANY_ELEMENTS:
        return None, after
    shape = 1, after.shape[1], 1, 1, 1
    tables = tuple(temporary("per channel", shape, "float32") for _ in steps)
    early = tuple(Op("constant", (), "0.0") if i in varying else op for i, op in enumerate(ops))
    late = tuple(Op("operand", (), len(small) + steps.index(i)) if i in steps else op for i, op in enumerate(ops))
    first = Pass(shape, Expression(early, tuple(steps)), tuple(view or 0.0 for view in small), tables)
    return first, after._replace(expression=after.expression._replace(ops=late), operands=after.operands + tables)


def _with_expression(problem: ConvPass, results: tuple[int, ...], stored: View | None) -> Conv:
    """The convolution, with these of the pass's results in its epilogue. The first is `stored`, if anything is."""
    conv, after, kept = problem
    own = next(i for i, view in enumerate(after.operands) if view.buffer is conv.result.buffer)  # type: ignore[union-attr]
    order = [own, *(i for i in range(len(after.operands)) if i != own)]
    ops = tuple(
        op._replace(detail=order.index(op.detail)) if op.name == "operand" else op for op in after.expression.ops
    )
    if stored is None:
        results = next(i for i, op in enumerate(ops) if op == ("operand", (), 0)), *results
    if len(results) == 1 and stored is None:
        return conv
    operands = tuple(after.operands[i].broadcast(after.shape) for i in order[1:])  # type: ignore[union-attr]
    skip = conv.result if stored and kept else None
    epilogue = conv.epilogue._replace(expression=Expression(ops, results), operands=operands, skip=skip)
    return conv._replace(epilogue=epilogue, **{conv.written: stored or conv.result})  # type: ignore[arg-type]


def _in_epilogue(problem: ConvPass, planner: Planner[Gpu]) -> Schedule:
    """An epilogue can store one result, and take its statistics or any two sums. Raises `NoFit` for all else."""
    conv, (_, (ops, results), operands, outputs), _ = problem
    stores = [(result, output) for result, output in zip(results, outputs) if isinstance(output, View)]
    moments = [(result, output) for result, output in zip(results, outputs) if isinstance(output, Moments)]
    sums = [(result, output) for result, output in zip(results, outputs) if isinstance(output, Sums)]
    terms = tuple(dict.fromkeys(result for result, _ in sums))
    plain = all(op.name in _SERVED for op in ops) and all(isinstance(operand, View) for operand in operands)
    # A sum over channels may be stored as it is, with one channel.
    alike = all((view.dtype, view.shape) == (conv.result.dtype, conv.result.shape) for _, view in stores)
    if not (plain and alike) or len(stores) > 1 or len(terms) > 2 or len(moments) + bool(sums) > 1:
        raise NoFit(False)
    if (moments or sums) and problem.after.expression.sums_channels:
        raise NoFit(False)
    first, stored = ((stores[0][0],), stores[0][1]) if stores else ((), None)
    pooled = all(table.shape[0] == 1 for table in [*(m.mean for _, m in moments), *(s.result for _, s in sums)])
    if moments:
        ((result, wanted),) = moments
        if (result,) != first if stores else len(ops) > 1:
            raise NoFit(False)
        main = planner.best(WithStatistics(_with_expression(problem, first, stored), pooled))
        return _finished(main, combining_moments(statistics_of(main), wanted, planner.device))
    if sums:
        main = planner.best(WithSums(_with_expression(problem, (*first, terms[0], terms[-1]), stored), pooled))
        pieces = statistics_of(main)
        jobs = [(pieces.select(3, terms.index(result)), wanted) for result, wanted in sums]
        return _finished(main, combining_sums(jobs, planner.device))
    return planner.best(_with_expression(problem, first, stored))


def _finished(main: Schedule, combining: Launch) -> Schedule:
    return chain(main, Schedule((combining,), LAUNCH_COST), main=main)


def propose(problem: ConvPass, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if planner.allows("apart"):
        main = planner.marked(planner.best(problem.conv), "apart")
        yield chain(main, planner.unforced.best(problem.after), main=main, why="a pass follows")
    if planner.allows("in epilogue"):
        first, after = _hoisted(problem.after)
        with contextlib.suppress(NoFit):
            main = planner.marked(_in_epilogue(problem._replace(after=after), planner), "in epilogue")
            before = [planner.unforced.best(first)] if first else []
            yield chain(*before, main, main=main, why="the epilogue does the pass's work")


CONV_PASS = Algorithm("conv_pass", ConvPass, propose, wraps=True)
