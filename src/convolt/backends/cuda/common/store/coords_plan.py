"""The arguments of `coords_kernel`."""

from .....planning.correlation import Correlation
from .....problem import View
from ...jit.launch import Const
from ..integers import Divisor, divisor
from .coords_kernel import OutputMap


def output_map(result: View, *checked: int) -> OutputMap:
    """For a result with no phases; `checked` are the axes of (batch, d, h, w) that rows may pass the end of."""
    return OutputMap((*(n if i in checked else None for i, n in enumerate(result.shape[1:5])), result.shape[5]))


def phased_output_map(result: View, form: Correlation, pitch: int, groups: int) -> OutputMap:
    """For columns that span phases, or up to `groups` groups."""
    phases, shifts = tuple(Const(w.phases) for w in form.windows), tuple(Const(w.shift) for w in form.windows)
    return OutputMap(result.shape[1:], groups, Const(pitch), phases, shifts, Const(form.interleaved))


def divisors(sizes: tuple[int, ...]) -> tuple[Divisor | None, ...]:
    """For `unflatten`: the sizes of (d, h, w)."""
    return tuple(divisor(n) if n > 1 else None for n in sizes)
