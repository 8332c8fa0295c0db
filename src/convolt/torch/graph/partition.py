"""Cuts a captured graph into regions, each as long as it can be.

Nodes join the open region in the graph's order. A node that cannot join stays where it is, and so runs before the
region, unless it needs one of the region's results or could disturb it: then the region is closed first.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from ...graph.values import Unsupported
from ...problem.views import dense_strides
from .examples import Aliases, aliases_input, example, hinted, is_written_later, memories, order_of, tensors_of
from .interpreter import Interpreter
from .preparation import DROPOUTS, prepare
from .translation import KINDS, TRANSLATORS, require


class Cut(NamedTuple):
    """A region's nodes, the nodes outside whose values it takes, and its own whose values it gives. `tracked` are the
    inputs that hold running statistics. The `exposed` inputs and outputs may be changed before the backward pass,
    although the region may need them there where PyTorch does not."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    tracked: list[fx.Node]
    exposed: list[fx.Node]


def _tracked(node: fx.Node) -> list[fx.Node]:
    """The running statistics that the node updates."""
    if node.target is not F.batch_norm:
        return []
    names = "input", "running_mean", "running_var", "weight", "bias", "training"
    named: dict[str, Any] = dict(zip(names, node.args), **node.kwargs)
    return list(filter(None, (named["running_mean"], named["running_var"]))) if named.get("training") else []


def writes_in_place(node: fx.Node) -> bool:
    return aliases_input(node) and node.target not in TRANSLATORS and node.target not in ("detach", torch.detach)


def _is_dense(node: fx.Node) -> bool:
    (tensor,) = tensors_of(node)
    shape = hinted(tensor.shape)
    return all(
        n == 1 or a == b for n, a, b in zip(shape, hinted(tensor.stride()), dense_strides(shape, order_of(tensor)))
    )


def _repeats_outside(node: fx.Node) -> bool:
    """Views must look at the very tensor that the code outside has, and masks are never stored."""
    return (aliases_input(node) and not writes_in_place(node)) or tensors_of(node)[0].dtype is torch.bool


def _refusal(node: fx.Node) -> str:
    """Why the node would be left out even with all its inputs in memory, if it would."""
    try:
        Interpreter().attempt(node)
    except Unsupported as error:
        return str(error)
    return ""


def _starters(graph: fx.Graph) -> set[fx.Node]:
    """Nodes that are worth taking though none of their inputs is: convolutions, norms, and what leads into them."""
    weights: set[fx.Node] = set()  # computed from parameters alone
    for node in graph.nodes:
        sources = node.all_input_nodes
        if isinstance(example(node), torch.nn.Parameter) or (sources and weights.issuperset(sources)):
            weights.add(node)
    starters: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        leads = (user.target not in KINDS or user.all_input_nodes[0] is node for user in node.users if user in starters)
        if (node.target in KINDS and node not in weights) or (any(leads) and not _refusal(node)):
            starters.add(node)
    return starters


def _watched(graph: fx.Graph) -> set[int]:
    """The examples of results on which the user may hang a hook, or with respect to which they may differentiate."""
    return {id(x) for node in graph.output_node().all_input_nodes for x in tensors_of(node) if x.requires_grad}


