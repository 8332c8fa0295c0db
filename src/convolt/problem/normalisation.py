"""Batch, instance and group normalisation with an activation: the problems, and the calls behind `torch.fuse`.

The callers are ours, and pass dense tensors (N, C, spatial...), all channels-first or all channels-last.
"""

from typing import NamedTuple

from .calls import Operands, Resolved, given
from .records import Activation
from .views import Spec, View


class Sets(NamedTuple):
    """Which elements share a mean and a variance: a group of channels in one sample, or if `pooled` in all."""

    groups: int
    pooled: bool

    def rows(self, batch: int) -> int:
        return 1 if self.pooled else batch


class Normalisation(NamedTuple):
    """y = activation((x - mean) / deviation * scale + shift), with `moments` (rows, groups, 2) written too: each set's
    mean and inverse deviation. The running mean and variance, if any, move towards the batch's by `momentum`."""

    call: "NormalisationCall"
    x: View
    scale: View | None
    shift: View | None
    running_mean: View | None
    running_variance: View | None
    y: View
    moments: View

    @property
    def flops(self) -> int:
        return 6 * self.x.size

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.y.nbytes


class NormalisationGradient(NamedTuple):
    """The gradients of a `Normalisation`, from its input and its moments alone."""

    call: "NormalisationGradientCall"
    x: View
    scale: View | None
    shift: View | None
    moments: View
    dy: View
    dx: View
    dscale: View | None
    dshift: View | None

    @property
    def flops(self) -> int:
        return 14 * self.x.size

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.dy.nbytes + self.dx.nbytes


class Folding(NamedTuple):
    """The weight (K, ...) and bias of a convolution that also normalises by a fixed mean and variance."""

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


def _resolved(
    kind: type, call: "NormalisationCall | NormalisationGradientCall | FoldingCall", *specs: Spec | None
) -> Resolved:
    """`specs` are those of the problem's views: the call's operands and then its results."""
    views = [spec and View.of(name, spec) for name, spec in zip(kind._fields[1:], specs, strict=True)]  # type: ignore[attr-defined]
    results = tuple(filter(None, specs[len(call.operands) :]))
    return Resolved(kind(call, *views), tuple(view.buffer for view in views if view), results)


class NormalisationCall(NamedTuple):
    sets: Sets
    activation: Activation | None
    eps: float
    momentum: float
    out_dtype: str

    @property
    def name(self) -> str:
        return "normalisation"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "scale", "shift", "running_mean", "running_variance")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        x = given(self, specs, "input")["input"]
        moments = Spec((self.sets.rows(x.shape[0]), self.sets.groups, 2), "float32")
        return _resolved(Normalisation, self, *specs, Spec(x.shape, self.out_dtype, x.strides), moments)


class NormalisationGradientCall(NamedTuple):
    """Gives the input's gradient, and those of the scale and the shift where they are given."""

    sets: Sets
    activation: Activation | None

    @property
    def name(self) -> str:
        return "normalisation's gradient"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "scale", "shift", "moments", "grad_output")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        given(self, specs, "input", "moments", "grad_output")
        gradients = (spec and Spec(spec.shape, spec.dtype, spec.strides) for spec in specs[:3])
        return _resolved(NormalisationGradient, self, *specs, *gradients)


class FoldingCall(NamedTuple):
    eps: float
    out_dtype: str

    @property
    def name(self) -> str:
        return "folding of a normalisation"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("weight", "bias", "scale", "shift", "running_mean", "running_variance")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        weight = given(self, specs, "weight", "running_mean", "running_variance")["weight"]
        results = Spec(weight.shape, self.out_dtype, weight.strides), Spec(weight.shape[:1], self.out_dtype)
        return _resolved(Folding, self, *specs, *results)
