"""Calls as PyTorch operators, for whatever must see one: compiled and traced graphs, modes and tensor subclasses.

`convolt::call1` to `call3` have that many results. The call and its options travel as text, and its symbolic sizes
beside it. Going through PyTorch's dispatcher is slow, so ordinary tensors do not.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import problem, runtime, settings
from ..problem import Spec
from ..settings import Options

SLOTS = 5  # for operands
_library = torch.library.Library("convolt", "DEF")


def flattened(value: Any) -> Any:
    """A record as plain tuples, each headed by the name of its type."""
    if not isinstance(value, tuple):
        return value
    return (type(value).__name__ if hasattr(value, "_fields") else "", *[flattened(item) for item in value])


def rebuilt(value: Any) -> Any:
    """The inverse of `flattened`."""
    if not isinstance(value, tuple | list):
        return value
    kind, *items = map(rebuilt, value)
    return (Options if kind == "Options" else getattr(problem, kind))(*items) if kind else tuple(items)


def _encoded(call: Any) -> tuple[str, list[Any]]:
    sizes: list[Any] = []

    def symbolic(value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return bool(value) if isinstance(value, torch.SymBool) else float(value)
        sizes.append(value)
        return {"size": len(sizes) - 1}

    return json.dumps(flattened((call, settings.current())), default=symbolic), sizes


def _decoded(text: str, sizes: Sequence[Any]) -> tuple[Any, Options]:
    return rebuilt(json.loads(text, object_hook=lambda found: sizes[found["size"]]))


_remembered = lru_cache(maxsize=runtime.MOST_PROGRAMS)(_decoded)


def apply(call: Any, arrays: Sequence[Tensor | None]) -> Any:
    """Run `call` under the options in force, through the dispatcher."""
    operator = getattr(torch.ops.convolt, f"call{len(getattr(call, 'wanted', (None,)))}").default
    return operator(*_encoded(call), *arrays, *[None] * (SLOTS - len(arrays)))


def _kernel(run: Callable[[Any, Sequence[Any]], Any]) -> Callable[..., Any]:
    def kernel(text: str, sizes: Sequence[Any], *arrays: Tensor | None) -> Any:
        call, options = _decoded(text, sizes) if sizes else _remembered(text, ())
        with settings.using(options):
            return run(call, arrays[: len(call.operands)])

    return kernel


def _shapes_only(call: Any, arrays: Sequence[Tensor | None]) -> Any:
    specs = [None if a is None else Spec(a.shape, a.dtype, a.stride(), device=str(a.device)) for a in arrays]
    like = next(array for array in arrays if array is not None)
    results = tuple(
        like.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))
        for spec in call.resolve(specs).results
    )
    return results[0] if len(results) == 1 else results


def register(differentiable: Callable[[Any, Sequence[Any]], Any]) -> None:
    operands = ", ".join(f"Tensor? operand{i}" for i in range(SLOTS))
    for count in 1, 2, 3:
        name, results = f"call{count}", ", ".join(["Tensor"] * count)
        tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
        _library.define(f"{name}(str call, SymInt[] sizes, {operands}) -> ({results})", tags=tags)
        _library.impl(name, _kernel(differentiable), "Autograd")
        for device in "CPU", "CUDA":
            _library.impl(name, _kernel(runtime.run), device)
        torch.library.register_fake(f"convolt::{name}", _kernel(_shapes_only), lib=_library)
