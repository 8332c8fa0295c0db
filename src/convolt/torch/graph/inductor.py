"""Gives `torch.compile` the same pass. Regions become operators, and Inductor compiles what lies between them.

The pass runs on Dynamo's graph before Inductor is called. So it leaves Inductor's own hooks to the user, is part of
what Inductor's caches are keyed on, and never enters an exported model, which could not call Python.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from . import region as regions
from .examples import example, gradient_order, is_written_later, memories, size_symbols, tensors_of
from .partition import Cut, partition
from .region import LIBRARY, Region, laid_out, run_backward
from .report import Report
from .translation import KINDS

_library = torch.library.Library("convolt", "FRAGMENT")
# The memory that a forward call keeps for its backward is not among its results, where CUDA graphs would look for it.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class _Result(NamedTuple):
    """One that `escapes` may be changed in place, by the graph or the user. Its gradient reaches the `sources`."""

    shape: list[Any]
    dtype: torch.dtype
    differentiable: bool
    escapes: bool
    sources: list[int]


class _Entry(NamedTuple):
    """An operator's `sizes` are the region's own, and then the values of the `symbols` in the results' shapes."""

    region: Region
    symbols: list[Any]
    results: list[_Result]

    def own(self, sizes: Sequence[int]) -> Sequence[int]:
        return sizes[: len(sizes) - len(self.symbols)]


_entries: dict[str, _Entry] = {}


def _forward(key: str, plain: list[Tensor], tracked: list[Tensor], sizes: list[int], needs: list[bool]) -> Any:
    """The results, and a token whose storage carries what the backward pass needs: how much depends on the sizes."""
    entry, arrays = _entries[key], list(plain)
    for i, tensor in zip(sorted(entry.region.tracked), tracked):
        arrays.insert(i, tensor)
    compiled, addresses = entry.region.prepared(arrays, entry.own(sizes), tuple(needs))
    token = arrays[0].new_empty(1, dtype=torch.uint8)
    token.untyped_storage().options = entry.region.options()  # type: ignore[attr-defined]
    if compiled is None:
        return *(result.clone() for result in entry.region.unfused([*arrays, *entry.own(sizes)])), token
    made = compiled.forward(LIBRARY, arrays[0], list(arrays), addresses)
    if any(needs):  # autograd saves the operands and the results that stay inside, so that Inductor leaves them alone
        count, end = len(arrays), len(arrays) + len(entry.results)
        kept = {i: made[i - count] for i in compiled.saved if i >= end}
        for i, result in enumerate(entry.results, count):
            if result.escapes and i in compiled.saved:
                kept[i] = made[i - count].clone()
        token.untyped_storage().kept = compiled, kept  # type: ignore[attr-defined]
    return *made[: len(entry.results)], token


def _fake_forward(key: str, plain: list[Tensor], tracked: list[Tensor], sizes: list[Any], needs: list[bool]) -> Any:
    region, symbols, results = _entries[key]
    known = dict(zip(symbols, sizes[len(sizes) - len(symbols) :]))

    def size(n: Any) -> Any:
        return n if isinstance(n, int) else sympy_interp(PythonReferenceAnalysis, known, n)

    made = [
        torch.empty_permuted(list(map(size, result.shape)), order, dtype=result.dtype, device=plain[0].device)
        for result, order in zip(results, region.orders)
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
    key: str,
    token: Tensor,
    seen: list[Tensor],
    given: list[Tensor],
    present: list[bool],
    sizes: list[int],
    needs: list[bool],
) -> list[Tensor]:
    """`seen` are the operands and the results. `given` are the gradients of those results that are `present`."""
    entry, storage, rest = _entries[key], token.untyped_storage(), iter(given)
    region, seeds = entry.region, [next(rest) if there else None for there in present]
    compiled, kept = getattr(storage, "kept", (None, None))
    if compiled is None or kept is None:  # it ran unfused, or a hook has moved the token
        leaves = [x.detach().requires_grad_(need) for x, need in zip(seen, needs)]
        with _autograd_allowed():
            found = region.unfused_gradients(
                leaves, entry.own(sizes), seeds, getattr(storage, "options", region.options())
            )
        found = {i: laid_out(dx, gradient_order(seen[i])).clone() for i, dx in found.items() if dx is not None}
    else:
        saved = [kept[i] if i in kept else seen[i] for i in compiled.saved]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del storage.kept, kept  # type: ignore[attr-defined]
        found = run_backward(compiled, saved, [dy if has else None for dy, has in zip(seeds, compiled.differentiable)])
    return [found[i] if i in found else _blank_gradient(seen[i]).zero_() for i, need in enumerate(needs) if need]


def _blank_gradient(x: Tensor) -> Tensor:
    return torch.empty_permuted(x.shape, gradient_order(x), dtype=x.dtype, device=x.device)


def _fake_backward(key: str, token: Tensor, seen: list[Tensor], *others: Any) -> list[Tensor]:
    return [_blank_gradient(array) for array, need in zip(seen, others[-1]) if need]


