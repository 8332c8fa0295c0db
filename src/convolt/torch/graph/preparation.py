"""Rewrites that change no result, but let regions grow: what needs only a tensor's shape stops needing the tensor."""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import checkpoint

from .examples import example, share_memory, size_symbols

# The rank of a batch, for those that drop whole channels.
DROPOUTS = {F.dropout: None, F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
_MAKERS = {f"new_{name}": getattr(torch, name) for name in ("empty", "zeros", "ones", "full")}


def with_checkpoints(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The graphs of checkpointed functions, and then the module's own. Dynamo leaves checkpointing to a compiler that
    follows it; run as it is, its operator saves everything or draws other random numbers the second time."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            part: Any = module.get_submodule(node.args[0].target)
            yield from with_checkpoints(part)
            state = [i for i, argument in enumerate(node.args[1:]) if _is_state(argument)]
            function = _checkpointer(state, dict(node.kwargs), part.meta.get("_checkpoint_context_fn"))
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_function(function, node.args), propagate_meta=True)
            module.graph.erase_node(node)
    yield module


def _is_state(node: fx.Node) -> bool:
    tensor = example(node)
    buffer = node.op == "placeholder" and isinstance(tensor, torch.Tensor) and tensor.ndim < 2
    return isinstance(tensor, torch.nn.Parameter) or (buffer and not tensor.requires_grad)


def _checkpointer(state: list[int], settings: dict[str, Any], context: Any) -> Callable[..., Any]:
    """Dynamo has made arguments of the parameters and buffers, where `checkpoint` would forbid changing them."""
    settings |= {"context_fn": context} if context else {}

    def checkpointed(part: fx.GraphModule, *arguments: Any) -> Any:
        held = {i: arguments[i] for i in state}

        def function(*given: Any) -> Any:
            return part.forward(*(held.get(i, argument) for i, argument in enumerate(given)))

        return checkpoint(function, *(None if i in held else x for i, x in enumerate(arguments)), **settings)

    return checkpointed


def _added(graph: fx.Graph, value: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(function, args, kwargs)
    node.meta["example_value"] = value
    return node


def _separate_dropout(node: fx.Node) -> None:
    """Channels are dropped from ones, which takes the same random numbers, and the tensor is multiplied by those."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    source, p, training, in_place = bound.args
    graph, x = node.graph, example(source)
    if not (p and training):
        share_memory(node, source)  # it returns its input
    elif DROPOUTS[node.target] == x.ndim:  # type: ignore[index]
        sizes = [n if isinstance(n, int) else graph.call_method("size", (source, i)) for i, n in enumerate(x.shape[:2])]
        for size, n in zip(sizes, x.shape):
            if isinstance(size, fx.Node):
                size.meta["example_value"] = n
        rest = [1] * (x.ndim - 2)
        with x.fake_mode:
            values = [torch.ones([*x.shape[:2], *rest], dtype=x.dtype, device=x.device) for _ in range(2)]
        ones = _added(graph, values[0], torch.ones, [*sizes, *rest], dtype=x.dtype, device=x.device)
        mask = _added(graph, values[1], node.target, ones, p)  # type: ignore[arg-type]
        product = graph.call_function(operator.imul if in_place else operator.mul, (source, mask))
        node.replace_all_uses_with(product, propagate_meta=True)
        graph.erase_node(node)


def _make_without(node: fx.Node) -> None:
    """`x.new_empty(...)`, as in stochastic depth, takes only a type and a device from `x`."""
    made = example(node)
    if isinstance(made, torch._subclasses.FakeTensor):
        named = {**node.kwargs, "dtype": made.dtype, "device": made.device}
        node.replace_all_uses_with(_added(node.graph, made, _MAKERS[str(node.target)], *node.args[1:], **named))
        node.graph.erase_node(node)


def _detach_sizes(graph: fx.Graph) -> None:
    """Compute sizes from the placeholders, so that asking for a tensor's size does not need the tensor."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {symbol: fx.Proxy(node, tracer) for symbol, node in size_symbols(graph).items()}

    def computed(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if expression.is_number:
            return int(expression)
        found = sympy_interp(PythonReferenceAnalysis, symbols, expression).node
        found.meta.setdefault("example_value", size)
        return found

    for node in list(graph.nodes):
        found = example(node)
        sizes = list(found) if isinstance(found, torch.Size) else [found] if isinstance(found, torch.SymInt) else None
        asks = node.target in ("size", "numel", getattr, operator.getitem) and node.op != "placeholder"
        if sizes is None or not asks:
            continue
        if all(size.node.expr.free_symbols <= symbols.keys() for size in sizes if isinstance(size, torch.SymInt)):
            with graph.inserting_before(node):
                value = tuple(map(computed, sizes)) if isinstance(found, torch.Size) else computed(found)
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: value if x is node else x)  # noqa: B023
            graph.erase_node(node)


def _count_together(graph: fx.Graph) -> None:
    """Each batch norm counts its batches by a launch of its own; one launch does for all."""
    counts = [
        node
        for node in graph.find_nodes(op="call_method", target="add_")
        if node.args[1:] == (1,) and not node.kwargs and not node.users and node.args[0].op == "placeholder"
        if len(node.args[0].users) == 1 and not example(node).is_floating_point()
    ]
    if len(counts) > 1:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(torch._foreach_add_, ([node.args[0] for node in counts], 1))
        for node in counts:
            graph.erase_node(node)


def prepare(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target in DROPOUTS:
                _separate_dropout(node)
            elif node.op == "call_method" and node.target in _MAKERS:
                _make_without(node)
            elif node.target is torch._C._log_api_usage_once:
                node.meta["harmless"] = True
        if node.target in (operator.eq, operator.ne) and type(example(node)) is bool and not node.users:
            graph.erase_node(node)  # a tensor was compared with a marker, and Dynamo has used the answer
    captured = set(graph.nodes)
    _detach_sizes(graph)
    for node in set(graph.nodes) - captured:
        node.meta["harmless"] = True  # to a region, wherever it runs
    _count_together(graph)
