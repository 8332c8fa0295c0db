"""Lets `enable` and `fuse` see each graph that `torch.compile` is about to give to Inductor, and adds guards."""

from collections.abc import Callable, Sequence
from functools import cache, reduce, wraps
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

    wrapper.__call__ = call  # type: ignore[assignment]


def _guard(module: str, attributes: Sequence[str], check: str) -> None:
    """Add to the conditions under which Dynamo reuses the graph that it is compiling."""
    from torch._dynamo import guards, source, symbolic_convert

    if tracer := getattr(symbolic_convert.tls, "current_tx", None):
        found = reduce(source.AttrSource, attributes, tracer.import_source(module))
        guards.install_guard(found.make_guard(getattr(guards.GuardBuilder, check)))


def guard_on_enable() -> None:
    """The graph holds only while `enable` stays on, or stays off."""
    _guard(f"{__package__}.dropin", ["_options"], "TYPE_MATCH")


def guard_on_methods(module: fx.GraphModule) -> None:
    """Dynamo takes it that nobody patches the classes of `torch.nn`."""
    stacks = (node.meta.get("nn_module_stack", {}) for node in module.graph.nodes)
    kinds = {base for stack in stacks for _, kind in stack.values() for base in kind.__mro__}
    for kind in kinds:
        for name in ("forward", "_conv_forward") if getattr(torch.nn, kind.__name__, None) is kind else ():
            if hasattr(kind, name):
                _guard("torch.nn", [kind.__name__, name], "CLOSURE_MATCH")


def drop_idle_guards(module: fx.GraphModule) -> None:
    """Each call checks six tables of hooks in each module, before its first launch. Two only say how to call the hooks
    in two others, and backward hooks do nothing without gradients."""
    from torch._dynamo import guards, symbolic_convert

    if tracer := getattr(symbolic_convert.tls, "current_tx", None):
        found = tracer.output.guards.inner
        empty = {
            guard.name: guard for guard in found if guard.create_fn is guards.GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        }
        recorded = torch.is_grad_enabled() or module.graph.find_nodes(
            op="call_function", target=torch._C._set_grad_enabled
        )
        for name, guard in empty.items():
            qualifies = name.endswith("_with_kwargs") and name.removesuffix("_with_kwargs") in empty
            if qualifies or (not recorded and name.endswith(("._backward_hooks", "._backward_pre_hooks"))):
                found.discard(guard)
