"""`stream`: a convolution over chunks along the first spatial axis."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from . import autodiff, convolution, runtime
from .arrays import Library, library_of
from .caches import keep
from .convolution import Array
from .errors import ArgumentError, ArgumentTypeError
from .plans import Plan
from .problem import ConvCall, Spec
from .problem.arguments import flag
from .problem.sliding import Slide, Track, resized, with_axes
from .problem.stream_call import StreamCall
from .problem.views import Shape

MOST_PLANS = 16  # of one stream; if it is frozen, each holds packed weights


def stream(
    function: Callable[..., Array], weight: Array, bias: Array | None = None, *, frozen: bool = False, **arguments: Any
) -> "Stream":
    """`function(input, weight, bias, **arguments)` for an input that arrives in chunks along its first spatial axis.

    Call the result with each chunk and then call its `flush()`: the pieces, joined, equal the one-shot result.
    Each step reads the weight and bias as they are then. A `frozen` stream copies them now, and packs them only once.
    """
    if getattr(function, "__module__", None) != convolution.__name__:
        raise ArgumentTypeError(f"stream: function must be a convolution, such as convolt.conv1d, got {function!r}")
    if "residual" in arguments:
        raise ArgumentTypeError("stream: give the residual with each chunk, as s(chunk, residual)")
    call = function(Spec(()), None, **arguments).call
    shape = getattr(weight, "shape", ())
    if len(shape) != call.rank + 2 or 0 in shape:
        got = f"shape {tuple(shape)}" if shape else type(weight).__name__
        raise ArgumentError(f"stream: weight must be an array of {call.rank + 2} axes, none of size 0, got {got}")
    if call.scaled or "float8" in str(getattr(weight, "dtype", "")):
        raise ArgumentTypeError("stream: float8, with its scale and out_dtype, is not served")
    if frozen := flag("stream", "frozen", frozen):
        weight, bias = _copied("weight", weight), _copied("bias", bias)
    return Stream(call, weight, bias, frozen)


def _copied(name: str, array: Array | None) -> Array | None:
    return None if array is None else library_of("stream", name, array).copy(array)


def _namespace(array: Array) -> Any:
    """Where `concatenate` and `zeros_like` are for this array. NumPy's also serve CuPy."""
    if hasattr(array, "is_cuda"):
        return sys.modules["torch"]
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else np


