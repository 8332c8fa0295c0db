"""Batch, instance and group normalisation with an activation: the problems, and the calls behind `torch.fuse`.

The callers are ours, and pass dense tensors (N, C, spatial...), channels-first or channels-last. The result, and so
its gradient, may be channels-first where the input is not.
"""

from typing import Any, NamedTuple

from .calls import Operands, Resolved, given
from .records import Activation
from .views import Spec, View


class Sets(NamedTuple):
    """Which elements share a mean and a variance: a group of channels in one sample, or if `pooled` in all."""

    groups: int
    pooled: bool

    def rows(self, batch: int) -> int:
        return 1 if self.pooled else batch

    def cancel_bias(self, channels: int) -> bool:
        """Whether a constant added to a channel leaves again with the mean."""
        return self.groups == channels


class Normalisation(NamedTuple):
    """y = activation((x - mean) / deviation * scale + shift), with `moments` (rows, groups, 2) written too: each set's
    mean and inverse deviation.

    The running mean and variance, if any, move towards the batch's, and one is added to the `batches` that they have
    seen. A `bias` that the sets cancel has been left out of x, and only the running mean needs it.
    """

    call: "NormalisationCall"
    x: View
    bias: View | None
    scale: View | None
    shift: View | None
    running_mean: View | None
    running_variance: View | None
    batches: View | None
    y: View
    moments: View

    @property
    def flops(self) -> int:
        return 6 * self.x.size

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.y.nbytes


class NormalisationGradient(NamedTuple):
    """The gradients of a `Normalisation`, and of a bias before it, from its input and its moments alone."""

    call: "NormalisationGradientCall"
    x: View
    bias: View | None
    scale: View | None
    shift: View | None
    moments: View
    dy: View
    dx: View
    dbias: View | None
    dscale: View | None
    dshift: View | None

    @property
    def flops(self) -> int:
        return 14 * self.x.size

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.dy.nbytes + self.dx.nbytes


class Folding(NamedTuple):
    """The weight (K, C, taps...) and bias of a convolution that also normalises by a fixed mean and variance."""

    call: "FoldingCall"
    weight: View
    bias: View | None
    scale: View | None
    shift: View | None
    mean: View
    variance: View
    new_weight: View
    new_bias: View

    @property
    def flops(self) -> int:
        return self.weight.size

    @property
    def bytes(self) -> int:
        return self.weight.nbytes + self.new_weight.nbytes


def _resolved(kind: Any, call: Any, *specs: Spec | None) -> Resolved:
    """`specs` are those of the problem's views: the call's operands and then its results."""
    views = [spec and View.of(name, spec) for name, spec in zip(kind._fields[1:], specs, strict=True)]
    results = tuple(filter(None, specs[len(call.operands) :]))
    return Resolved(kind(call, *views), tuple(view.buffer for view in views if view), results)


class NormalisationCall(NamedTuple):
    """With no `momentum`, running statistics are plain averages. With `channels_first`, so is the result."""

    sets: Sets
    activation: Activation | None
    eps: float
    momentum: float | None
    out_dtype: str
    channels_first: bool = False

    @property
    def name(self) -> str:
        return "normalisation"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "bias", "scale", "shift", "running_mean", "running_variance", "batches")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        x = given(self, specs, "input")["input"]
        y = Spec(x.shape, self.out_dtype, None if self.channels_first else x.strides)
        moments = Spec((self.sets.rows(x.shape[0]), self.sets.groups, 2), "float32")
        return _resolved(Normalisation, self, *specs, y, moments)


class NormalisationGradientCall(NamedTuple):
    """Gives the input's gradient, and those of the bias, the scale and the shift where they are given."""

    sets: Sets
    activation: Activation | None

    @property
    def name(self) -> str:
        return "normalisation's gradient"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "bias", "scale", "shift", "moments", "grad_output")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        given(self, specs, "input", "moments", "grad_output")
        gradients = (spec and Spec(spec.shape, spec.dtype, spec.strides) for spec in specs[:4])
        return _resolved(NormalisationGradient, self, *specs, *gradients)


class FoldingCall(NamedTuple):
    """For a dense weight. The new one has the layout that is asked for."""

    eps: float
    out_dtype: str
    channels_last: bool

    @property
    def name(self) -> str:
        return "folding of a normalisation"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("weight", "bias", "scale", "shift", "running_mean", "running_variance")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        shape = given(self, specs, "weight", "running_mean", "running_variance")["weight"].shape
        results = Spec(shape, self.out_dtype, channels_last=self.channels_last), Spec(shape[:1], self.out_dtype)
        return _resolved(Folding, self, *specs, *results)
