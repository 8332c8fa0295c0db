"""Which layers `enable()` hands back to PyTorch: those whose kernels cannot be checked, and on a GPU that the planner
has not been measured on, those that PyTorch's deterministic kernel runs faster."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import convolt

from ..arrays import torch as tensors
from ..errors import UncheckedError
from ..runtime import Program, choices, tuning
from ..runtime.choices import OURS, SIDES, THEIRS

LIBRARY: Any = tensors
FASTER, UNCHECKED = "faster", "unchecked"
_switching = threading.RLock()  # autograd has a thread for each GPU, and cuDNN's switches are the process's


class HandedBack(NamedTuple):
    """What the cache holds in place of a `program` that does not run."""

    program: Program
    why: str


def repeatable_forward(original: Callable[..., Any], arguments: Sequence[Any], cudnn: bool, tf32: bool) -> Any:
    return original(*arguments, False, True, cudnn, tf32)  # not `benchmark`, but `deterministic`


def repeatable_backward(original: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with _switching:  # the backward operator has no such arguments
        benchmark, repeatable = torch._C._get_cudnn_benchmark(), torch._C._get_cudnn_deterministic()
        torch._C._set_cudnn_benchmark(False)
        torch._C._set_cudnn_deterministic(True)
        try:
            return original(*arguments)
        finally:
            torch._C._set_cudnn_benchmark(benchmark)
            torch._C._set_cudnn_deterministic(repeatable)


def deterministic(program: Program, original: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """PyTorch's result, by a kernel that is not chosen by timing and uses no atomics."""
    call: Any = program.call
    if call.wanted != ("output",):
        return repeatable_backward(original, arguments)
    cudnn, tf32 = arguments[11:]
    return repeatable_forward(original, arguments[:9], cudnn, tf32 and program.options.precision == "fast")


def versions() -> tuple[Any, ...]:
    """Of both sides of a race."""
    return convolt.__version__, str(torch.__version__), torch._C._get_cudnn_enabled() and torch.backends.cudnn.version()


def _as_precise(program: Program, like: Tensor) -> bool:
    """PyTorch is no substitute where it would use TF32 and we were told not to."""
    theirs = tensors.precision(like, gemm=not torch._C._get_cudnn_enabled())
    return program.options.precision == "fast" or theirs == "full"


def _class_of(program: Program) -> tuple[Any, ...]:
    """Layers that differ only in batch and spatial sizes, within the same powers of two; and whose kernels race."""
    call: Any = program.call
    input, weight = (
        spec.shape if spec else shape for spec, shape in zip(program.specs, (call.input_shape, call.weight_shape))
    )
    layer = call._replace(input_shape=tuple((n - 1).bit_length() for n in (input[0], *input[2:])), weight_shape=weight)
    layouts = [spec and (spec.dtype, spec.strides[1:2] == (1,)) for spec in program.specs]
    return layer, layouts, program.options, *versions()


def settled(program: Program, like: Tensor, addresses: list[int], theirs: Callable[[], Any]) -> tuple[str, bool]:
    """Why PyTorch should serve the call, if it should; and whether that holds for later calls too.

    It does not in a CUDA graph's capture, where nothing can be timed. A program that stays ours is ready to run.
    """
    backend, device = program.backend, program.device
    substitute = not program.staged and _as_precise(program, like)
    bounded = program.options.workspace_limit is not None  # which PyTorch would not obey
    races = substitute and not bounded and hasattr(backend, "unmeasured") and backend.unmeasured(device)
    question = _class_of(program) if races else None
    winner = choices.find(device, question, SIDES) if races else OURS
    if winner == THEIRS:
        return FASTER, True
    try:
        program.vet(insist=substitute)
        if program.options.tune:
            tuning.tune(program, LIBRARY, like, addresses)
    except UncheckedError as error:
        if not substitute:
            raise
        warnings.warn(f"convolt: {error}; PyTorch's kernel runs instead.", RuntimeWarning, stacklevel=1)
        return UNCHECKED, True
    if winner is None:
        if tensors.capturing(like):
            return "", False
        runs: dict[str, Any] = {OURS: partial(tuning.repeat, program, LIBRARY, like, addresses), THEIRS: theirs}
        try:
            winner = tuning.fastest(backend, device, tensors.stream(like), runs)
        except RuntimeError:  # cuDNN lacks the room or a deterministic kernel; an error of ours comes again later
            winner = None
        winner = winner and choices.save(device, question, SIDES, winner)
    return FASTER if winner == THEIRS else "", True
