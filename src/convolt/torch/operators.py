"""Calls as PyTorch operators, for whatever must see one: compiled and traced graphs, modes and tensor subclasses.

`convolt::call1` to `call3` have that many results. The call and its options travel as text, and its symbolic sizes
beside it. Going through PyTorch's dispatcher is slow, so ordinary tensors do not.
"""

import json
import math
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .. import problem, runtime, settings
from ..problem import ConvCall, GemmCall, Spec
from ..settings import Options
from . import standard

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


def exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def apply(call: Any, arrays: Sequence[Tensor | None]) -> Any:
    """Run `call` under the options in force, through the dispatcher."""
    if exporting_onnx():
        return standard.apply(call, arrays)
    _teach_flop_counters()
    operator = getattr(torch.ops.convolt, f"call{len(getattr(call, 'wanted', (None,)))}").default
    return operator(*_encoded(call), *arrays, *[None] * (SLOTS - len(arrays)))


def _kernel(run: Callable[[Any, Sequence[Any]], Any]) -> Callable[..., Any]:
    def kernel(text: str, sizes: Sequence[Any], *arrays: Tensor | None) -> Any:
        call, options = _decoded(text, sizes) if sizes else _remembered(text, ())
        with settings.using(options):
            return run(call, arrays[: len(call.operands)])

    return kernel


def _unknown(size: Any) -> bool:
    """Whether a size depends on data, as the batch of `x[mask]` does. Nothing can be decided from it."""
    return isinstance(size, torch.SymInt) and size.node.hint is None


def _example(value: Any) -> Any:
    """A call or a shape with a number for each traced size."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_example, value))
    return 2 if _unknown(value) else value.node.hint if isinstance(value, torch.SymInt) else value


def _shapes(call: Any, shapes: Sequence[Any]) -> list[Sequence[int]]:
    """Of a valid call's results, with no decision taken on a batch."""
    if isinstance(call, GemmCall):
        a, b = shapes[:2]
        return [(*torch.broadcast_shapes(a[:-2], b[:-2]), a[-1 if call.trans_a else -2], b[-2 if call.trans_b else -1])]
    if not isinstance(call, ConvCall):
        return [call.geometry(shapes[0])[1]]
    named: dict[str, Any] = {"input": shapes[0] or call.input_shape, "weight": shapes[1] or call.weight_shape}
    named["output"] = call.geometry(named["input"], named["weight"])[2]
    named["bias"] = (named["output"][-call.rank - 1],)
    return [named[want] for want in call.wanted]


def _shapes_only(call: Any, arrays: Sequence[Tensor | None]) -> Any:
    """With a size that depends on data, an example settles validity and layout. The real call is validated again."""
    shapes = [None if array is None else tuple(array.shape) for array in arrays]
    like = next(array for array in arrays if array is not None)
    unknown = any(_unknown(n) for shape in shapes for n in shape or ())
    known: Any = _example if unknown else lambda value: value
    specs = [
        None if a is None else Spec(known(a.shape), a.dtype, known(a.stride()), device=str(a.device)) for a in arrays
    ]
    found, results = known(call).resolve(specs).results, []
    for spec, shape in zip(found, _shapes(call, shapes) if unknown else [None] * len(found)):
        dtype = getattr(torch, spec.dtype)
        if shape is None:
            results.append(like.new_empty_strided(spec.shape, spec.strides, dtype=dtype))
        else:
            order = sorted(range(len(shape)), key=lambda i: -spec.strides[i])
            results.append(torch.empty_permuted(shape, order, dtype=dtype, device=like.device))
    return results[0] if len(results) == 1 else tuple(results)


def _flops(text: str, sizes: Sequence[Any], *arrays: Any, out_val: Any) -> int:
    """Two for each product, and none for bias, activation or copies: PyTorch's own way of counting."""
    call, _ = _decoded(text, sizes)
    if isinstance(call, GemmCall):
        return 2 * out_val.numel() * arrays[0].shape[-2 if call.trans_a else -1]
    if not isinstance(call, ConvCall):
        return 0
    input, weight, output = (None if array is None else array.shape for array in arrays[:3])
    windows = (
        (input or call.input_shape) if call.transposed else out_val.shape if call.wanted == ("output",) else output
    )
    passes = sum(want != "bias" for want in call.wanted)
    return 2 * passes * math.prod(windows or ()) * math.prod((weight or call.weight_shape or ())[1:])


def _teach_flop_counters() -> None:
    """A `FlopCounterMode` copies PyTorch's formulas when it is made, which may be before this module is loaded."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        counters = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
        for owner in module, *(counter for counter in counters if isinstance(counter, module.FlopCounterMode)):
            for count in 1, 2, 3:
                owner.flop_registry.setdefault(getattr(torch.ops.convolt, f"call{count}"), _flops)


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
    _teach_flop_counters()
