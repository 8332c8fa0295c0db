"""GEMM as a contraction, with vectors along n, along m, or, for a few rows or columns, along k."""

from collections.abc import Iterator
from dataclasses import replace

from ...planning import Algorithm, Planner, Schedule
from ...problem import Gemm, View
from .blocking import Form, schedules
from .contraction import Contraction
from .host import Host
from .launch import BYTES_PER_CYCLE
from .product import BATCH, COLUMN, ROW, SUM
from .staging import Operand, Span

SKINNY = 32


def _contraction(problem: Gemm, dot: bool) -> Contraction:
    """A batch axis along which one operand repeats is more rows or columns, so that operand is staged once."""
    *batch, _, _ = problem.result.shape
    m, n, k = range(len(batch), len(batch) + 3)
    roles = [
        ROW if b == 0 else COLUMN if a == 0 else BATCH for a, b, _ in zip(problem.a.strides, problem.b.strides, batch)
    ]

    def operand(view: View, lacking: int | None, *last: int) -> Operand:
        own = [axis for axis, role in enumerate(roles) if role != lacking]
        return Operand(view.permute(*own, m, n), tuple(map(Span, (*own, *last))))

    operands = operand(problem.a, COLUMN, m, k), operand(problem.b, ROW, k, n), operand(problem.result, None, m, n)
    sizes = *problem.result.shape, problem.k
    return Contraction(sizes, (*roles, ROW, COLUMN, SUM), k if dot else n, *operands, problem.epilogue)


def _rows_innermost(problem: Gemm) -> Gemm:
    """Of the axes that are rows, m is the one along which the result lies closest. Boxes are cut from the outermost
    index, so threads would otherwise share the result's cache lines."""
    a, b, result = problem.a, problem.b, problem.result
    m = len(result.shape) - 2
    rows = [axis for axis in range(m) if b.strides[axis] == 0 and result.shape[axis] > 1]
    inner = min([m, *rows], key=lambda axis: abs(result.strides[axis]))
    order = [{m: inner, inner: m}.get(axis, axis) for axis in range(m + 2)]
    return problem._replace(
        a=a.permute(*order),
        b=b.restrided((*result.permute(*order).shape[:m], *b.shape[m:]), b.strides),
        result=result.permute(*order),
        epilogue=problem.epilogue.map(lambda view: view.permute(*order)),
    )


def _category(problem: Gemm, host: Host) -> str:
    if min(problem.m, problem.n) < SKINNY:
        return "skinny"
    balance = host.isa.vector_bytes / BYTES_PER_CYCLE  # FLOPs a byte
    return "bandwidth_limited" if problem.flops < balance * problem.bytes else "standard"


def propose(problem: Gemm, planner: Planner[Host]) -> Iterator[Schedule]:
    category = _category(problem, planner.device)
    turned = _rows_innermost(_rows_innermost(problem).transposed())
    problem = turned.transposed()
    forms = [
        Form(_contraction(problem, False), "vectors along n"),
        Form(_contraction(turned, False), "vectors along m"),
    ]
    (k,) = forms[0].problem.having(SUM)
    forms = [variant for form in forms for variant in form.variants(planner.device.isa, [k], k)]
    if min(problem.m, problem.n) < SKINNY:
        forms.append(Form(_contraction(problem if problem.m < problem.n else turned, True), "vectors along k"))
    for schedule in schedules(forms, problem, planner, "GEMM"):
        yield (
            schedule
            if schedule.category == "split_k" and category != "skinny"
            else replace(schedule, category=category)
        )


GEMM = Algorithm("gemm", Gemm, propose)
