"""`gemm`."""

import numbers
from typing import Any

from .autodiff import apply
from .autodiff.fx import leaf
from .convolution import Activation, Array
from .problem import GemmCall, arguments
from .problem.views import dtype_name


@leaf
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float | Array = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    bias: Array | None = None,
    activation: Activation = None,
    out_dtype: Any = None,
) -> Array:
    """activation(alpha * op(a) @ op(b) + beta * c + bias). Batch axes, `c` and `bias` broadcast.

    With beta = 0, `c` is not read. `alpha` may be an array of one element on the operands' device, to carry
    float8 scales. `out_dtype` defaults to the operands' type, or to bfloat16 for float8.
    """
    scale = None if isinstance(alpha, numbers.Number | str) or alpha is None else alpha
    call = GemmCall(
        arguments.real("gemm", "alpha", alpha) if scale is None else 1.0,
        arguments.real("gemm", "beta", beta),
        arguments.flag("gemm", "trans_a", trans_a),
        arguments.flag("gemm", "trans_b", trans_b),
        arguments.activation("gemm", activation),
        None if out_dtype is None else dtype_name(out_dtype),
    )
    return apply(call, (a, b, c, scale, bias))
