"""Runs a module's method through TorchDynamo and the graph pass, and keeps what the calls have shown."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from ..arrays.torch import PLAIN
from . import compile_hook, conversion, dropin
from .autograd import intercepted
from .graph import donation
from .graph.partition import Cut, partition
from .graph.preparation import with_checkpoints
from .graph.region import Frozen, Region
from .graph.report import Report

MOST_CAPTURES_IN_A_ROW = 8  # a video decoder needs three, and a change of size or of mode one or two more
_entry_codes: weakref.WeakSet[CodeType] = weakref.WeakSet()


def _carries_only_metadata(kind: type) -> bool:
    """Whether a tensor subclass computes as a plain tensor does. Of its own `__torch_function__` that cannot be told,
    so only MONAI's, which every one of its loaders yields, is trusted."""
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    trusted = owner is Tensor or (owner.__module__, owner.__name__) == ("monai.data.meta_tensor", "MetaTensor")
    return trusted and kind.__torch_dispatch__ is Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _obstacle(arguments: Sequence[Any]) -> str:
    """Why a call must run as it would unfused."""
    if intercepted() or forward_ad._current_level >= 0 or fx._symbolic_trace.is_fx_symbolic_tracing():
        return "the call is being traced or transformed"
    if nn.modules.module._has_any_global_hook():  # Dynamo would not see it come or go
        return "a hook is registered for all modules"
    for kind in map(type, arguments):
        if issubclass(kind, Tensor) and kind not in PLAIN and not _carries_only_metadata(kind):
            return f"an input is a {kind.__name__}, which has its own operators"
    return ""


