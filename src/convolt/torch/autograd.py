"""PyTorch's registration: autocast, autograd, and the way around both when neither has anything to do."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from .. import runtime, settings
from ..arrays import torch as tensors
from ..autodiff import rules
from ..problem import Call, GemmCall, UnfoldCall
from . import operators
from .standard import activate
from .vmap import mapped_call

LIBRARY: Any = tensors
_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def intercepted() -> bool:
    return _C._len_torch_dispatch_stack() > 0 or _C._are_functorch_transforms_active() or _C._is_tracing()


def ordinary(arrays: Sequence[Any]) -> bool:
    """Whether these are plain tensors with memory of their own, and nothing is tracing or intercepting operators."""
    try:
        for array in arrays:
            if array is None:
                continue
            if type(array) not in tensors.PLAIN or (not array.data_ptr() and (array.numel() or array.is_meta)):
                return False
    except RuntimeError:  # no storage
        return False
    return not intercepted()


def records(arrays: Sequence[Any]) -> bool:
    """Whether autograd, in either direction, must know of a call on these."""
    if _C.is_grad_enabled():
        for array in arrays:
            if array is not None and array.requires_grad:
                return True
    return forward_ad._current_level >= 0


def apply(call: Call, arrays: Sequence[Any]) -> Any:
    if not (intercepted() or _C._is_any_autocast_enabled() or forward_ad._current_level >= 0):
        # `runtime.run` with the checks of `differentiable` in the same pass, which saves a fifth of a small call
        key: list[Any] = [call, settings.current()]
        like, addresses = tensors.survey(arrays, key)
        if like is not None:
            key.append(tensors.precision(like, type(call) is GemmCall))
            if (program := runtime.programs.get(found := tuple(key))) is None:
                program = runtime.remember(found, runtime.planned(call, LIBRARY, like, arrays, addresses))
            return program.run(LIBRARY, like, addresses)
    _, like = runtime.library_for(call, arrays)
    arrays = autocast(call, arrays, like.device.type)
    if any(type(array).__name__ == "DTensor" for array in arrays):
        from . import sharded  # which loads torch.distributed

        return sharded.apply(differentiable, call, arrays)
    return differentiable(call, arrays)


def concrete(call: Call, arrays: Sequence[Any]) -> Sequence[Any] | None:
    if not ordinary(arrays):
        runtime.library_for(call, arrays)  # refuses a mix of libraries
        return None
    if records(arrays):
        return None
    return autocast(call, arrays, arrays[0].device.type) if _C._is_any_autocast_enabled() else arrays


def autocast(call: Call, arrays: Sequence[Any], device: str) -> Sequence[Any]:
    """The operands as autocast would hand them to PyTorch's convolution or matrix product."""
    if isinstance(call, UnfoldCall) or device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return arrays
    if arrays[0] is not None and arrays[0].itemsize == 1:  # float8
        return arrays
    dtype = torch.get_autocast_dtype(device)
    return [
        array.to(dtype) if array is not None and array.dtype in _AUTOCAST and name != "alpha" else array
        for name, array in zip(call.operands, arrays)
    ]


def differentiable(call: Call, arrays: Sequence[Any]) -> Any:
    """`apply` for tensors that have their types already."""
    if ordinary(arrays):
        return _recorded(_Call.apply, call, arrays) if records(arrays) else runtime.run(call, arrays)
    for array in arrays:
        if array is not None:
            tensors.check_layout(array)
    if _C._are_functorch_transforms_active():
        return _recorded(lambda call, *rest: _TransformedCall.apply(SimpleNamespace(call=call), *rest), call, arrays)
    return operators.apply(call, arrays)


def _recorded(function: Callable[..., Any], call: Call, arrays: Sequence[Any]) -> Any:
    call, activation = rules.split(call)
    return activate(activation, function(call, *arrays))


def _unrecorded(call: Call, arrays: Sequence[Any]) -> Any:
    if ordinary(arrays):
        return runtime.run(call, arrays)
    with _C._AutoDispatchBelowAutograd():
        return operators.apply(call, arrays)


def _save(ctx: Any, call: Any, arrays: Sequence[Any], result: Any, kept: Sequence[bool]) -> None:
    ctx.call, ctx.options = call, settings.current()._replace(strict=False)
    ctx.shapes = [None if array is None else tuple(array.shape) for array in arrays]
    result = result if rules.activation_of(call) else None
    ctx.save_for_backward(*[array if keep else None for array, keep in zip(arrays, kept)], result)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*arrays, result)


_TORCH = rules.Framework(differentiable, torch.where, Tensor.to, torch.broadcast_to)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *arrays: Any) -> Any:
        result = _unrecorded(call, arrays)
        _save(ctx, call, arrays, result, rules.reads(call, ctx.needs_input_grad[1:]))
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        *operands, result = ctx.saved_tensors
        with settings.using(ctx.options):
            saved = rules.Saved(ctx.call, operands, ctx.shapes, result)
            return None, *rules.gradients(_TORCH, saved, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *changes: Tensor) -> Any:
        *operands, result = ctx.saved_tensors
        with settings.using(ctx.options):
            found = rules.tangents(_TORCH, rules.Saved(ctx.call, operands, ctx.shapes, result), changes)
        return found[0] if len(found) == 1 else tuple(found)


class _TransformedCall(_Call):
    """The form that `torch.func` needs, which costs several times as much. It would take a bare call for a tree."""

    @staticmethod
    def forward(box: Any, *arrays: Any) -> Any:  # type: ignore[override]
        return _unrecorded(box.call, arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0].call, inputs[1:], output, [True] * len(inputs[1:]))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], box: Any, *arrays: Any) -> tuple[Any, int]:
        return mapped_call(differentiable, box.call, info.batch_size, arrays, axes[1:]), 0


def _operator_autograd(call: Call, arrays: Sequence[Any]) -> Any:
    if operators.exporting_onnx():  # a graph that was captured earlier
        return operators.apply(call, arrays)
    return _recorded(_Call.apply, call, arrays) if records(arrays) else _unrecorded(call, arrays)


operators.register(_operator_autograd)
