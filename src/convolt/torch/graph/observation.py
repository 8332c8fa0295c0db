"""Shows `observe` the convolutions inside regions. Their tensors may never exist, and their kernels do other work too,
so each is shown as the layer that the user wrote, on its own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from ...arrays import torch as tensors
from ...graph.compiled import Compiled
from ...problem import Conv, ConvCall, Operands, Spec, cdiv, parts_of
from ...runtime import Program
from ...settings import Options
from .. import aten, dropin, fallback
from .translation import KINDS, TRANSLATORS, each

LIBRARY: Any = tensors
_passes: WeakKeyDictionary[Compiled, tuple[list["_Pass"], list["_Pass"]]] = WeakKeyDictionary()


class _Pass(NamedTuple):
    """`specs` are the input's, the weight's, the output's and the bias's."""

    program: Program
    specs: tuple[Spec | None, ...]
    geometry: tuple[Any, ...]
    borrowed: bool = False

    def _random(self) -> list[Any]:
        place = next(filter(None, self.specs)).device
        generator = torch.Generator(place)  # the program's own numbers stay as they would be
        like = torch.empty(0, device=place)
        return [spec and LIBRARY.empty(spec, like)[0].normal_(generator=generator) for spec in self.specs]

    def _ours(self, arrays: Callable[[], list[Tensor]]) -> Any:
        addresses = [x.data_ptr() for x, spec in zip(arrays(), self.program.specs) if spec]
        return self.program.run(LIBRARY, arrays()[0], addresses)

    def _theirs(self, arrays: Callable[[], list[Tensor]]) -> Any:
        (x, w, y, bias), call = arrays(), self.program.call
        wanted = call.wanted  # type: ignore[attr-defined]
        if wanted == ("output",):
            cudnn = torch.backends.cudnn
            switches = cudnn.benchmark, cudnn.deterministic, cudnn.enabled, tensors.float32_precision() == "fast"
            return dropin.native("_convolution", x)(x, w, bias, *self.geometry, *switches)
        mask = [name in wanted for name in aten.GRADIENTS]
        return dropin.native("convolution_backward", x)(y, x, w, y.shape[1:2], *self.geometry, mask)

    def observation(self) -> dropin.Observation:
        arrays = cache(self._random)  # which are made only if it is run, and go with it
        theirs = partial(self._theirs, arrays)
        ours, why = (theirs, fallback.FASTER) if self.borrowed else (partial(self._ours, arrays), "")
        return dropin.Observation(self.program, (), ours, theirs, why, True)

    def among(self, borrowed: Sequence[Conv]) -> "_Pass":
        """Padding and taps may change on the way into a graph, so a layer is known by its channels and output."""
        own = [(conv.role, conv.c, conv.y.shape) for conv in parts_of(self.program.problem) if isinstance(conv, Conv)]
        return self._replace(borrowed=any((conv.role, conv.c, conv.y.shape) in own for conv in borrowed))


def _layer(node: fx.Node, values: Mapping[fx.Node, Any], place: str, options: Options) -> list[_Pass]:
    """Its forward pass, and its backward pass if it has one."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    bound = inspect.signature(TRANSLATORS[node.target]).bind(None, *args, **kwargs)
    bound.apply_defaults()
    named, result = bound.arguments, values[node]
    operands, rank, transposed = [named[n] for n in aten.GRADIENTS], len(result.shape) - 2, "output_padding" in named
    stride, padding, dilation, extra = (
        each(named.get(name, 0), rank) for name in ("stride", "padding", "dilation", "output_padding")
    )
    if isinstance(named["padding"], str):
        padding = tuple(
            cdiv(d * (n - 1), 2) * (named["padding"] == "same") for d, n in zip(dilation, operands[1].shape[2:])
        )
    name, groups = f"conv{'_transpose' * transposed}{rank}d", named["groups"]
    call = ConvCall.parse(name, rank, transposed, stride, padding, dilation, groups, extra)
    shapes = [operand and operand.shape for operand in operands]
    shapes.insert(2, call.geometry(shapes[0], shapes[1])[2])
    specs = x, w, y, bias = tuple(s and Spec(s, result.dtype, channels_last=len(s) > 2, device=place) for s in shapes)
    geometry = stride, padding, dilation, transposed, extra, groups
    calls: list[tuple[ConvCall, Operands]] = [(call, (x, w, None, bias, None))]
    if wanted := tuple(compress(aten.GRADIENTS, (operand and operand.needs_gradient for operand in operands))):
        given = x if "weight" in wanted else None, w if "input" in wanted else None, y, None, None
        calls.append((call._replace(wanted=wanted, input_shape=x.shape, weight_shape=w.shape), given))
    return [_Pass(Program(call, given, options), specs, geometry) for call, given in calls]


def _show(passes: Sequence[_Pass]) -> None:
    for observer in dropin.observers:
        for layer in passes:
            observer(layer.observation())


def show_forward(
    compiled: Compiled, translate: Callable[[], Mapping[fx.Node, Any]], place: str, options: Options
) -> None:
    """`translate` gives the value of each of the region's nodes."""
    if compiled not in _passes:
        values = translate()
        layers = [_layer(node, values, place, options) for node in values if KINDS.get(node.target) == "convolution"]
        layers = [[one.among(compiled.borrowed) for one in layer] for layer in layers]
        _passes[compiled] = [layer[0] for layer in layers], [layer[1] for layer in layers[::-1] if layer[1:]]
    _show(_passes[compiled][0])


def show_backward(compiled: Compiled) -> None:
    """If its forward pass has been shown."""
    _show(_passes.get(compiled, ((), ()))[1])
