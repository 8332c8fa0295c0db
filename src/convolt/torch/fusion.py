"""`fuse`: gives a model's `Sequential`s a `forward` that runs blocks of layers as one.

Nothing else changes, and blocks are found anew at each call, so a layer that is hooked or replaced later is respected.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook

from .. import settings
from ..errors import ArgumentTypeError
from . import aten, dropin
from .autograd import ordinary
from .blocks import Block, grouped, undisturbed
from .execution import execute

Model = TypeVar("Model", bound=nn.Module)


class FusedSequential(nn.Sequential):
    """Mixed into the class of each `Sequential` that holds a block."""

    unfused: type

    def forward(self, input: Any) -> Any:
        if torch.compiler.is_compiling() or _has_any_global_hook() or forward_ad._current_level >= 0:
            return nn.Sequential.forward(self, input)
        steps, turned, options = list(grouped(list(_layers(self)))), False, dropin.in_force()
        for step, following in zip(steps, [*steps[1:], None]):
            if not isinstance(step, Block):
                input = step(input)
            elif isinstance(input, Tensor) and ordinary([input]) and aten.serves(input.device):
                with settings.using(options) if options else nullcontext():
                    input, turned = execute(step, input, turned, isinstance(following, Block))
            else:
                input, turned = step.unfused(input.contiguous() if turned else input), False
        return input

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.unfused,), self.__getstate__()


@cache
def _fused_class(kind: type) -> type[FusedSequential]:
    bases = (FusedSequential,) if kind is nn.Sequential else (FusedSequential, kind)
    return type(kind.__name__, bases, {"unfused": kind, "__module__": __name__})


def _blank(kind: type) -> FusedSequential:
    return object.__new__(_fused_class(kind))


def _runs_in_order(module: nn.Module) -> bool:
    return type(module).forward in (nn.Sequential.forward, FusedSequential.forward)


def _layers(sequence: Any) -> Iterator[nn.Module]:
    """With nested sequences opened, since a block may begin in one and end in another."""
    for layer in sequence:
        if _runs_in_order(layer) and undisturbed(layer):
            yield from _layers(layer)
        else:
            yield layer


def _blocks(sequence: nn.Module) -> list[Block]:
    return [step for step in grouped(list(_layers(sequence))) if isinstance(step, Block)]


def fuse(model: Model) -> Model:
    """Fuse each convolution with the batch, instance or group norm and the activation that follow it in a `Sequential`.

    The model is changed in place and returned. Its parameters, buffers and `state_dict` stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"fuse: model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        kind: Any = type(module)
        if kind.forward is nn.Sequential.forward and _blocks(module):
            module.__class__ = _fused_class(kind)
    return model


def fused(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of the layers in each block that the model, as it is now, runs fused."""
    names = {module: name for name, module in model.named_modules()}
    blocks = (block for module in names if isinstance(module, FusedSequential) for block in _blocks(module))
    return list(dict.fromkeys(tuple(names[layer] for layer in block.layers) for block in blocks))
