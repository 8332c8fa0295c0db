"""The call behind every convolution function and every gradient of one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ArgumentError, ArgumentTypeError
from . import arguments
from .calls import Operands, Resolved, broadcast, check_size, common_dtype, given, lift, result_spec
from .geometry import convolution_axes, lifted, transposed_axes
from .records import Activation, Axis, Conv, Epilogue, Gather, Modes, Role, Together
from .views import FLOAT8S, FLOATS, Shape, Spec, View, stand_in

FLOAT8 = FLOAT8S[0]  # e4m3; the other type is for gradients


def _over_channels(scale: View, shape: Shape) -> View:
    """One element, or one for each channel, over (batch, channels, D, H, W)."""
    return scale.restrided(shape, (0, scale.strides[0] if scale.size > 1 else 0, 0, 0, 0))


class ConvCall(NamedTuple):
    """A convolution relates an input, a weight and an output; a call computes those in `wanted` from the others.

    ("output",) is the function itself. Any of "input", "weight" and "bias", in that order, are gradients, given
    `grad_output`; `input_shape` and `weight_shape` stand in for arrays that are not passed. `groups` of None
    means one for each input channel. `channels_last` overrides the layout of the results.

    `scale` and `out_dtype` are for float8, which has no gradients. So where `scale` is None, an array of that name
    takes the place of `grad_output`, and the operands still fit the slots of the operators in exported graphs.
    """

    name: str
    rank: int
    transposed: bool
    stride: Shape
    padding: str | arguments.Pairs
    dilation: Shape
    groups: int | None
    output_padding: Shape
    padding_mode: Modes = "zeros"
    activation: Activation | None = None
    wanted: tuple[str, ...] = ("output",)
    input_shape: Shape | None = None
    weight_shape: Shape | None = None
    channels_last: bool | None = None
    scale: float | None = 1.0
    out_dtype: str | None = None

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "weight", "scale" if self.scale is None else "grad_output", "bias", "residual")

    @property
    def scaled(self) -> bool:
        """Whether it has arguments that only float8 takes."""
        return self.scale != 1 or self.out_dtype is not None

    @classmethod
    def parse(
        cls,
        name: str,
        rank: int,
        transposed: bool,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        output_padding: Any = 0,
        padding_mode: Any = "zeros",
        activation: Any = None,
    ) -> "ConvCall":
        padding = arguments.padding(name, padding, rank)
        return cls(
            name,
            rank,
            transposed,
            arguments.integers(name, "stride", stride, rank),
            padding,
            arguments.integers(name, "dilation", dilation, rank),
            arguments.integer(name, "groups", groups),
            arguments.integers(name, "output_padding", output_padding, rank, least=0),
            arguments.padding_mode(name, padding_mode, rank, padding),
            arguments.activation(name, activation),
        )

    def backward(self, wanted: Sequence[str], x: Any, w: Any, dy: Spec) -> tuple["ConvCall", Operands]:
        """The call for these gradients, and of the `Spec`s only those that it reads."""
        call = self._replace(wanted=tuple(wanted), input_shape=x.shape, weight_shape=w.shape)
        return call, (x if "weight" in wanted else None, w if "input" in wanted else None, dy, None, None)

    def geometry(self, input: Shape, weight: Shape) -> tuple[tuple[Axis, ...], int, Shape]:
        """The spatial axes, the number of groups and the output's shape, from validated shapes."""
        op, rank = self.name, self.rank
        if len(input) not in (rank + 1, rank + 2):
            raise ArgumentError(f"{op}: input must have {rank + 2} axes, or {rank + 1} unbatched, got shape {input}")
        if len(weight) != rank + 2 or 0 in weight:
            raise ArgumentError(f"{op}: weight must have {rank + 2} axes, none of size 0, got shape {weight}")
        *batch, channels = input[:-rank]
        sizes, taps, groups = input[-rank:], weight[2:], self.groups or max(channels, 1)
        if 0 in sizes and batch != [0]:
            raise ArgumentError(f"{op}: input may be empty in its batch axis only, got shape {input}")
        if channels % groups or weight[0] % groups:
            raise ArgumentError(
                f"{op}: the input's {channels} channels and the weight's first axis ({weight[0]}) "
                f"must be divisible by groups ({groups})"
            )
        expected = weight[0] if self.transposed else weight[1] * groups
        if channels != expected:
            raise ArgumentError(
                f"{op}: weight of shape {weight} with groups={groups} expects an input with {expected} channels, "
                f"got {channels} (input shape {input})"
            )
        if self.transposed:
            axes = transposed_axes(op, sizes, taps, self.stride, self.dilation, self.padding, self.output_padding)
            return axes, groups, (*batch, weight[1] * groups, *(a.size for a in axes))
        axes = convolution_axes(op, sizes, taps, self.stride, self.dilation, self.padding, self.padding_mode)
        return axes, groups, (*batch, weight[0], *(a.out for a in axes))

    def result_dtype(self, named: Mapping[str, Spec]) -> str:
        op, factors = self.name, {name: named[name] for name in ("input", "weight") if name in named}
        if not any(spec.dtype in FLOAT8S for spec in factors.values()):
            if self.scaled:
                raise ArgumentTypeError(
                    f"{op}: scale and out_dtype are for {FLOAT8} arrays, but input has type {named['input'].dtype}"
                )
            return common_dtype(op, named)
        if self.transposed or self.wanted != ("output",):
            raise ArgumentTypeError(f"{op}: float8 is not served in transposed convolutions or gradients")
        for name, spec in factors.items():
            if spec.dtype != FLOAT8:
                raise ArgumentTypeError(
                    f"{op}: {name} has type {spec.dtype}; in float8, input and weight must both be {FLOAT8}"
                )
        result = self.out_dtype or "bfloat16"
        if result not in FLOATS:
            raise ArgumentTypeError(f"{op}: out_dtype must be one of {', '.join(FLOATS)}, got {result}")
        for name, allowed in ("scale", FLOATS), ("bias", (result,)), ("residual", (result,)):
            if name in named and named[name].dtype not in allowed:
                expected = f"one of {', '.join(FLOATS)}" if name == "scale" else f"{result}, the out_dtype"
                raise ArgumentTypeError(f"{op}: {name} has type {named[name].dtype}, expected {expected}")
        return result

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        needs = {"output": ("input", "weight"), "input": ("weight", "grad_output"), "weight": ("input", "grad_output")}
        named = given(self, specs, *(name for want in self.wanted for name in needs.get(want, ("grad_output",))))
        dtype = self.result_dtype(named)
        input = named["input"].shape if "input" in named else self.input_shape or ()
        weight = named["weight"].shape if "weight" in named else self.weight_shape or ()
        check_size(self.name, "input", input)
        axes, groups, output = self.geometry(input, weight)
        shapes = {"input": input, "weight": weight, "output": output, "bias": (output[-self.rank - 1],)}
        for name, expected in ("grad_output", output), ("bias", shapes["bias"]):
            if name in named and named[name].shape != expected:
                raise ArgumentError(f"{self.name}: {name} has shape {named[name].shape}, expected {expected}")
        if "scale" in named and (scales := named["scale"].shape) != shapes["bias"] and any(n != 1 for n in scales):
            raise ArgumentError(f"{self.name}: scale has shape {scales}, expected one element or {shapes['bias']}")

        last = self.results_last(specs) if self.channels_last is None else self.channels_last
        results = [result_spec(self.name, self.dense(shapes[want], dtype, last), out) for want in self.wanted]
        views = {name: View.of(name, spec, stand_in) for name, spec in named.items()}
        written = [
            View.of("output" if w == "output" else f"grad_{w}", s, stand_in) for w, s in zip(self.wanted, results)
        ]
        parts = [self.part(want, view, views, axes, groups, precision) for want, view in zip(self.wanted, written)]
        buffers = tuple(view.buffer for view in (*views.values(), *written))
        return Resolved(parts[0] if len(parts) == 1 else Together(tuple(parts)), buffers, tuple(results))

    def results_last(self, specs: Operands) -> bool:
        tensors = filter(None, specs[: 2 if self.scale is None else 3])
        batched = (
            t if len(t.shape) == self.rank + 2 else Spec((1, *t.shape), t.dtype, (t.nbytes, *t.strides))
            for t in tensors
        )
        return any(t.channels_last for t in batched)

    def dense(self, shape: Shape, dtype: str, last: bool) -> Spec:
        if len(shape) == self.rank + 1:
            return Spec(shape, dtype, Spec((1, *shape), dtype, channels_last=last).strides[1:])
        return Spec(shape, dtype, channels_last=last and len(shape) > 1)

    def over(self, want: str, result: View, precision: str, **views: View | None) -> Any:
        """One pass over views that exist already."""
        known = {name: view for name, view in views.items() if view} | {want: result}
        axes, groups, _ = self.geometry(known["input"].shape, known["weight"].shape)
        return self.part(want, result, known, axes, groups, precision)

    def part(
        self, want: str, result: View, views: Mapping[str, View], axes: tuple[Axis, ...], groups: int, precision: str
    ) -> Conv | Gather:
        if want == "bias":
            return Gather.copy(lift(views["grad_output"], self.rank).swap(0, 1), result)
        tensors = {"output": views.get("grad_output", result), **views, want: result}
        x, w, y = (lift(tensors[name], self.rank) for name in ("input", "weight", "output"))
        alpha = _over_channels(views["scale"], y.shape) if self.scale is None else self.scale
        epilogue = Epilogue(activation=self.activation, alpha=alpha)
        if "bias" in views:
            epilogue = epilogue._replace(bias=views["bias"].insert(1, 1, 1, 1).broadcast(y.shape))
        if "residual" in views:
            residual = broadcast(self.name, "residual", views["residual"], result.shape)
            epilogue = epilogue._replace(residual=lift(residual, self.rank))
        if self.transposed:
            x, y = y, x
        role: Role = "wgrad" if want == "weight" else "dgrad" if (want == "input") != self.transposed else "forward"
        *_, stride, dilation, before, modes = zip(*lifted(axes))
        used = {"zeros"} if self.padding_mode == "zeros" else {axis.mode for axis in axes if axis.padded}
        mode = modes if len(used) > 1 else next(iter(used), "zeros")
        w = w.split(0, groups, w.shape[0] // groups)
        return Conv(role, x, w, y, stride, dilation, before, mode, epilogue, precision)
