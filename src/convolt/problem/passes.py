"""The trips through memory between convolutions: elementwise arithmetic, and the sums and statistics of its results."""

import math
from typing import Any, NamedTuple

from .expression import Expression
from .records import Conv, Parts
from .views import Shape, View


class Sums(NamedTuple):
    """Sums over all pixels, each channel's times its `weight`, added up within groups of `width` channels.

    `result` is (samples, channels), or (1, channels) to sum over the batch too. Each channel gets its group's sum.
    """

    result: View
    width: int = 1
    weight: View | None = None


class Running(NamedTuple):
    """A batch norm's running statistics, which are updated in place."""

    mean: View
    variance: View
    momentum: float


class Moments(NamedTuple):
    """The mean and 1 / sqrt(variance + eps) of groups of `width` channels, in float32 and shaped as `Sums` are."""

    mean: View
    rstd: View
    width: int
    eps: float
    running: Running | None = None


class Pass(NamedTuple):
    """An expression evaluated at each element of `shape`, which is (batch, channels, D, H, W).

    Operands are numbers, or views with five axes, which broadcast unless the expression takes from them by index.
    There is an output for each of the expression's results: a view to store it in, or what to reduce it to.
    """

    shape: Shape
    expression: Expression
    operands: tuple[View | int | float, ...]
    outputs: tuple[View | Sums | Moments, ...]

    @property
    def views(self) -> list[View]:
        """All that is read or written for each element."""
        return [view for view in (*self.operands, *self.outputs) if isinstance(view, View)]

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * len(self.expression.ops)

    @property
    def bytes(self) -> int:
        return sum(view.nbytes for view in self.views)


class ConvPass(NamedTuple):
    """A convolution and a pass over its result, planned together so that its epilogue can do the pass's work.

    Unless it is `kept`, nothing else reads that result, and it need not be written.
    """

    conv: Conv
    after: Pass
    kept: bool = True

    @property
    def flops(self) -> int:
        return self.conv.flops + self.after.flops

    @property
    def bytes(self) -> int:
        return self.conv.bytes + self.after.bytes


def conv_of(problem: Any) -> Any:
    """A `ConvPass`'s convolution; any other problem as it is."""
    return problem.conv if isinstance(problem, ConvPass) else problem


class Gathers(Parts):
    """`Gather`s that do not depend on each other, such as those that cast and pack a network's weights."""
