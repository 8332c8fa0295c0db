"""What `torch.compile` traces in place of a call. Importing this loads Dynamo, so only a trace does."""

from typing import Any

import torch

from .. import settings
from .autograd import apply
from .operators import flattened, rebuilt

__all__ = ["flattened", "in_graph"]


@torch.compiler.allow_in_graph
def in_graph(call: tuple[Any, ...], options: tuple[Any, ...], *arrays: Any) -> Any:
    """One node for Dynamo. The next stage runs it on fake tensors, which records our operators and their gradients."""
    with settings.using(rebuilt(options)):
        return apply(rebuilt(call), arrays)


def __getattr__(name: str) -> Any:
    """`options` is an attribute because Dynamo reads those again before it reuses a graph."""
    if name == "options":
        return flattened(settings.current())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
