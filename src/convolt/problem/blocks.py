"""A convolution, the casts of its parameters and the normalisation after it as one call, and so as one program.

Each call holds the `ConvCall`, whose `channels_last` is settled, and takes the input in the type to compute in.
"""

from typing import Any, NamedTuple

from .calls import Operands, Resolved, given
from .convolution_call import ConvCall
from .normalisation import FoldingCall, Normalisation, NormalisationCall
from .records import Conv, Gather, Problem, Together
from .views import Buffer, Spec, View, accumulator, temporary


class Block(NamedTuple):
    """What prepares a convolution's weight and bias, the convolution, and the normalisation of its result, if any.

    They are planned together so that the convolution can take the statistics.
    """

    preparations: tuple[Problem, ...]
    conv: Conv
    normalisation: Normalisation | None = None

    @property
    def flops(self) -> int:
        return self.conv.flops + (self.normalisation.flops if self.normalisation else 0)

    @property
    def bytes(self) -> int:
        return self.conv.bytes + (self.normalisation.y.nbytes if self.normalisation else 0)


def _output(conv: ConvCall, x: Spec, weight: Spec, bias: Spec | None) -> Spec:
    """Validates too."""
    cast = [spec and Spec(spec.shape, x.dtype) for spec in (weight, None, bias, None)]
    return conv.resolve([x, *cast]).results[0]


def _scratch(name: str, spec: Spec) -> View:
    return View(Buffer(name, nbytes=spec.nbytes), spec.dtype, spec.shape, spec.strides)


class BlockCall(NamedTuple):
    """Gives the result and, if it `keeps` them, what the gradients need: the moments, the convolution's output, and
    the weight in the input's type if it has another. Otherwise it normalises in place where it can."""

    conv: ConvCall
    norm: NormalisationCall
    keeps: bool = True

    @property
    def name(self) -> str:
        return self.conv.name

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "weight", *self.norm.operands[1:])

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, "input", "weight")
        output = _output(self.conv, named["input"], named["weight"], named.get("bias"))
        norm: Any
        norm, (_, *buffers, _), (result, moments) = self.norm.resolve([output, *specs[2:]])
        x, weight, casts = View.of("input", named["input"]), View.of("weight", named["weight"]), []
        buffers = [x.buffer, weight.buffer, *buffers]

        inner = {"moments": moments, "output": output}
        if weight.dtype != x.dtype:
            inner["cast weight"] = Spec(weight.shape, x.dtype, channels_last=bool(self.conv.channels_last))
        views = {name: (View.of if self.keeps else _scratch)(name, spec) for name, spec in inner.items()}
        kept = inner if self.keeps else {}
        y = norm.y if output == result and not self.keeps else views["output"]

        if weight.dtype != x.dtype:
            casts.append(Gather.copy(weight, weight := views["cast weight"]))
        bias = None if self.norm.sets.cancel_bias(output.shape[1]) else norm.bias
        if bias and bias.dtype != x.dtype:
            casts.append(Gather.copy(bias, bias := temporary("cast bias", bias.shape, x.dtype)))
        conv = self.conv.over("output", y, precision, input=x, weight=weight, bias=bias)
        problem = Block(tuple(casts), conv, norm._replace(x=y, moments=views["moments"]))
        return Resolved(problem, (*buffers, *(views[name].buffer for name in kept)), (result, *kept.values()))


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
        x, weight, dy, parameter = views = [View.of(name, spec) for name, spec in named.items()]
        dtype = parameter.dtype if parameter.dtype == accumulator(x.dtype) else x.dtype
        gradients = {
            "input": Spec(x.shape, x.dtype, channels_last=bool(self.conv.channels_last)),
            "weight": Spec(weight.shape, dtype, channels_last=self.conv.rank > 1 and named["weight"].channels_last),
        }
        results = [gradients[want] for want in self.conv.wanted]
        written = {want: View.of(f"grad_{want}", spec) for want, spec in zip(self.conv.wanted, results)}
        parts = [self.conv.over(*item, precision, input=x, weight=weight, grad_output=dy) for item in written.items()]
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
        x, y = View.of("input", named["input"]), View.of("output", output)
        folding: Any
        folding, buffers, results = self.folding.resolve(specs[1:])
        weight, bias = map(_scratch, ("folded weight", "folded bias"), results)
        conv = self.conv.over("output", y, precision, input=x, weight=weight, bias=bias)
        problem = Block((folding._replace(new_weight=weight, new_bias=bias),), conv)
        return Resolved(problem, (x.buffer, *buffers[:-2], y.buffer), (output,))
