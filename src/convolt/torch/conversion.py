"""TorchDynamo as `fuse` runs it. Only a capture loads it."""

import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ..arrays.torch import PLAIN
from ..runtime.heap import uncollected
from .graph import donation

# Dynamo's defaults trade exactness for speed in ways that a user who never asked for a compiler would not expect.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would not run
    "skip_tensor_guards_with_matching_dict_tags": False,  # or `model.half()` and `requires_grad_` would go unseen
    "use_recursive_dict_tags_for_guards": False,
    "skip_fsdp_guards": False,
    "use_numpy_random_stream": True,
    "suppress_errors": True,  # what cannot be captured runs as it did
    "record_runtime_overhead": False,  # a profiler's marker, which costs each call as much as five launches
    "specialize_float": True,
    "allow_unspec_int_on_nn_module": True,  # a module may count its calls
    "recompile_limit": 64,  # blocks of one class share it
}
_numbers = itertools.count()
entrances: weakref.WeakSet[types.CodeType] = weakref.WeakSet()
"""The code of fused modules' methods. After a graph break it is run and not traced, and so starts a capture afresh."""


def with_own_code(function: Any, name: str) -> Any:
    """Dynamo keeps graphs, its count of them and what it knows of changing sizes for each code object."""
    code = function.__code__.replace(co_name=f"{name.replace('.', '_')}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


def _leave_to_autograd(*_: Any) -> None:
    reason = "Its backward pass, once captured, would drop out of a second derivative."
    torch._dynamo.exc.unimplemented(
        gb_type="autograd.Function in a fused model", context="", explanation=reason, hints=[]
    )


def _knowing_isinstance(call: Callable[..., Any]) -> Callable[..., Any]:
    """Scriptable models ask `torch.jit.isinstance`, at which Dynamo would break the graph."""

    def call_function(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if self.value is torch.jit.isinstance and len(args) == 2 and getattr(args[1], "value", None) is torch.Tensor:
            return torch._dynamo.variables.BuiltinVariable(isinstance).call_function(tracer, args, kwargs)
        return call(self, tracer, args, kwargs)

    return call_function


def _knowing_markers(call: Callable[..., Any]) -> Callable[..., Any]:
    """A cache may hold a tensor or a marker, such as a string. Dynamo 2.11 would break the graph to compare the two."""

    def call_method(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        compares = name in ("__eq__", "__ne__") and len(args) == 1 and self.python_type() in PLAIN
        if compares and args[0].is_python_constant() and type(args[0].as_python_constant()) in (str, type(None)):
            return torch._dynamo.variables.ConstantVariable.create(name == "__ne__")
        return call(self, tracer, name, args, kwargs)

    return call_method


class _Converter:
    """Dynamo's converter of frames, under `_SETTINGS`. A call that finds its graph never comes here."""

    def __init__(self, converter: Any) -> None:
        self._torchdynamo_orig_backend = converter  # by which name Dynamo looks through wrappers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchdynamo_orig_backend, name)

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        dynamo = torch._dynamo
        if frame.f_code in entrances:
            return dynamo.types.ConvertFrameReturn(apply_to_code=False)
        functions = dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable
        skipped, tensors = dynamo.variables.SkipFunctionVariable, dynamo.variables.TensorVariable
        generator = dynamo.codegen.PyCodegen
        with (
            dynamo.convert_frame.compile_lock,
            uncollected(),
            dynamo.config.patch(_SETTINGS | _for_ddp()),
            mock.patch.object(functions, "call_function", _leave_to_autograd),
            mock.patch.object(skipped, "call_function", _knowing_isinstance(skipped.call_function)),
            mock.patch.object(tensors, "call_method", _knowing_markers(tensors.call_method)),
            mock.patch.object(generator, "__call__", donation.noting_sources(generator.__call__)),
        ):
            return self._torchdynamo_orig_backend(frame, *args, **kwargs)


def _for_ddp() -> dict[str, Any]:
    """Dynamo cuts a graph at DDP's buckets, and fails if they are smaller than it expects."""
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    small = wrapper is not None and wrapper.bucket_bytes_cap < torch.distributed._DEFAULT_FIRST_BUCKET_BYTES
    return {"optimize_ddp": False} if small else {}


def compiled(function: Callable[..., Any], backend: Callable[..., Any]) -> Any:
    with uncollected():
        import torch._dynamo

        context: Any = torch._dynamo.optimize(backend)
    if hasattr(context, "callback"):  # or Dynamo is switched off
        context.callback = _Converter(context.callback)
    return context(function)