def _unwrapped(function: Callable[..., Any], args: Any, kwargs: Any, subclassed: Sequence[Tensor]) -> Any:
    """Call `function` on plain tensors as if it were one operator, so that the subclass dresses its results."""
    structure: list[Any] = []

    def fused_model(*_: Tensor) -> tuple[Tensor, ...]:
        plain = pytree.tree_map_only(type(subclassed[0]), lambda x: x.as_subclass(Tensor), (args, kwargs))
        with torch._C._EnableTorchFunction():
            leaves, spec = pytree.tree_flatten(function(*plain[0], **plain[1]))
        structure.extend((leaves, spec))
        return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))

    dressed = iter(torch.overrides.handle_torch_function(fused_model, subclassed, *subclassed))
    leaves, spec = structure
    return pytree.tree_unflatten([next(dressed) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)


class Fusion:
    """One call of `fuse`: its options, and what has been captured since. A copy starts afresh."""

    def __init__(self, frozen: bool = False, changes: Mapping[str, Any] | None = None) -> None:
        self.frozen, self.changes = Frozen() if frozen else None, dict(changes or {})
        self.modules = 0  # that are alive, if it is frozen
        self.classes: dict[Any, type] = {}
        self.seen: dict[tuple[Report, int | None], None] = {}
        self.obstacles: dict[str, None] = {}
        self.captures, self.runs, self.called = 0, 0, False

    def __reduce__(self) -> Any:
        return Fusion, (self.frozen is not None, self.changes)

    @cached_property
    def backend(self) -> Callable[..., Any]:
        """Dynamo may keep a graph for as long as the model's class lives, which must not keep packed weights."""
        alive, changes = weakref.ref(self), self.changes
        frozen = weakref.ref(self.frozen) if self.frozen else lambda: None

        def convolt(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            report, regions = Report(module.graph), dict[fx.Node, Region]()
            dropped = donation.dropped(module, _entry_codes.__contains__)
            compile_hook.guard_on_methods(module)
            compile_hook.drop_idle_guards(module)
            if fusion := alive():
                fusion.captures += 1

            def replace(cut: Cut) -> fx.Node:
                report.add(cut)
                region = Region(cut, changes, frozen)

                def fused_region(*arguments: Any) -> Sequence[Tensor]:
                    return region(*arguments)

                regions[call := cut.nodes[0].graph.call_function(fused_region, tuple(Region.arguments(cut)))] = region
                return call

            for part in with_checkpoints(module):
                partition(part.graph, replace, report.leave_out)
                part.recompile()
            for node in dropped:
                if len(node.users) == 1 and (user := next(iter(node.users))) in regions:
                    regions[user].dropped.append(user.args.index(node))
            for node in module.graph.find_nodes(op="placeholder"):
                node.target = node.name  # or each call would copy each argument to a second name
            forward = fx.GraphModule(module, module.graph).forward

            def run(*inputs: Any) -> Any:
                if fusion := alive():
                    fusion.seen[report, report.witness(inputs)] = None
                    fusion.runs += 1
                return forward(*inputs)

            return run

        return convolt


class _Entry:
    """`streaks` has, by a module's id, how many of its latest calls each needed a capture."""

    def __init__(self, method: Callable[..., Any], name: str, fusion: Fusion) -> None:
        self._method, self._name, self._fusion = method, name, fusion
        self.streaks: dict[int, int] = {}

    @cached_property
    def compiled(self) -> Any:
        method = conversion.with_own_code(self._method, self._name)
        _entry_codes.add(method.__code__)
        return conversion.compiled(method, self._fusion.backend)

    def captured_for(self, module: nn.Module) -> None:
        """Code that depends on something new at each call, such as a list that a hook fills, would never settle."""
        streak = self.streaks[id(module)] = self.streaks.get(id(module), 0) + 1
        if streak == MOST_CAPTURES_IN_A_ROW:
            self.compiled = torch._dynamo.run(self.compiled)
            reason = f"{self._name} had to be captured anew at {streak} calls in a row"
            self._fusion.obstacles[reason] = None
            advice = "calls that fit none of those graphs now run unfused. TORCH_LOGS=recompiles shows what changes"
            warnings.warn(f"convolt: {reason}; {advice}", stacklevel=4)


class Capture:
    """One method of one class.

    Once Dynamo has met a graph break in some code, it no longer looks into the calls there. So modules that are built
    differently, as `Sequential`s are, each enter by code of their own.
    """

    def __init__(self, fusion: Fusion, kind: type, name: str) -> None:
        self.fusion, self.kind, self.name = fusion, kind, name
        self._by_build: dict[tuple[type, ...], _Entry] = {}
        self._by_id: dict[int, _Entry] = {}

    def _entry(self, module: nn.Module) -> _Entry:
        kind, name = self.kind, self.name

        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(kind, name)(self, *args, **kwargs)

        build = tuple(map(type, module.modules()))
        entry = self._by_build.setdefault(build, _Entry(method, f"{kind.__name__}.{name}", self.fusion))
        self._by_id[id(module)] = entry
        weakref.finalize(module, _forget, weakref.ref(self), id(module))
        return entry

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        fusion, arguments = self.fusion, (*args, *kwargs.values())
        if obstacle := _obstacle(arguments):
            fusion.obstacles[obstacle] = None
            return getattr(self.kind, self.name)(module, *args, **kwargs)
        if subclassed := [x for x in arguments if isinstance(x, Tensor) and type(x) not in PLAIN]:
            return _unwrapped(lambda *args, **kwargs: self(module, args, kwargs), args, kwargs, subclassed)
        entry = self._by_id.get(id(module)) or self._entry(module)
        runs, captures, called = fusion.runs, fusion.captures, fusion.called
        fusion.called = True
        donation.lend(arguments)
        try:
            result = entry.compiled(module, *args, **kwargs)
        except Exception:
            fusion.called = called
            if fusion.runs == runs:  # Dynamo never looks again at code that it met with bad arguments
                vars(entry).pop("compiled", None)
            raise
        if fusion.captures != captures:
            entry.captured_for(module)
        elif entry.streaks:
            entry.streaks.pop(id(module), None)
        if not called and not any(report.groups for report, _ in list(fusion.seen)):
            message = f"convolt: nothing in {self.kind.__name__} was fused; convolt.torch.explain(model) says why"
            warnings.warn(message, stacklevel=3)
        return result


def _forget(capture: Callable[[], Capture | None], module: int) -> None:
    if alive := capture():
        alive._by_id.pop(module, None)


dropin.hide_from_dynamo(Capture.__call__)
