"""Gives `torch.compile` the same pass. Regions become operators, and Inductor compiles what lies between them.

The pass runs on Dynamo's graph before Inductor is called. So it leaves Inductor's own hooks to the user, is part of
what Inductor's caches are keyed on, and never enters an exported model, which could not call Python.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .examples import example, size_symbols
from .partition import Cut, partition
from .region import LIBRARY, Region, autocast_state, gradient_order, laid_out, run_backward
from .report import Report

_library = torch.library.Library("convolt", "FRAGMENT")
# The memory that a forward call keeps for its backward is not among its results, where CUDA graphs would look for it.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class _Entry(NamedTuple):
    """A region, and the symbolic shape and the type of each of its results."""

    region: Region
    symbols: list[Any]
    results: list[tuple[list[Any], torch.dtype]]


_entries: dict[str, _Entry] = {}


def _merged(region: Region, plain: Sequence[Tensor], tracked: Sequence[Tensor]) -> list[Tensor]:
    arrays = list(plain)
    for i, tensor in sorted(zip(region.tracked, tracked), key=lambda pair: pair[0]):
        arrays.insert(i, tensor)
    return arrays


def _forward(key: str, plain: list[Tensor], tracked: list[Tensor], sizes: list[int], needs: list[bool]) -> Any:
    """The results, and a token whose storage carries what the backward pass needs: how much depends on the sizes."""
    region = _entries[key].region
    arrays, sizes = _merged(region, plain, tracked), sizes[: len(sizes) - len(_entries[key].symbols)]
    compiled, addresses = region.prepared(arrays, sizes, tuple(needs))
    token = arrays[0].new_empty(1, dtype=torch.uint8)
    if compiled is None:
        with torch.autocast(*region.autocast):
            results = region.unfused([*arrays, *sizes])
        return *(result.clone() for result in results), token
    made = compiled.forward(LIBRARY, arrays[0], list(arrays), addresses)
    if any(needs):
        first = len(arrays) + len(region.orders)  # operands and results are saved by autograd, which guards them
        token.untyped_storage().kept = compiled, {i: made[i - len(arrays)] for i in compiled.saved if i >= first}  # type: ignore[attr-defined]
    return *made[: len(region.orders)], token


def _fake_forward(key: str, plain: list[Tensor], tracked: list[Tensor], sizes: list[Any], needs: list[bool]) -> Any:
    region, symbols, results = _entries[key]
    known = dict(zip(symbols, sizes[len(sizes) - len(symbols) :]))

    def size(n: Any) -> Any:
        return n if isinstance(n, int) else sympy_interp(PythonReferenceAnalysis, known, n)

    device = plain[0].device
    made = [
        torch.empty_permuted(list(map(size, shape)), order, dtype=dtype, device=device)
        for (shape, dtype), order in zip(results, region.orders)
    ]
    return *made, plain[0].new_empty(1, dtype=torch.uint8)


@cache
def _forward_operator(results: int, recorded: bool) -> Any:
    """An operator that writes to its arguments cannot return a list, so there is one for each number of results."""
    name = f"region{'_recorded' * recorded}_{results}"
    arguments = "str key, Tensor[] plain, Tensor(a!)[] tracked, SymInt[] sizes, bool[] needs"
    _library.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * (results + 1))})", tags=_TAGS * recorded)
    _library.impl(name, _forward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"convolt::{name}", _fake_forward, lib=_library)
    return getattr(torch.ops.convolt, name).default


def _autograd_allowed() -> Any:
    """An operator's kernel runs with autograd and autocast shut out."""
    included = torch._C._dispatch_tls_local_include_set()
    return torch._C._ForceDispatchKeyGuard(included, torch._C.DispatchKeySet(torch.DispatchKey.Undefined))


