"""Lets `enable` and `fuse` see each graph that `torch.compile` is about to give to Inductor."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import fx

passes: list[Callable[[fx.GraphModule, Sequence[Any]], None]] = []


@cache
def install() -> None:
    """It costs nothing until something is compiled, and does not import the compiler."""
    wrapper = torch._TorchCompileInductorWrapper
    original = wrapper.__call__

    @wraps(original)
    def call(self: Any, module: fx.GraphModule, inputs: Sequence[Any], **named: Any) -> Any:
        if type(self) is wrapper:  # its subclass compiles ahead of time, for a process without Python
            for rewrite in passes:
                rewrite(module, inputs)
        return original(self, module, inputs, **named)

    wrapper.__call__ = call  # type: ignore[method-assign]


def guard_on_enable() -> None:
    """Have Dynamo use the graph that it is compiling only while `enable` stays on, or stays off."""
    from torch._dynamo import guards, source, symbolic_convert

    if tracer := getattr(symbolic_convert.tls, "current_tx", None):
        options = source.AttrSource(tracer.import_source(f"{__package__}.dropin"), "_options")
        guards.install_guard(options.make_guard(guards.GuardBuilder.TYPE_MATCH))
