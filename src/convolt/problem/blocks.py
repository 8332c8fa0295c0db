"""A convolution, the casts of its parameters and the normalisation after it as one call, and so as one program.

Each call holds the `ConvCall`, whose `channels_last` is settled, and takes the input in the type to compute in.
"""

from typing import Any, NamedTuple

from .calls import Operands, Resolved, given
from .convolution_call import ConvCall
from .normalisation import FoldingCall, Normalisation, NormalisationCall
from .records import Conv, Gather, InOrder, Together
from .views import Spec, View, channels_last_order, temporary


class Normalised(NamedTuple):
    """A convolution and the normalisation of its result, planned together so that the first can take statistics."""

    conv: Conv
    normalisation: Normalisation

    @property
    def flops(self) -> int:
        return self.conv.flops + self.normalisation.flops

    @property
    def bytes(self) -> int:
        return self.conv.bytes + self.normalisation.y.nbytes


def _output(conv: ConvCall, x: Spec, weight: Spec, bias: Spec | None) -> Spec:
    """Validates too."""
    cast = [spec and Spec(spec.shape, x.dtype) for spec in (weight, None, bias, None)]
    return conv.resolve([x, *cast]).results[0]


def _part(conv: ConvCall, want: str, result: View, precision: str, **views: View | None) -> Any:
    """One pass over views that exist already."""
    known = {name: view for name, view in views.items() if view} | {want: result}
    axes, groups, _ = conv.geometry(known["input"].shape, known["weight"].shape)
    return conv.part(want, result, known, axes, groups, precision)


class BlockCall(NamedTuple):
    """Gives the result and the moments, then what else the gradients need: the convolution's output, and the weight
    in the input's type if it has another."""

    conv: ConvCall
    norm: NormalisationCall

    @property
    def name(self) -> str:
        return self.conv.name

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "weight", *self.norm.operands[1:])

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, "input", "weight")
        output = _output(self.conv, named["input"], named["weight"], named.get("bias"))
        x, weight = (View.of(name, named[name]) for name in ("input", "weight"))
        norm: Any
        norm, (y, *buffers), results = self.norm.resolve([output, *specs[2:]])
        buffers, results, casts = [x.buffer, weight.buffer, *buffers, y], (*results, output), []
        if weight.dtype != x.dtype:
            results += (Spec(weight.shape, x.dtype, channels_last=bool(self.conv.channels_last)),)
            casts.append(Gather.copy(weight, weight := View.of("cast weight", results[-1])))
            buffers.append(weight.buffer)
        bias = None if self.norm.sets.cancel_bias(output.shape[1]) else norm.bias
        if bias and bias.dtype != x.dtype:
            casts.append(Gather.copy(bias, bias := temporary("cast bias", bias.shape, x.dtype)))
        conv = _part(self.conv, "output", norm.x, precision, input=x, weight=weight, bias=bias)
        both = Normalised(conv, norm)
        return Resolved(InOrder((*casts, both)) if casts else both, tuple(buffers), results)


class ConvGradientCall(NamedTuple):
    """The gradients that `conv` wants, each as autograd would have it: the input's in the layout that `conv` names,
    and the weight's in the type and layout of the parameter that the weight was cast from."""

    conv: ConvCall

    @property
    def name(self) -> str:
        return self.conv.name

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "cast weight", "grad_output", "weight")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, *self.operands)
        x, weight, dy, _ = views = [View.of(name, spec) for name, spec in named.items()]
        kinds = {"input": (x.dtype, self.conv.channels_last), "weight": (views[3].dtype, named["weight"].channels_last)}
        results = [
            self.conv.dense(named[want].shape, kinds[want][0], bool(kinds[want][1])) for want in self.conv.wanted
        ]
        written = {want: View.of(f"grad_{want}", spec) for want, spec in zip(self.conv.wanted, results)}
        parts = [_part(self.conv, *item, precision, input=x, weight=weight, grad_output=dy) for item in written.items()]
        buffers = tuple(view.buffer for view in (*views, *written.values()))
        return Resolved(Together(tuple(parts)) if parts[1:] else parts[0], buffers, tuple(results))


class FoldedCall(NamedTuple):
    """A convolution with a normalisation by fixed statistics folded into it."""

    conv: ConvCall
    folding: FoldingCall

    @property
    def name(self) -> str:
        return self.conv.name

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", *self.folding.operands)

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, "input", "weight")
        output = _output(self.conv, named["input"], named["weight"], named.get("bias"))
        x, y, shape = View.of("input", named["input"]), View.of("output", output), named["weight"].shape
        order = channels_last_order(len(shape)) if self.folding.channels_last else None
        weight, bias = temporary("folded weight", shape, x.dtype, order), temporary("folded bias", shape[:1], x.dtype)
        folding: Any
        folding, buffers, _ = self.folding.resolve(specs[1:])
        conv = _part(self.conv, "output", y, precision, input=x, weight=weight, bias=bias)
        problem = InOrder((folding._replace(new_weight=weight, new_bias=bias), conv))
        return Resolved(problem, (x.buffer, *buffers[:-2], y.buffer), (output,))
