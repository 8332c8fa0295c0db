"""Finds runs of convolution, norm and activation among a `Sequential`'s layers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..problem import Activation

_CONVOLUTIONS = {nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}
_BATCH_NORMS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}
_INSTANCE_NORMS = {nn.InstanceNorm1d: 1, nn.InstanceNorm2d: 2, nn.InstanceNorm3d: 3}
_DROPOUTS = {nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d}
_ACTIVATIONS = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}


def undisturbed(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
    )


def _is_convolution(layer: nn.Module) -> bool:
    kind = type_before_parametrizations(layer) if "parametrizations" in layer._modules else type(layer)
    return kind in _CONVOLUTIONS and undisturbed(layer)


def _normalises(layer: Any, conv: Any) -> bool:
    kind, rank = type(layer), len(conv.kernel_size)
    if kind is nn.GroupNorm:
        return layer.num_channels == conv.out_channels and undisturbed(layer)
    fits = _BATCH_NORMS.get(kind) == rank or (_INSTANCE_NORMS.get(kind) == rank and not layer.track_running_stats)
    return fits and layer.num_features == conv.out_channels and undisturbed(layer)


def _activation(layer: Any) -> Activation | None:
    kind = type(layer)
    if not undisturbed(layer):
        return None
    if kind is nn.LeakyReLU:
        return Activation("leaky_relu", float(layer.negative_slope))
    if kind is nn.GELU:
        return Activation("gelu_tanh" if layer.approximate == "tanh" else "gelu")
    return Activation(_ACTIVATIONS[kind]) if kind in _ACTIVATIONS else None


def _does_nothing(layer: Any) -> bool:
    kind = type(layer)
    return (kind is nn.Identity or (kind in _DROPOUTS and not (layer.training and layer.p))) and undisturbed(layer)


class Block(NamedTuple):
    """`layers` are the convolution, the norm and, if there is an `activation`, its layer."""

    layers: tuple[Any, ...]
    activation: Activation | None

    def unfused(self, x: Any, first: int = 0) -> Any:
        for layer in self.layers[first:]:
            x = layer(x)
        return x


def grouped(layers: Sequence[nn.Module]) -> Iterator[Any]:
    """The layers, with a `Block` in place of each run that can be fused, and without those that do nothing."""
    layers = [layer for layer in layers if not _does_nothing(layer)]
    i = 0
    while i < len(layers):
        if i + 1 < len(layers) and _is_convolution(layers[i]) and _normalises(layers[i + 1], layers[i]):
            activation = _activation(layers[i + 2]) if i + 2 < len(layers) else None
            yield Block(tuple(layers[i : (i := i + (3 if activation else 2))]), activation)
        else:
            yield layers[i]
            i += 1
