"""Elementwise arithmetic as data: what a norm pass or an epilogue does to each element."""

from typing import Any, NamedTuple

ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "minimum", "maximum", "floor", "where", "copy", "round")
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "erf")
PREDICATES = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not")
INDEXING = ("floordiv", "to_int", "to_float")
ELEMENTWISE = frozenset((*ARITHMETIC, *FUNCTIONS, *PREDICATES, *INDEXING))
ACROSS_CHANNELS = frozenset({"channel_sum", "channel_max"})


class Op(NamedTuple):
    """One step, over the results of earlier steps. Numbers are float32, and indices int32.

    Besides `ELEMENTWISE`, in which "round" rounds to the type named by `detail` and "minimum" and "maximum" keep a NaN:
      "operand"      the element of operand number `detail`
      "constant"     the number whose `repr` is `detail`
    and in a `Pass` only:
      "coordinate"   the element's index along spatial axis `detail`, which is -3, -2 or -1
      "take"         `detail` is (operand, axes, fill): that operand's element, but with `inputs` as its indices along
                     those spatial axes; `fill` where they lie outside it
      "channel_sum"  the sum over all channels of the pixel; a few epilogues have this too
      "channel_max"  the largest of them, which may ignore a NaN
    """

    name: str
    inputs: tuple[int, ...] = ()
    detail: Any = None


class Expression(NamedTuple):
    """Steps in the order of evaluation, and which of them are results."""

    ops: tuple[Op, ...]
    results: tuple[int, ...]

    @property
    def sums_channels(self) -> bool:
        return any(op.name in ACROSS_CHANNELS for op in self.ops)
