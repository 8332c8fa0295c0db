"""bfloat16 two terms at a time, for processors with AVX512-BF16.

`vdpbf16ps` multiplies the two halves of each 32-bit lane and adds both products to a float32, as quickly as one
multiply-add. So one summed index is halved, and a *pair* of its terms takes the place of a float32 in a and b: the
boxes, stages and register tiles stay as they are.

The instruction reads subnormal operands as zero and flushes subnormal sums. So each box's exponents are scanned, and a
box that could meet either goes to a kernel that widens one half at a time.
"""

from collections.abc import Iterator, Sequence

from ...problem import cdiv
from .contraction import Contraction
from .host import Isa
from .staging import Operand, Partner, Span


def _operand(operand: Operand, index: int) -> Operand:
    """Each element with the one that is a step of the index further."""
    view, spans = operand.view, list(operand.spans)
    axis, span = next((a, s) for a, s in enumerate(spans) if s.i == index or (s.by_j and s.j == index))
    size, stride = view.shape[axis], view.strides[axis]
    if span == Span(index):  # no other index moves along this axis, so only its even coordinates start a pair
        return Operand(view.narrow(axis, 0, cdiv(size, 2), 2), operand.spans, Partner(axis, stride, 0, size // 2))
    by = span.by_i if span.i == index else span.by_j
    spans[axis] = span._replace(by_i=2 * by) if span.i == index else span._replace(by_j=2 * by)
    return Operand(view, tuple(spans), Partner(axis, by * stride, -by, size - by))


def _paired(problem: Contraction, index: int) -> Contraction:
    sizes, zonings = list(problem.sizes), list(problem.zonings)
    terms, sizes[index] = sizes[index], cdiv(sizes[index], 2)
    for axis, zoning in enumerate(zonings):
        if zoning.summed == index:
            zonings[axis] = zoning._replace(zones=[z._replace(summed=(0, sizes[index])) for z in zoning.zones])
    a, b = _operand(problem.a, index), _operand(problem.b, index)
    return problem._replace(sizes=sizes, a=a, b=b, zonings=zonings, paired=(index, terms))


def in_pairs(problem: Contraction, indices: Sequence[int], isa: Isa) -> Iterator[Contraction]:
    """The contraction with each of these summed indices in pairs, where the processor and the problem allow."""
    if isa.has("avx512bf16") and problem.a.view.dtype == problem.b.view.dtype == "bfloat16" and not problem.dot:
        # A zone that ends within an index might part a pair.
        cut = [i for _, i, zones in problem.zonings if any(z.summed != (0, problem.sizes[i]) for z in zones)]
        yield from (_paired(problem, i) for i in indices if problem.sizes[i] > 1 and i not in cut)
