"""What the pass did to one captured graph, in terms of the modules that its nodes came from."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import fx, nn

from .examples import aliases_input
from .partition import Cut, writes_in_place
from .translation import KINDS


class Step(NamedTuple):
    """An operation, its module's `id`, and the path to that from the module whose code was captured."""

    module: int
    path: str
    operation: str


def _step(node: fx.Node) -> Step:
    key, (source, _) = next(reversed(node.meta.get("nn_module_stack", {}).items()), ("", ("", None)))
    identity = key.partition("@")[0]  # which numbers a module's calls
    parts = re.findall(r"\[['\"]?([^\]'\"]+)['\"]?\]|\.(\w+)|, '(\w+)'\)", source.partition("]")[2])
    names = [name for name in map("".join, parts) if name != "_modules"]
    operation = str(getattr(node.target, "__name__", node.target)).strip("_")
    return Step(int(identity) if identity.isdigit() else 0, ".".join(names), operation)


class Report:
    """A group is a convolution and what follows it, up to the next. `landmark` is a graph input that is a layer's
    weight, and that layer: the graph may serve several modules, and their weights tell them apart."""

    def __init__(self, graph: fx.Graph) -> None:
        self.groups: list[list[Step]] = []
        self.left_out: list[tuple[Step, str]] = []
        inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
        layers = (node for node in graph.nodes if node.target in KINDS)
        weights = ((node, source) for node in layers for source in node.all_input_nodes[1:] if source in inputs)
        self.landmark = next(((inputs[source], _step(node)) for node, source in weights), None)

    def add(self, cut: Cut) -> None:
        group_of: dict[fx.Node, int] = {}
        for node in cut.nodes:
            joined = [group_of[source] for source in node.all_input_nodes if source in group_of]
            if KINDS.get(node.target) == "convolution" or (node.target in KINDS and not joined):
                joined = [len(self.groups)]
                self.groups.append([])
            if joined:
                group_of[node] = max(joined)
                if writes_in_place(node) or not aliases_input(node):
                    self.groups[max(joined)].append(_step(node))

    def leave_out(self, node: fx.Node, reason: str) -> None:
        self.left_out.append((_step(node), reason))

    def witness(self, inputs: Sequence[Any]) -> int | None:
        """What `finders` needs to know of a call."""
        return self.landmark and id(inputs[self.landmark[0]])

    def finders(self, model: nn.Module, witness: int | None) -> Iterator[Callable[[Step], nn.Module | None]]:
        """What gives a step's module: among those that were captured, and among any others that this call was for."""
        modules = {id(module): module for module in model.modules()}
        yield lambda step: modules.get(step.module)
        if self.landmark and self.landmark[1].module:
            for home in modules.values():
                layer = _module_at(home, self.landmark[1])
                own = () if layer is None else chain(layer.parameters(False), layer.buffers(False))
                if witness in set(map(id, own)) and id(layer) != self.landmark[1].module:
                    yield partial(_module_at, home)


def _module_at(home: nn.Module, step: Step) -> nn.Module | None:
    try:
        return home.get_submodule(step.path)
    except AttributeError:
        return None
