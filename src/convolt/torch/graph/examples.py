"""What Dynamo's example values tell of a captured graph: shapes, layouts, and which tensors share memory."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, fx

from ...problem.views import Shape


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[Tensor]:
    found = example(node)
    return [x for x in (found if isinstance(found, list | tuple) else [found]) if isinstance(x, Tensor)]


def hint(size: Any) -> int | None:
    """A size as it was when the graph was captured, or None if it depends on data. Asking adds no guard."""
    return cast(int | None, size.node.hint) if isinstance(size, torch.SymInt) else size


def hinted(sizes: Any) -> Any:
    return tuple(map(hint, sizes))


def order_of(tensor: Tensor) -> Shape:
    """Its axes from outermost to innermost."""
    sizes, strides = hinted(tensor.shape), hinted(tensor.stride())
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def gradient_order(tensor: Tensor) -> Shape:
    """A gradient lies as its tensor does, unless that repeats elements."""
    return tuple(range(tensor.ndim)) if 0 in tensor.stride() else order_of(tensor)


def memories(node: fx.Node) -> set[Hashable]:
    storages = (tensor.untyped_storage() for tensor in tensors_of(node) if tensor.layout is torch.strided)
    return {getattr(storage, "same_as", storage._cdata) for storage in storages}


def share_memory(node: fx.Node, other: fx.Node) -> None:
    """Note that the two do, where their examples do not."""
    (example(node).untyped_storage().same_as,) = memories(other)


def aliases_input(node: fx.Node) -> bool:
    return any(memories(node) & memories(argument) for argument in node.all_input_nodes)


def autocast_at(node: fx.Node) -> tuple[str, torch.dtype, bool]:
    """The arguments of the `torch.autocast` under which the node runs: the caller's, or a block's in the graph."""
    device = tensors_of(node)[0].device.type
    entered, left = (
        [marker for marker in node.graph.find_nodes(op="call_function", target=target) if marker < node]
        for target in (torch.amp._enter_autocast, torch.amp._exit_autocast)  # type: ignore[attr-defined]
    )
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    for marker in entered:
        kind, chosen, on = marker.args[:3]
        if kind == device and not any(end.args[0] is marker for end in left):
            dtype, enabled = chosen or dtype, on
    return device, dtype, enabled


def size_symbols(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The placeholder of each size that may change."""
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    return {symbol: node for node in sizes if (symbol := example(node).node._expr).is_Symbol}


def is_written_later(node: fx.Node, start: fx.Node) -> bool:
    """Whether a node from `start` on may change this one's tensor in place."""
    if not any(not tensor.is_inference() and tensor._version for tensor in tensors_of(node)):
        return False
    own = memories(node)
    later = (other for other in node.graph.nodes if not other < start and other.op != "output")
    writers = (other for other in later if other.target is operator.setitem or aliases_input(other))
    return any(own & memories(source) for other in writers for source in other.all_input_nodes[:1])


class Aliases:
    """Decides whether a write in place can be treated as giving a new tensor."""

    def __init__(self, graph: fx.Graph) -> None:
        self._places = {node: i for i, node in enumerate(graph.nodes)}
        self._sharers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            for memory in memories(node):
                self._sharers[memory].append(node)

    def replace(self, node: fx.Node, result: fx.Node) -> None:
        """A region's result has taken the node's place."""
        self._places[result] = self._places[node]
        for memory in memories(node):
            self._sharers[memory].append(result)

    def _earlier(self, node: fx.Node) -> Iterator[fx.Node]:
        return (other for memory in memories(node) for other in self._sharers[memory] if self._is_before(other, node))

    def _is_before(self, a: fx.Node, b: fx.Node) -> bool:
        return self._places.get(a, -1) < self._places.get(b, -1)

    def hide_write(self, node: fx.Node) -> bool:
        """Send later users of the written tensor to this node. False if the write also shows by another way."""
        earlier = list(self._earlier(node))
        later = {other: [user for user in other.users if self._is_before(node, user)] for other in earlier}
        if any(o.op in ("placeholder", "get_attr") or (later[o] and example(o) is not example(node)) for o in earlier):
            return False
        for other, users in later.items():
            for user in users:
                user.replace_input_with(other, node)
        return True
