"""`im2col` and `col2im`."""

from typing import Any

from .autodiff import apply
from .autodiff.fx import leaf
from .convolution import Array, Ints, Padding
from .errors import ArgumentError
from .problem import UnfoldCall, arguments


def _call(op: str, rank: int, kernel_size: Ints, dilation: Ints, padding: Padding, stride: Ints) -> UnfoldCall:
    if not 1 <= rank <= 3:
        raise ArgumentError(f"{op}: expected 1 to 3 spatial axes, got {rank}")
    return UnfoldCall(
        arguments.integers(op, "kernel_size", kernel_size, rank),
        arguments.integers(op, "dilation", dilation, rank),
        arguments.padding(op, padding, rank),
        arguments.integers(op, "stride", stride, rank),
    )


def _stated_rank(*per_axis: Any) -> int:
    return max([len(value) if isinstance(value, list | tuple) else 0 for value in per_axis])


@leaf
def im2col(input: Array, kernel_size: Ints, dilation: Ints = 1, padding: Padding = 0, stride: Ints = 1) -> Array:
    """Each window of input (N, C, spatial...) as a column of (N, C * taps, windows), as `F.unfold` does.

    With plain ints the input is taken to be batched; for an unbatched one, give `kernel_size` for each axis.
    """
    rank = _stated_rank(kernel_size, dilation, padding, stride) or len(getattr(input, "shape", "NCHW")) - 2
    return apply(_call("im2col", rank, kernel_size, dilation, padding, stride), (input,))


@leaf
def col2im(
    columns: Array, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Padding = 0, stride: Ints = 1
) -> Array:
    """Sum columns (N, C * taps, windows) back into (N, C, *output_size), as `F.fold` does.

    With plain ints for everything there are two spatial axes.
    """
    rank = _stated_rank(output_size, kernel_size, dilation, padding, stride) or 2
    call = _call("col2im", rank, kernel_size, dilation, padding, stride)
    return apply(call._replace(output_size=arguments.integers("col2im", "output_size", output_size, rank)), (columns,))
