"""What follows a convolution and can be done to its sums before they are stored."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ..problem import Activation
from .operators.convolution import Layer
from .operators.reductions import per_channel
from .values import INLINE, Value

Users = Mapping[Value, Sequence[Value]]


class Fused(NamedTuple):
    """activation(conv + bias + residual). `inner` are the values on the way, which never exist."""

    conv: Value
    inner: tuple[Value, ...] = ()
    bias: Value | None = None
    residual: Value | None = None
    activation: Activation | None = None

    @property
    def args(self) -> tuple[Value, ...]:
        return tuple(filter(None, (*self.conv.args, self.bias, self.residual)))


def _extended(fused: Fused, value: Value, user: Value, users: Users, taken: Container[Value]) -> Fused | None:
    if fused.activation or user in taken or (user.shape, user.dtype) != (value.shape, value.dtype):
        return None
    longer = fused._replace(inner=(*fused.inner, value))
    other = next((arg for arg in user.args if arg is not value), None)
    if other and user.op == "maximum" and (other.op, other.detail) == ("constant", "0.0"):
        return longer._replace(activation=Activation("relu"))
    if other and user.op == "add":
        if other.shape == per_channel(value.shape, pooled=True) and other.op not in INLINE and not fused.bias:
            return longer._replace(bias=other)
        in_memory = other.op not in INLINE or other in taken or len(users[other]) > 1
        if (other.shape, other.dtype) == (value.shape, value.dtype) and in_memory and not fused.residual:
            return longer._replace(residual=other)
    return None


def takes_epilogue(layer: Layer) -> bool:
    """A data gradient is not whole until the padding's share has been added to its borders."""
    return layer.want == "output" or (layer.want == "input" and layer.call.padding_mode == "zeros")


def fused_convolutions(values: Sequence[Value], users: Users, needed: Container[Value]) -> dict[Value, Fused]:
    """Each convolution's longest epilogue, by the value that it ends in. Values that are `needed` must exist.

    Where two convolutions are added, the later one takes the other as its residual.
    """
    ends = {value: Fused(value) for value in values if value.op == "conv"}
    for user in values:
        for value in sorted(set(user.args) & ends.keys(), key=lambda value: -ends[value].conv.number):
            alone = len(users[value]) == 1 and value not in needed and takes_epilogue(ends[value].conv.detail)
            if alone and (longer := _extended(ends[value], value, user, users, ends)):
                del ends[value]
                ends[user] = longer
                break
    return ends