def _backward(
    key: str, token: Tensor, seen: list[Tensor], given: list[Tensor], sizes: list[int], needs: list[bool]
) -> list[Tensor]:
    """`seen` are the operands and the results."""
    region, symbols, _ = _entries[key]
    arrays, storage = seen[: region.count], token.untyped_storage()
    compiled, kept = getattr(storage, "kept", None) or (None, None)
    if compiled is None or kept is None:  # it ran unfused, or a hook has moved the token
        leaves = [None if i in region.tracked else x.detach().requires_grad_(needs[i]) for i, x in enumerate(arrays)]
        with _autograd_allowed():
            found = region.unfused_gradients(leaves, sizes[: len(sizes) - len(symbols)], given)
        found = {i: laid_out(dx, gradient_order(arrays[i])).clone() for i, dx in found.items() if dx is not None}
    else:
        saved = [seen[i] if i < len(seen) else kept[i] for i in compiled.saved]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            kept.clear()
        found = run_backward(
            compiled, saved, [g if wanted else None for g, wanted in zip(given, compiled.differentiable)]
        )
    blanks = _fake_backward(
        key, token, seen, given, sizes, [need and found.get(i) is None for i, need in enumerate(needs)]
    )
    zeros = (blank.zero_() for blank in blanks)
    return [next(zeros) if found.get(i) is None else found[i] for i, need in enumerate(needs) if need]


def _fake_backward(
    key: str, token: Tensor, seen: list[Tensor], given: list[Tensor], sizes: list[int], needs: list[bool]
) -> list[Tensor]:
    wanted = (array for array, need in zip(seen, needs) if need)
    return [torch.empty_permuted(x.shape, gradient_order(x), dtype=x.dtype, device=x.device) for x in wanted]


_library.define(
    "region_backward(str key, Tensor token, Tensor[] seen, Tensor[] given, SymInt[] sizes, bool[] needs) -> Tensor[]",
    tags=_TAGS,
)
_library.impl("region_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("convolt::region_backward", _fake_backward, lib=_library)


def _called(key: str, sizes: Sequence[Any], arrays: Sequence[Tensor], needs: Sequence[bool]) -> Any:
    region = _entries[key].region
    plain = [array for i, array in enumerate(arrays) if i not in region.tracked]
    tracked = [arrays[i] for i in region.tracked]
    return _forward_operator(len(region.orders), any(needs))(key, plain, tracked, list(sizes), list(needs))


class _Function(torch.autograd.Function):
    """AOTAutograd traces through this, and is left with the two operators."""

    @staticmethod
    def forward(ctx: Any, key: str, sizes: Sequence[Any], *arrays: Tensor) -> Any:
        ctx.key, ctx.sizes, ctx.needs = key, sizes, list(ctx.needs_input_grad[2:])
        *results, token = _called(key, sizes, arrays, ctx.needs)
        tracked = _entries[key].region.tracked
        ctx.save_for_backward(token, *(token if i in tracked else array for i, array in enumerate(arrays)), *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        token, *seen = ctx.saved_tensors
        found = iter(torch.ops.convolt.region_backward(ctx.key, token, seen, list(given), list(ctx.sizes), ctx.needs))
        return None, None, *(next(found) if need else None for need in ctx.needs)


def call_region(key: str, sizes: Sequence[Any], *arrays: Tensor) -> Any:
    _entries[key].region.autocast = autocast_state(arrays[0])
    if torch.is_grad_enabled() and any(array.requires_grad for array in arrays):
        return _Function.apply(key, sizes, *arrays)
    return _called(key, sizes, arrays, [False] * len(arrays))[:-1]


def _replace(changes: Mapping[str, Any], report: Report, cut: Cut) -> fx.Node:
    report.add(cut)
    graph, region, nodes = cut.nodes[0].graph, Region(cut, changes, guarded=False), Region.arguments(cut)
    symbols = size_symbols(graph)
    results = [
        ([n if isinstance(n, int) else n.node.expr for n in example(node).shape], example(node).dtype)
        for node in cut.outputs
    ]
    dtypes = [node.meta.get("dtype") for node in region.graph.nodes]
    text = repr((str(region.graph), dtypes, region.orders, results, list(symbols), changes))
    key = hashlib.sha256(text.encode()).hexdigest()[:24]
    _entries.setdefault(key, _Entry(region, list(symbols), results))
    return graph.call_function(call_region, (key, [*nodes[region.count :], *symbols.values()], *nodes[: region.count]))


def rewrite(module: fx.GraphModule, changes: Mapping[str, Any]) -> Report:
    report = Report(module.graph)
    partition(module.graph, partial(_replace, changes, report), report.leave_out)
    module.recompile()
    return report
