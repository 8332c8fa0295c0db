"""Frees a tensor that a call replaces in the caller's list, such as a cached frame of video, after its last use.

Eager code drops each as it stores the next. A graph's stores all come after it, and Dynamo holds its inputs until then,
so old and new would exist together. A region therefore takes the memory from under such an input, provided that only
the list held it before the call, and that nothing will hold it afterwards.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

_ONLY_IN_A_LIST = next(map(sys.getrefcount, [object()]))


class _Thread(threading.local):
    lent: frozenset[int] = frozenset()  # ids of tensors, in the latest call
    loaded: set[Any]  # the sources that the frame being compiled reads after its graph


_thread = _Thread()


def lend(arguments: Iterable[Any]) -> None:
    """Note, as a captured method is entered, which tensors only a list among its arguments holds."""
    lists = (zip(map(sys.getrefcount, items), items) for items in arguments if type(items) is list)
    alone: Any = (x for pairs in lists for holders, x in pairs if holders == _ONLY_IN_A_LIST and type(x) is Tensor)
    _thread.lent = frozenset(id(x) for x in alone if x._use_count() == 1 and not x.requires_grad)


def noting_sources(generate: Callable[..., Any]) -> Callable[..., Any]:
    """For Dynamo's code generator, through which all passes that a frame returns or stores."""
    _thread.loaded = loaded = set()

    def call(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        loaded.add(value if isinstance(value, torch._guards.Source) else getattr(value, "source", None))
        return generate(self, value, *args, **kwargs)

    return call


def dropped(module: fx.GraphModule, is_entry: Callable[[Any], bool]) -> list[fx.Node]:
    """The inputs that the call takes out of a list and keeps nowhere. None, unless the graph is the whole call:
    its frame's code `is_entry`, and it ends in no break."""
    from torch._dynamo import source, symbolic_convert, variables

    tracer, ending = getattr(symbolic_convert.tls, "current_tx", None), getattr(module, "compile_subgraph_reason", None)
    if not (tracer and ending) or ending.graph_break or not is_entry(tracer.f_code):
        return []
    lists = [x for x in tracer.output.side_effects._get_modified_vars() if type(x) is variables.ListVariable]
    changed, kept = {x.source for x in lists}, _thread.loaded | {item.source for x in lists for item in x.items}
    origins = {node: getattr(node.meta.get("grapharg"), "source", None) for node in module.graph.nodes}
    return [
        node
        for node, origin in origins.items()
        if type(origin) is source.GetItemSource and origin.base in changed and origin not in kept
    ]


class _Donated:
    """Stands for a tensor in an `Executable`'s list, and takes the tensor's memory along when it is dropped."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __del__(self) -> None:
        self._tensor.data = self._tensor.new_empty(0)


def donate(arrays: list[Any], places: Iterable[int]) -> None:
    """`places` are those of `dropped` inputs that nothing else in the graph reads."""
    for i in places:
        if id(arrays[i]) in _thread.lent and arrays[i].is_inference() == torch.is_inference_mode_enabled():
            arrays[i] = _Donated(arrays[i])