class Stream:
    """The state between chunks: the last few inputs, and where the next output lies among them.

    Normally the history is one buffer that the kernels update in place, so that a CUDA graph can replay a step.
    Once a framework has to see a step, to differentiate or compile it, the history and the chunk are concatenated
    by that framework for the rest of the sequence.
    """

    def __init__(self, call: ConvCall, weight: Array, bias: Array | None, frozen: bool = False) -> None:
        self._call, self._weight, self._bias, self._frozen = call, weight, bias, frozen
        self._track = Track.of(call, int(weight.shape[2]))
        self._plans: dict[Hashable, tuple[Plan, Shape]] = {}
        self._captured: dict[int, Any] = {}  # of all its plans
        self._buffer: tuple[Hashable, Array] = None, None
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle carries on from here with a history of its own, which gradients do not cross."""
        history: Array = _copied("the history", self._history)
        if history is not None and self._in_place:
            self._cut(history, self._held, None)[...] = 0  # this room may never have been written
        kept = {name: value for name, value in vars(self).items() if name not in ("_plans", "_captured", "_buffer")}
        return kept | {"_history": history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_frozen": False, "_plans": {}, "_captured": {}, "_buffer": (None, None)} | state)

    def reset(self) -> None:
        """Forget the history; the next chunk starts a new sequence."""
        self._history: Array = None
        self._held, self._start, self._in_place = 0, self._track.origin, True

    def __call__(self, chunk: Array, residual: Array | None = None) -> Array:
        """The outputs that this chunk completes, which may be none. `residual` broadcasts to them."""
        rank, shape = self._call.rank, tuple(getattr(chunk, "shape", ()))
        if len(shape) not in (rank + 1, rank + 2):
            got = f"shape {shape}" if shape else type(chunk).__name__
            raise ArgumentError(f"stream: a chunk must be an array of {rank + 2} axes, or {rank + 1}, got {got}")
        if self._history is not None and shape != (expected := resized(self._history.shape, rank, shape[-rank])):
            raise ArgumentError(f"stream: a chunk has shape {shape}, expected {expected} like those before it")
        slide = self._track.slide(self._held, self._start, shape[-rank])
        result = self._step(slide, chunk, residual)
        self._held, self._start = self._track.following(slide)
        return result

    def flush(self, residual: Array | None = None) -> Array:
        """The outputs that were waiting for the end of the input. The stream is then reset."""
        if self._history is None:
            raise ArgumentError("stream: flush() needs at least one chunk before it, got none")
        slide, last = self._track.final(self._held, self._start), self._held - 1
        namespace, mode = _namespace(self._history), self._track.mode
        sources = [last - 1 - i if mode == "reflect" else last for i in range(slide.length)]
        frames = [self._cut(self._history, i, i + 1) for i in sources] or [self._cut(self._history, 0, 0)]
        padding = namespace.concatenate(frames, -self._call.rank)
        result = self._step(slide, namespace.zeros_like(padding) if mode == "zeros" else padding, residual)
        self.reset()
        return result

    def _cut(self, array: Array, start: int, stop: int | None) -> Array:
        return array[(..., slice(start, stop), *[slice(None)] * (self._call.rank - 1))]

    def _whole(self, slide: Slide, shape: Shape) -> tuple[ConvCall | None, Shape]:
        """The convolution that makes a step's outputs of the inputs that they read, and the outputs' shape."""
        call, track = self._call, self._track
        (first, *others), _, output = call.geometry(resized(shape, call.rank, track.ample), tuple(self._weight.shape))
        if slide.outputs == 0:
            return None, resized(output, call.rank, 0)
        begin, stop = track.inputs(slide.start, slide.outputs, slide.held + slide.length)
        first = track.axis(first, slide.start, slide.outputs, begin, stop)
        return with_axes(call, (first, *others)), resized(output, call.rank, slide.outputs)

    def _step(self, slide: Slide, chunk: Array, residual: Array | None) -> Array:
        operands = chunk, self._weight, None, self._bias, residual
        concrete = autodiff.concrete(self._call, operands) if self._in_place else None
        if concrete is not None:
            return self._step_in_place(slide, *concrete)
        whole, shape = self._whole(slide, tuple(chunk.shape))
        pieces = [chunk] if self._history is None else [self._cut(self._history, 0, slide.held), chunk]
        joined = _namespace(chunk).concatenate(pieces, -self._call.rank)
        if whole is None:
            result = self._cut(joined, 0, 0).reshape(shape)
        else:
            begin, stop = self._track.inputs(slide.start, slide.outputs, slide.held + slide.length)
            result = autodiff.apply(whole, (self._cut(joined, begin, stop), *operands[1:]))
        self._history, self._in_place = self._cut(joined, slide.drop, None), False
        return result

    def _step_in_place(self, slide: Slide, chunk: Array, weight: Array, _: Any, bias: Array, residual: Array) -> Array:
        library, _ = runtime.library_for(self._call, (chunk, weight, None, bias, residual))
        history = self._begin(library, chunk, weight, bias) if self._history is None else self._history
        options = runtime.effective(self._call, library, chunk)
        key = slide, chunk.dtype, getattr(residual, "shape", None), options
        constants = {"weight": weight, "bias": bias}
        if key not in self._plans:
            whole, shape = self._whole(slide, tuple(chunk.shape))
            arrays = (chunk, weight, history, bias, residual) if whole else (chunk, None, history, None, None)
            specs = [None if array is None else library.spec(library.plain(array)) for array in arrays]
            options = options._replace(frozen=self._frozen)
            program = runtime.Program(StreamCall(whole, self._call.rank, self._track, slide), specs, options)
            plan = Plan(program, {name: a for name, a in constants.items() if a is not None and whole and self._frozen})
            plan.captured = self._captured
            keep(self._plans, MOST_PLANS, key, (plan, shape))
        plan, shape = self._plans[key]
        given = (chunk, history, residual) if self._frozen else (chunk, weight, history, bias, residual)
        result = plan(*given) if slide.outputs else plan(chunk, history).reshape(shape)
        self._history = history
        return result

    def _begin(self, library: Library, chunk: Array, weight: Array, bias: Array | None) -> Array:
        """Check a sequence's first chunk against the weights, and find the buffer for its history."""
        first, *others = (None if a is None else library.spec(library.plain(a)) for a in (chunk, weight, None, bias))
        assert first is not None
        rank, track = self._call.rank, self._track
        self._call.resolve(
            [Spec(resized(first.shape, rank, track.ample), first.dtype, device=first.device), *others, None]
        )
        self._call = self._call._replace(channels_last=(last := self._call.results_last([first, *others])))
        spec = self._call.dense(resized(first.shape, rank, track.capacity), first.dtype, last)
        if self._buffer[0] != (spec, first.device):
            self._buffer = (spec, first.device), library.empty(spec, chunk)[0]
            self._plans.clear()
        return self._buffer[1]
