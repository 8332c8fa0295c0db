"""`enable`: our kernels behind the two operators that every PyTorch convolution and its gradient reach.

Both lie below autograd, autocast, vmap and tensor subclasses, so those work as before and we see only real memory.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from .. import runtime
from ..arrays import torch as tensors
from ..problem import ConvCall
from ..runtime import Program, ahead
from ..settings import Options
from . import aten

LIBRARY: Any = tensors


class Observation(NamedTuple):
    """One convolution or backward call. `ours()` and `theirs()` run it again, unobserved, on the same tensors."""

    program: Program
    operands: Sequence[Tensor | None]
    ours: Callable[[], Any]
    theirs: Callable[[], Any]


_registration: Any = None
_options: Options | None = None
_observers: list[Callable[[Observation], None]] = []


def _again(program: Program, like: Tensor, addresses: Sequence[int]) -> Any:
    return program.run(LIBRARY, like, list(addresses))


def _serve(
    describe: Callable[..., ConvCall | None],
    original: Callable[..., Any],
    arguments: tuple[Any, ...],
    operands: tuple[Tensor | None, ...],
    key: list[Any],
) -> Any:
    """Our results, or None where PyTorch must answer. `key` holds the arguments that are not tensors."""
    addresses = []
    for tensor in operands:
        if tensor is None:
            key.append(None)
        else:
            addresses.append(address := tensor.data_ptr())
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address & 15
            like = tensor
    options = _options
    if options is None or not addresses or 0 in addresses:
        return None
    key += options, tensors.settings(like)
    program = runtime.programs.get(found := tuple(key))
    if program is None:
        call = describe(*arguments) if aten.serves(like.device) else None
        program = call and aten.program(call, operands, options)
        if program is None:
            return None
        if options.tune:
            program.tune(LIBRARY, like, addresses)
        runtime.remember(found, program)
        if describe is aten.forward and (wanted := aten.gradients_to_come(*arguments[:3])):
            ahead.compile_backward(program, wanted)
    for observer in _observers:
        again = partial(_again, program, like, tuple(addresses))
        observer(Observation(program, operands, again, partial(original, *arguments)))
    return program.run(LIBRARY, like, addresses)


def _forward(original: Callable[..., Any], *arguments: Any) -> Tensor:
    input, weight, bias, stride, padding, dilation, transposed, extra, groups = arguments[:9]
    key = [tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups]
    output = _serve(aten.forward, original, arguments, (input, weight, None, bias, None), key)
    return original(*arguments) if output is None else output


def _backward(original: Callable[..., Any], *arguments: Any) -> tuple[Tensor | None, ...]:
    grad, input, weight, _, stride, padding, dilation, transposed, extra, groups, mask = arguments
    key = [tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups, *mask]
    if not mask[1]:  # a tensor that is not read still decides the layout
        key += input.shape, input.stride()
    if not mask[0]:
        key += weight.shape, weight.stride()
    operands = input if mask[1] else None, weight if mask[0] else None, grad, None, None
    results = _serve(aten.backward, original, arguments, operands, key)
    if results is None:
        return original(*arguments)
    found = iter(results if type(results) is tuple else (results,))
    return tuple([next(found) if wanted else None for wanted in mask])


# What `torch.compiler.disable` does, at no cost a call: Dynamo must not trace a kernel that runs beside a graph.
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
eval_frame.set_code_exec_strategy(_forward.__code__, _SKIP)
eval_frame.set_code_exec_strategy(_backward.__code__, _SKIP)


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in torch.DispatchKey.CPU, torch.DispatchKey.CUDA:
            for name, kernel in ("_convolution", _forward), ("convolution_backward", _backward):
                native = torch.library.get_kernel(f"aten::{name}", key)
                library.impl(name, partial(kernel, partial(native.call_boxed, torch.DispatchKeySet(key))), key.name)
    return library


def _switch(options: Options | None) -> None:
    global _options, _registration
    if options is not None and _registration is None:
        _registration = _register()
    elif options is None and _registration is not None:
        _registration._destroy()
        _registration = None
    _options = options


def enable(**options: Any) -> AbstractContextManager[Any]:
    """Run every PyTorch convolution of this process, and its gradients, on convolt's kernels.

    Takes the arguments of `convolt.options`; a layer that `algorithm` cannot serve gets another. As a context
    manager it puts back the earlier state on leaving.
    """
    chosen = Options(strict=False).updated(**options)
    aten.check_algorithm(chosen)
    undo = ExitStack()
    undo.callback(_switch, _options)
    _switch(chosen)
    return undo


def disable() -> None:
    """Give convolution back to PyTorch."""
    _switch(None)


def in_force() -> Options | None:
    """The options given to `enable`, unless it is off."""
    return _options


@contextmanager
def observe(observer: Callable[[Observation], None]) -> Iterator[None]:
    """Call `observer` just before each convolution that `enable()` serves, on the thread that runs it."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
