"""`enable`: our kernels behind the two operators that every PyTorch convolution and its gradient reach.

Both lie below autograd, autocast, vmap and tensor subclasses, so those work as before and we see only real memory.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from .. import runtime
from ..arrays import torch as tensors
from ..problem import ConvCall
from ..runtime import Program, ahead
from ..runtime.tuning import repeat
from ..settings import Options
from . import aten, compile_hook, fallback
from .fallback import HandedBack, deterministic

LIBRARY: Any = tensors


class Observation(NamedTuple):
    """One convolution or backward call. `ours()` and `theirs()` run it again, unobserved, on the same tensors.

    If it is `handed_back`, as "faster" or "unchecked", PyTorch's deterministic kernel serves it, and `ours()` too.
    One that is `fused` has no `operands`: the rest describes and runs the same layer alone, on random tensors.
    """

    program: Program
    operands: Sequence[Tensor | None]
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    handed_back: str = ""
    fused: bool = False


_options: Options | None = None
_threads: set[int] = set()  # that have convolved
observers: list[Callable[[Observation], None]] = []


def _serve(
    describe: Callable[..., ConvCall | None],
    original: Callable[..., Any],
    arguments: tuple[Any, ...],
    operands: tuple[Tensor | None, ...],
    key: list[Any],
    tf32: bool = True,
) -> Any:
    """The results, or None where PyTorch must answer. `key` holds the arguments that are not tensors."""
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
    key += options, tf32, tensors.settings(like)
    program: Any = runtime.programs.get(found := tuple(key))
    if program is None:
        options = options if tf32 or options.precision else options._replace(precision="full")
        call = describe(*arguments) if aten.serves(like.device) else None
        program = call and aten.program(call, operands, options)
        if program is None:
            return None
        if describe is aten.forward and (wanted := aten.gradients_to_come(*arguments[:3])):
            ahead.compile_backward(program, wanted)
        why, lasting = fallback.settled(program, like, addresses, partial(deterministic, program, original, arguments))
        program = HandedBack(program, why) if why else program
        if lasting:
            runtime.remember(found, program)
    if type(program) is HandedBack:
        served = partial(deterministic, program.program, original, arguments)
        for observer in observers:
            observer(Observation(program.program, operands, served, partial(original, *arguments), program.why))
        return served()
    for observer in observers:
        again = partial(repeat, program, LIBRARY, like, addresses.copy())
        observer(Observation(program, operands, again, partial(original, *arguments)))
    return program.run(LIBRARY, like, addresses)


def _forward(original: Callable[..., Any], *arguments: Any) -> Tensor:
    input, weight, bias, stride, padding, dilation, transposed, extra, groups = arguments[:9]
    key = [tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups]
    tf32 = all(arguments[11:13])  # cudnn_enabled and allow_tf32, which a traced model has kept from when it was traced
    _threads.add(threading.get_ident())
    output = _serve(aten.forward, original, arguments, (input, weight, None, bias, None), key, tf32)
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
    if type(results) is tuple and len(results) == 3:  # all three, or PyTorch's, which has None for the others
        return results
    found = iter(results if type(results) is tuple else (results,))
    return tuple([next(found) if wanted else None for wanted in mask])


def hide_from_dynamo(function: Any) -> None:
    """What `torch.compiler.disable` does, at no cost a call: Dynamo must not trace a kernel beside a graph."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


hide_from_dynamo(_forward)
hide_from_dynamo(_backward)


def _registered(name: str, key: Any) -> Callable[..., Any]:
    return partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, torch.DispatchKeySet(key))


class _Override:
    """Puts our kernels into PyTorch's dispatcher, and takes them out. The dispatcher has no lock for its readers."""

    def __init__(self) -> None:
        self.library: Any = None
        self.natives: dict[tuple[str, Any], Callable[..., Any]] = {}
        self.retired: deque[Any] = deque(maxlen=1024)  # a thread that waits for the GIL may be about to run one

    def install(self) -> None:
        if self.library is not None:
            return
        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in torch.DispatchKey.CPU, torch.DispatchKey.CUDA:
                for name, kernel in ("_convolution", _forward), ("convolution_backward", _backward):
                    self.natives[name, key] = _registered(name, key)
                    self.library.impl(name, partial(kernel, self.natives[name, key]), key.name)
                    self.retired.append(torch.library.get_kernel(f"aten::{name}", key))

    def remove(self) -> None:
        """Once several threads have convolved, our kernels stay, and pass every call on to PyTorch's."""
        if self.library is not None and len(_threads) < 2:
            self.library._destroy()
            self.library = None


class _Switch:
    """One call of `enable` or `disable`. The latest that stands is in force; as a block, it stands until it ends."""

    def __init__(self, options: Options | None) -> None:
        self.options, self.thread, self.block = options, threading.get_ident(), False
        with _lock:
            mine = [switch for switch in _switches if switch.thread == self.thread][-2:]
            if len(mine) == 2 and not (mine[0].block or mine[1].block):  # no block's end can uncover the first
                _switches.remove(mine[0])
            _switches.append(self)
            _settle()

    def __enter__(self) -> None:
        with _lock:
            self.block = True
            _settle()

    def __exit__(self, *_: object) -> None:
        """This also undoes what its thread has switched since, but for blocks that are still open."""
        with _lock:
            if self in _switches:
                at = _switches.index(self)
                _switches[at:] = [s for s in _switches[at + 1 :] if s.block or s.thread != self.thread]
                _settle()


_override, _lock = _Override(), threading.RLock()
_switches: list[_Switch] = []


def _settle() -> None:
    global _options
    options = _switches[-1].options if _switches else None
    if options is None:
        _options = None
        _override.remove()
        return
    blocks = {s.thread: s.options.precision for s in _switches if s.block and s.options}
    if any(precision != options.precision for thread, precision in blocks.items() if thread != _switches[-1].thread):
        options = options._replace(precision="full")  # no thread gets less than it asked for
    _override.install()
    _options = options


def enable(**options: Any) -> AbstractContextManager[None]:
    """Run every PyTorch convolution of this process, and its gradients, on convolt's kernels.

    Takes the arguments of `convolt.options`; a layer that `algorithm` cannot serve gets another. As a context
    manager it puts back the earlier state on leaving. Blocks may overlap, on any threads.
    """
    chosen = Options(strict=False).updated(**options)
    aten.check_algorithm(chosen)
    compile_hook.install()
    return _Switch(chosen)


def disable() -> None:
    """Give convolution back to PyTorch."""
    _Switch(None)


def native(name: str, like: Tensor) -> Callable[..., Any]:
    """PyTorch's own kernel for one of the two operators, whether or not ours stands in for it."""
    key = torch.DispatchKey.CUDA if like.is_cuda else torch.DispatchKey.CPU
    with _lock:
        return _override.natives[name, key] if _override.library else _registered(name, key)


def in_force() -> Options | None:
    """The options given to `enable`, unless it is off."""
    return _options


@contextmanager
def observe(observer: Callable[[Observation], None]) -> Iterator[None]:
    """Call `observer` just before each convolution that `enable()` serves or a GPU's fused region holds, on the thread
    that runs it."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
