"""A call over an extra axis, for `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..problem import GemmCall

Apply = Callable[[Any, Sequence[Any]], Any]


def _as_batch_axis(apply: Apply, call: GemmCall, arrays: Sequence[Any], mapped: Sequence[bool]) -> Tensor:
    rank = max(array.ndim - extra for array, extra in zip(arrays[:2], mapped))
    return apply(call, [a[:, *[None] * (rank + 1 - a.ndim)] if extra else a for a, extra in zip(arrays, mapped)])


def _as_larger_batch(apply: Apply, call: Any, arrays: Sequence[Any], which: int) -> Tensor:
    array = arrays[which]
    inner = 2 if call.name == "col2im" else len(call.stride) + 1  # the axes of one sample
    batch = array.shape[:-inner]
    if len(batch) not in (1, 2):
        return apply(call, [a[0] if i == which else a for i, a in enumerate(arrays)])  # raises the usual error
    if getattr(call, "input_shape", None):
        call = call._replace(input_shape=(batch.numel(), *call.input_shape[-inner:]))
    merged = [a.flatten(0, -inner - 1) if i == which else a for i, a in enumerate(arrays)]
    return apply(call, merged).unflatten(0, batch)


def mapped_call(apply: Apply, call: Any, size: int, arrays: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """The results, with the mapped axis first. It joins the batch where it can; otherwise there is a loop."""
    mapped = [axis is not None for axis in axes]
    arrays = [array if axis is None else array.movedim(axis, 0) for array, axis in zip(arrays, axes)]
    if isinstance(call, GemmCall):
        if any(mapped[:2]) and not mapped[3]:
            return _as_batch_axis(apply, call, arrays, mapped)
    elif sum(mapped) == 1:
        wanted = getattr(call, "wanted", ("output",))
        no_residual = len(arrays) == 1 or arrays[4] is None
        if (wanted, mapped.index(True)) in ((("output",), 0), (("input",), 2)) and no_residual:
            return _as_larger_batch(apply, call, arrays, mapped.index(True))
    results = [apply(call, [a[i] if extra else a for a, extra in zip(arrays, mapped)]) for i in range(size)]
    return tuple(map(torch.stack, zip(*results))) if isinstance(results[0], tuple) else torch.stack(results)