class _Open:
    """The region that is growing."""

    def __init__(self) -> None:
        self.interpreter, self.nodes = Interpreter(), dict[fx.Node, None]()
        self.reads: set[Hashable] = set()
        self.updates: set[Hashable] = set()
        self.device: torch.device | None = None

    def feeds(self, node: fx.Node) -> bool:
        return any(source in self.nodes for source in node.all_input_nodes)

    def conflicts(self, node: fx.Node) -> bool:
        """Whether the node could not run in one launch sequence with these."""
        touched = {memory for source in node.all_input_nodes for memory in memories(source)}
        updated = {memory for source in _tracked(node) for memory in memories(source)}
        elsewhere = any(self.device not in (None, tensor.device) for tensor in tensors_of(node))
        return bool(touched & self.updates or updated & self.reads or elsewhere)

    def hides(self, node: fx.Node, watched: set[int]) -> bool:
        """Whether the node's gradient would reach a watched tensor where autograd could not see it."""
        sources = (example(source) for source in node.all_input_nodes if source in self.nodes)
        return any(id(tensor) in watched and tensor is not example(node) for tensor in sources)

    def can_follow(self, node: fx.Node) -> bool:
        """Whether the region may run after this node, which is no part of it."""
        if node.op in ("placeholder", "get_attr") or node.meta.get("harmless"):
            return True
        if example(node) is None or self.feeds(node):  # with no result, it is there for its effect
            return False
        only_reads = node.target in TRANSLATORS and node.target not in (*KINDS, *DROPOUTS)
        return not any(
            memories(source) & (self.updates if only_reads else self.reads) for source in node.all_input_nodes
        )

    def add(self, node: fx.Node, aliases: Aliases) -> None:
        self.interpreter.attempt(node)
        if not _repeats_outside(node):
            require(_is_dense(node), "its result is not dense")
            require(
                not writes_in_place(node) or aliases.hide_write(node), "it writes to a tensor that is used elsewhere"
            )
        self.nodes[node], self.device = None, tensors_of(node)[0].device
        self.reads.update(memory for source in node.all_input_nodes for memory in memories(source))
        self.updates.update(memory for source in _tracked(node) for memory in memories(source))


Replace = Callable[[Cut], fx.Node]
"""Adds a call of the region to the graph, and returns the node that holds the sequence of its outputs."""


def _close(graph: fx.Graph, nodes: Sequence[fx.Node], before: fx.Node, replace: Replace, aliases: Aliases) -> None:
    inside, repeated = set(nodes), list[fx.Node]()
    for node in reversed(nodes):
        if _repeats_outside(node) and any(user not in inside or user in repeated for user in node.users):
            repeated.insert(0, node)
    outputs = [n for n in nodes if n not in repeated and any(u not in inside or u in repeated for u in n.users)]
    if not outputs:
        return
    inputs = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    tracked = [source for node in nodes for source in _tracked(node)]
    exposed = [node for node in inputs if node not in tracked and is_written_later(node, before)]
    exposed += [node for node in outputs if not hasattr(type(example(node).grad_fn), "_saved_result")]
    with graph.inserting_before(before):
        call = replace(Cut(list(nodes), inputs, outputs, tracked, exposed))
        for i, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, i))
            node.replace_all_uses_with(result, propagate_meta=True)
            aliases.replace(node, result)
    for node in repeated:
        before.prepend(node)
    for node in reversed(nodes):
        if node not in repeated:
            graph.erase_node(node)


def partition(
    graph: fx.Graph, replace: Replace, left_out: Callable[[fx.Node, str], Any], for_inductor: bool = False
) -> None:
    """Rewrite the graph in place. `left_out` hears of each convolution and norm that no region takes, and why.

    Inductor keeps the norms that are beside no convolution: it can fuse them with what lies around them.
    """

    def closed(region: _Open, before: fx.Node) -> _Open:
        layers = [node for node in region.nodes if node.target in KINDS]
        if any(KINDS[node.target] == "convolution" or not for_inductor for node in layers):
            _close(graph, list(region.nodes), before, replace, aliases)
        else:
            for node in layers:
                left_out(node, "it is beside no convolution")
        return _Open()

    prepare(graph)
    watched = set() if for_inductor else _watched(graph)
    aliases, starters, region = Aliases(graph), _starters(graph), _Open()
    for node in list(graph.nodes):
        if node in starters or region.feeds(node):
            if region.conflicts(node) or region.hides(node, watched):
                region = closed(region, node)
            try:
                region.add(node, aliases)
                continue
            except Unsupported as error:
                if node.target in KINDS:
                    left_out(node, str(error))
        if not region.can_follow(node):
            region = closed(region, node)
