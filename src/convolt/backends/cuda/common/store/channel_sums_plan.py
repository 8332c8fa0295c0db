"""Takes apart an expression that sums over channels, as an RMS or layer norm does, for a tile that holds them all."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from .....problem.expression import INDEXING, PREDICATES, Expression, Op
from ..expression import MAX_FUNCTIONS, instructions

_LEANER = {("sigmoid", None): "flushed_sigmoid", ("round", "bfloat16"): "to_bfloat16"}
_PER_ELEMENT = {"operand", *PREDICATES, *INDEXING}  # only floats go from lane to lane
SUMMING = 2  # instructions for each term, beside its own: one widens the rounded value, and one adds


class Stages(NamedTuple):
    """Each sum has its `terms`, whose operands are the rounded value and the sums before it. `per_pixel` takes all the
    sums. `per_element` takes the epilogue's operands, and after them the results of `per_pixel`."""

    terms: tuple[Expression, ...]
    per_pixel: Expression
    per_element: Expression

    @property
    def instructions(self) -> int:
        """For each element."""
        return sum(SUMMING + instructions(term) for term in self.terms) + instructions(self.per_element)


def _part(ops: Sequence[Op], results: Sequence[int], operands: Mapping[int, int]) -> Expression:
    """The steps that lead to `results` from those that become `operands`."""
    needed = set(results)
    for i in reversed(range(len(ops))):
        needed.update(ops[i].inputs if i in needed and i not in operands else ())
    place = {i: at for at, i in enumerate(sorted(needed))}

    def moved(op: Op) -> Op:
        return Op(_LEANER.get((op.name, op.detail), op.name), tuple(place[j] for j in op.inputs), op.detail)

    kept = tuple(Op("operand", (), operands[i]) if i in operands else moved(ops[i]) for i in place)
    return Expression(kept, tuple(place[i] for i in results))


@lru_cache(MAX_FUNCTIONS)
def stages(expression: Expression, operands: int, dtype: str) -> Stages | None:
    """None if a sum needs one of the further `operands`, which are not at hand where the accumulators are."""
    ops, (result, *_) = expression
    if ops[result].name == "round" and ops[result].detail == dtype:  # the store rounds
        (result,) = ops[result].inputs
    sums, by_element, by_pixel, loaded = list[int](), set[int](), set[int](), set[int]()
    for i, op in enumerate(ops):
        if op.name == "channel_sum":
            sums.append(i)
            by_pixel.add(i)
        elif op.name in _PER_ELEMENT or not by_element.isdisjoint(op.inputs):
            by_element.add(i)
        elif not by_pixel.isdisjoint(op.inputs):
            by_pixel.add(i)
        if (op.name == "operand" and op.detail) or not loaded.isdisjoint(op.inputs):
            loaded.add(i)
    if not loaded.isdisjoint(sums):
        return None
    terms = tuple(_part(ops, ops[i].inputs, {j: 1 + n for n, j in enumerate(sums)}) for i in sums)
    shared = sorted(by_pixel & {result, *(j for i in by_element for j in ops[i].inputs)})
    per_pixel = _part(ops, shared, {i: n for n, i in enumerate(sums)})
    return Stages(terms, per_pixel, _part(ops, [result], {i: 1 + operands + n for n, i in enumerate(shared)}))
