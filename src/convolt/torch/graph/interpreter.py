"""Translates captured nodes one after another, for tensors of known shapes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.autodiff import Variable
from ...graph.values import Graph, Unsupported
from ...problem.views import Shape
from . import rearrangements  # noqa: F401 (registers its translators)
from .examples import example, hint, hinted, tensors_of
from .translation import Result, require, translator

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Interpreter:
    """`values` holds a `Variable`, a list of them or a size for each node met so far."""

    def __init__(self, convolutions: str = "full", products: str = "full") -> None:
        self.graph, self.values = Graph(), dict[fx.Node, Any]()
        self._precisions = convolutions, products

    def tensor(self, node: fx.Node, shape: Shape, dtype: str, needs_gradient: bool) -> Variable:
        """One that comes from outside."""
        self.values[node] = Variable(self.graph.input(node.name, shape, dtype), needs_gradient)
        return self.values[node]

    def run(self, node: fx.Node, dtype: str) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        self.values[node] = translator(node)(Result(dtype, *self._precisions), *args, **kwargs)
        return self.values[node]

    def attempt(self, node: fx.Node) -> None:
        """`run` on the example values. Raises `Unsupported` unless that gives what PyTorch did."""
        results = tensors_of(node)
        require(results and node.op in ("call_function", "call_method"), "it gives no tensor")
        for tensor in (*results, *(tensor for source in node.all_input_nodes for tensor in tensors_of(source))):
            plain = isinstance(tensor, torch._subclasses.FakeTensor) and tensor.layout is torch.strided
            require(plain and None not in hinted(tensor.shape), "a tensor is not a plain one of a known size")
            require(tensor.device == results[0].device and tensor.device.type in ("cpu", "cuda"), "its device differs")
            served = (*DTYPES, torch.bool, *[torch.float64] * (tensor.device.type == "cpu"))
            require(tensor.dtype in served, f"a tensor is {name_of(tensor.dtype)}")
        for source in node.all_input_nodes:
            if source not in self.values:
                found = example(source)
                require(isinstance(found, torch.SymInt | Tensor), "an argument is neither a tensor nor a size")
                require(getattr(found, "dtype", None) is not torch.bool, "it takes a mask from outside")
                require(hint(found) is not None, "a size depends on data")
                if isinstance(found, Tensor):
                    self.tensor(source, hinted(found.shape), name_of(found.dtype), found.requires_grad)
                else:
                    self.values[source] = hint(found)
        try:
            made = self.run(node, name_of(results[0].dtype))
        except Unsupported:
            raise
        except Exception as error:  # arguments that the translator does not take, or the probes do not suit
            raise Unsupported(f"its arguments are not served ({type(error).__name__})") from error
        variables = made if isinstance(made, list) else [made]
        if [(v.shape, v.dtype) for v in variables] != [(hinted(t.shape), name_of(t.dtype)) for t in results]:
            del self.values[node]
            raise Unsupported("it is not elementwise arithmetic")
        if isinstance(made, Variable) and not results[0].requires_grad:  # as under `no_grad`, whatever its weights say
            self.values[node] = replace(made, needs_gradient=False)
