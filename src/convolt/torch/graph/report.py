"""What the pass did to one captured graph, in terms of the modules that its nodes came from."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import fx, nn

from .examples import aliases_input
from .partition import Cut, writes_in_place
from .translation import KINDS


class Step(NamedTuple):
    """An operation, and the path to its module from the one whose code was captured."""

    path: str
    operation: str


def _step(node: fx.Node) -> Step:
    source = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    parts = re.findall(r"\[['\"]?([^\]'\"]+)['\"]?\]|\.(\w+)|, '(\w+)'\)", source.partition("]")[2])
    names = [name for name in map("".join, parts) if name != "_modules"]
    return Step(".".join(names), str(getattr(node.target, "__name__", node.target)).strip("_"))


class Report:
    """A group is a convolution and what follows it, up to the next. `landmark` is a graph input that is a layer's
    weight, and that layer's path: the graph may serve several modules, and their weights tell them apart."""

    def __init__(self, graph: fx.Graph) -> None:
        self.groups: list[list[Step]] = []
        self.left_out: list[tuple[Step, str]] = []
        inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
        layers = (node for node in graph.nodes if node.target in KINDS)
        weights = ((node, source) for node in layers for source in node.all_input_nodes[1:] if source in inputs)
        self.landmark = next(((inputs[source], _step(node).path) for node, source in weights), None)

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
        """What `home` needs to know of a call."""
        return self.landmark and id(inputs[self.landmark[0]])

    def home(self, model: nn.Module, witness: int | None) -> nn.Module:
        """The module of the model from which the paths of that call start."""
        paths = {step.path for step in (*chain(*self.groups), *(step for step, _ in self.left_out))}
        fitting = [module for module in model.modules() if all(module_at(module, path) is not None for path in paths)]
        for module in fitting:
            layer = self.landmark and module_at(module, self.landmark[1])
            if layer and witness in map(id, chain(layer.parameters(), layer.buffers())):
                return module
        return fitting[0] if fitting else model


def module_at(module: nn.Module, path: str) -> nn.Module | None:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None
