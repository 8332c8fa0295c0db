"""Few filters: a vector holds several channels of each, and its lanes are added up at the end.

With one vector of filters a tile needs a load for each multiply-add, and with less than one it wastes lanes. Here a
broadcast takes `span` neighbouring channels at once, so the same filters fill `span` times as many vectors.
"""

from collections.abc import Iterator

from .contraction import Contraction
from .staging import Operand, Span


def _spread(problem: Contraction, index: int, span: int) -> Contraction:
    sizes, a, b = list(problem.sizes), problem.a, problem.b
    sizes[index] //= span
    in_a, in_b = a.axis(index), b.axis(index)
    a = a._replace(spans=(*a.spans[:in_a], Span(index, span, high=span - 1), *a.spans[in_a + 1 :]))
    b = Operand(
        b.view.split(in_b, sizes[index], span),
        (*b.spans[: in_b + 1], Span(index, 0, high=span - 1), *b.spans[in_b + 1 :]),
        b.partner and b.partner._replace(axis=in_b + 1, high=span),
    )
    return problem._replace(sizes=sizes, a=a, b=b, spread=(index, span))


def spread_out(problem: Contraction, index: int, lanes: int) -> Iterator[Contraction]:
    """The contraction with some terms of a summed index in each vector, if its columns are few."""
    columns, terms = problem.sizes[problem.lane], problem.sizes[index]
    if problem.paired not in (None, (index, 2 * terms)) or not problem.paneled:
        return
    spans = [span for span in (2, 4, 8, 16) if span <= lanes and terms % span == 0 and columns * span <= 5 * lanes]
    if columns <= lanes or -columns % lanes >= lanes // 2:
        yield from (_spread(problem, index, span) for span in spans[-2:])
