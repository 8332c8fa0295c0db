"""The call behind `im2col` and `col2im`, and the two gathers that they and the explicit algorithms run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ArgumentError
from .arguments import Pairs
from .calls import Operands, Resolved, common_dtype, given, lift, result_spec
from .geometry import convolution_axes, lifted
from .records import Axis, Gather, Index
from .views import Shape, Spec, View

_PLANES = Index.of(8, {0: 1}), Index.of(8, {1: 1})


def unfold(image: View, columns: View, axes: Sequence[Axis]) -> Gather:
    """image (batch, channels, D, H, W) into columns (batch, channels, three taps axes, three output axes)."""
    spatial = (Index.of(8, {2 + i: a.dilation, 5 + i: a.stride}, -a.before, mode=a.mode) for i, a in enumerate(axes))
    return Gather(image, columns, (*_PLANES, *spatial))


def fold(columns: View, image: View, axes: Sequence[Axis]) -> Gather:
    """The adjoint of `unfold`: each pixel sums the columns that hold it."""
    taps = (Index.of(8, {5 + i: 1}) for i in range(len(axes)))
    outs = (Index.of(8, {2 + i: 1, 5 + i: -a.dilation}, a.before, a.stride) for i, a in enumerate(axes))
    return Gather(columns, image, (*_PLANES, *taps, *outs), tuple(a.taps for a in axes))


class UnfoldCall(NamedTuple):
    """im2col, or with `output_size`, col2im."""

    kernel_size: Shape
    dilation: Shape
    padding: str | Pairs
    stride: Shape
    output_size: Shape | None = None

    @property
    def name(self) -> str:
        return "im2col" if self.output_size is None else "col2im"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input",) if self.output_size is None else ("columns",)

    def geometry(self, shape: Shape) -> tuple[tuple[Axis, ...], Shape]:
        """The spatial axes and the result's shape."""
        rank, taps = len(self.kernel_size), math.prod(self.kernel_size)
        fewest = rank + 1 if self.output_size is None else 2
        if len(shape) not in (fewest, fewest + 1) or 0 in shape[-fewest:]:
            raise ArgumentError(
                f"{self.name}: {self.operands[0]} must have {fewest + 1} axes, or {fewest} unbatched, "
                f"and be empty in its batch axis only, got shape {shape}"
            )
        sizes = self.output_size or shape[-rank:]
        axes = convolution_axes(self.name, sizes, self.kernel_size, self.stride, self.dilation, self.padding)
        batch, channels, windows = shape[:-fewest], shape[-fewest], math.prod(a.out for a in axes)
        if self.output_size is None:
            return axes, (*batch, channels * taps, windows)
        if channels % taps or shape[-1] != windows:
            raise ArgumentError(
                f"col2im: columns must have a multiple of {taps} rows and {windows} columns for kernel_size "
                f"{self.kernel_size} and output_size {sizes}, got shape {shape}"
            )
        return axes, (*batch, channels // taps, *sizes)

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, *self.operands)
        ((name, spec),) = named.items()
        axes, shape = self.geometry(spec.shape)
        result = result_spec(self.name, Spec(shape, common_dtype(self.name, named)), out)
        views = View.of(name, spec), View.of("output", result)
        image, columns = views if self.output_size is None else views[::-1]
        image, axes = lift(image, len(axes)), lifted(axes)
        columns = columns if len(columns.shape) == 3 else columns.insert(0, 1)
        columns = columns.split(2, *(a.out for a in axes)).split(1, image.shape[1], *(a.taps for a in axes))
        problem = unfold(image, columns, axes) if self.output_size is None else fold(columns, image, axes)
        return Resolved(problem, tuple(view.buffer for view in views), (result,))
