"""The pass before a convolution, where Winograd's input transform could do its work."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from ..problem import Buffer, Conv, Gather, Problem, Prologue, View, views_of
from ..problem.expression import ARITHMETIC, PREDICATES, Op
from ..problem.passes import ConvPass, Pass, conv_of
from ..problem.winograd import F43

# The transform computes each element up to 2.25 times, so of functions only those of activations are worth it.
_REPEATABLE = {*ARITHMETIC, *PREDICATES, "sigmoid", "tanh", "erf", "sin", "cos"}


def _with_prologue(conv: Conv, before: Pass) -> Conv | None:
    """If the pass makes x of one tensor like it, and of numbers for each sample and channel."""
    operands: Any = before.operands
    if (conv.role, conv.precision, conv.padding_mode, conv.groups) != ("forward", "fastest", "zeros", 1):
        return None
    if F43.taps not in conv.w.shape[3:] or not all(isinstance(view, View) for view in operands):
        return None
    large = [i for i, view in enumerate(operands) if max(view.shape[2:]) > 1]
    if len(large) != 1 or (x := operands[large[0]])[1:3] != conv.x[1:3] or x.buffer is conv.y.buffer:
        return None
    order, varying = [*large, *(i for i in range(len(operands)) if i not in large)], set[int]()
    ops = tuple(Op(op.name, (), order.index(op.detail)) if op.name == "operand" else op for op in before.expression.ops)
    for i, op in enumerate(ops):
        if op.name in ("take", "coordinate") or (varying & {*op.inputs} and op.name not in _REPEATABLE):
            return None
        if op == Op("operand", (), 0) or varying & {*op.inputs}:
            varying.add(i)
    if before.expression.sums_channels or before.expression.results[0] not in varying:
        return None
    tables = tuple(operands[i].broadcast((*x.shape[:2], 1, 1, 1)) for i in order[1:])
    return conv._replace(x=x, prologue=Prologue(before.expression._replace(ops=ops), tables))


def with_prologues(problems: Sequence[Problem], results: Container[Buffer]) -> list[Problem]:
    """A pass joins the next convolution if nothing else reads what it stores, and that is not one of the `results`."""
    uses: Counter[Buffer] = Counter()
    joined: list[Any] = []
    for problem in problems:
        conv = conv_of(problem)
        if isinstance(conv, Conv) and conv.precision == "fastest" and conv.x.buffer not in results:
            uses = uses or Counter(view.buffer for view in views_of(tuple(problems)))
            # Only gathers, which prepare the filter, may come between.
            at = next((i for i in reversed(range(len(joined))) if not isinstance(joined[i], Gather)), 0)
            before = joined[at] if joined else None
            alone = isinstance(before, Pass) and before.outputs == (conv.x,) and uses[conv.x.buffer] == 2
            if alone and (longer := _with_prologue(conv, joined[at])):
                del joined[at]
                problem = problem._replace(conv=longer) if isinstance(problem, ConvPass) else longer
        joined.append(problem)
    return joined