_library.define(
    "region_backward(str key, Tensor token, Tensor[] seen, Tensor[] given, bool[] present, SymInt[] sizes, "
    "bool[] needs) -> Tensor[]",
    tags=_TAGS,
)
_library.impl("region_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("convolt::region_backward", _fake_backward, lib=_library)


def _called(key: str, sizes: Sequence[Any], arrays: Sequence[Tensor], needs: Sequence[bool]) -> Any:
    region = _entries[key].region
    plain = [array for i, array in enumerate(arrays) if i not in region.tracked]
    tracked = [arrays[i] for i in sorted(region.tracked)]
    return _forward_operator(len(region.orders), any(needs))(key, plain, tracked, list(sizes), list(needs))


class _Function(torch.autograd.Function):
    """AOTAutograd traces through this, and is left with the two operators."""

    @staticmethod
    def forward(ctx: Any, key: str, sizes: Sequence[Any], *arrays: Tensor) -> Any:
        region, _, described = _entries[key]
        ctx.key, ctx.sizes = key, sizes
        *results, token = _called(key, sizes, arrays, ctx.needs_input_grad[2:])
        ctx.save_for_backward(
            token,
            *(token if i in region.tracked else array for i, array in enumerate(arrays)),
            *(token if about.escapes else result for result, about in zip(results, described)),
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result, about in zip(results, described) if not about.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        token, *seen = ctx.saved_tensors
        given, present = [dy for dy in seeds if dy is not None], [dy is not None for dy in seeds]
        reached = {i for result, there in zip(_entries[ctx.key].results, present) if there for i in result.sources}
        needs = [need and i in reached for i, need in enumerate(ctx.needs_input_grad[2:])]
        found = iter(torch.ops.convolt.region_backward(ctx.key, token, seen, given, present, list(ctx.sizes), needs))
        return None, None, *(next(found) if need else None for need in needs)


def call_region(key: str, sizes: Sequence[Any], *arrays: Tensor) -> Any:
    entry = _entries[key]
    if regions.target_for(arrays[0].device) is None:  # Inductor then compiles all but the convolutions
        return entry.region.unfused([*arrays, *entry.own(sizes)])
    if torch.is_grad_enabled() and any(array.requires_grad for array in arrays):
        copies = (x.clone() if i in entry.region.overwritten else x for i, x in enumerate(arrays))
        return _Function.apply(key, sizes, *copies)
    return _called(key, sizes, arrays, [False] * len(arrays))[:-1]


def _results(cut: Cut, operands: Sequence[fx.Node]) -> list[_Result]:
    behind = {node: {i} for i, node in enumerate(operands)}
    for node in cut.nodes:
        if any(tensor.requires_grad for tensor in tensors_of(node)):
            behind[node] = set().union(*(behind.get(source, ()) for source in node.all_input_nodes))
    returned = set().union(*map(memories, cut.nodes[0].graph.output_node().all_input_nodes))
    return [
        _Result(
            [n if isinstance(n, int) else n.node.expr for n in example(node).shape],
            example(node).dtype,
            example(node).requires_grad,
            bool(memories(node) & returned) or is_written_later(node, cut.nodes[-1].next),
            sorted(behind.get(node, ())),
        )
        for node in cut.outputs
    ]


def _replace(changes: Mapping[str, Any], report: Report, cut: Cut) -> fx.Node:
    report.add(cut)
    graph, region, nodes = cut.nodes[0].graph, Region(cut, changes, guarded=False), Region.arguments(cut)
    operands, symbols = nodes[: region.count], size_symbols(graph)
    entry = _Entry(region, list(symbols), _results(cut, operands))
    # The key names all that the region does, since it stands for the region in PyTorch's caches on disk.
    dtypes = [example(node).dtype for node in operands], [node.meta.get("dtype") for node in region.graph.nodes]
    served = regions.target_for(example(operands[0]).device) is not None or region.options()
    text = repr(
        (str(region.graph), dtypes, region.orders, region.autocast, region.overwritten, entry[1:], changes, served)
    )
    key = hashlib.sha256(text.encode() + Path(__file__).read_bytes()).hexdigest()[:24]
    _entries.setdefault(key, entry)
    for recorded in False, True:  # a graph from those caches is not traced, and calls the operator straight away
        _forward_operator(len(entry.results), recorded)
    call = graph.call_function(call_region, (key, [*nodes[region.count :], *symbols.values()], *operands))
    call.meta.update(is_wrapped=True, user_cache_hash=key)  # or AOTAutograd would not cache a graph that holds it
    return call


def _convolutions(nodes: Any) -> list[fx.Node]:
    return [node for node in nodes if KINDS.get(node.target) == "convolution"]


def gains(module: fx.GraphModule) -> bool:
    """Whether the graph convolves on a device for which regions are compiled."""
    return any(regions.target_for(y.device) for node in _convolutions(module.graph.nodes) for y in tensors_of(node))


def rewrite(module: fx.GraphModule, changes: Mapping[str, Any]) -> Report:
    report = Report(module.graph)
    partition(module.graph, partial(_replace, changes, report), report.leave_out, for_inductor=True)
    module.recompile()
    return report
