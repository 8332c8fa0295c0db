"""Runs a module's method through TorchDynamo and the graph pass, and keeps what the calls have shown."""

import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from ..arrays.torch import PLAIN
from . import dropin
from .autograd import intercepted
from .graph.partition import Cut, partition
from .graph.region import Frozen, Region
from .graph.report import Report

_numbers = itertools.count()


@cache
def _configure() -> Callable[[], Callable[[], None]]:
    """What changes Dynamo's settings for one call, and returns what changes them back."""
    import torch._dynamo

    return torch._dynamo.config._make_closure_patcher(
        skip_nnmodule_hook_guards=False,  # or a hook that is added later would not run
        suppress_errors=True,  # what cannot be captured runs as it did
        specialize_float=True,
        recompile_limit=64,  # blocks of one class share it
    )


def _carries_only_metadata(kind: type) -> bool:
    """Whether a tensor subclass computes as a plain tensor does. Of its own `__torch_function__` that cannot be told,
    so only MONAI's, which every one of its loaders yields, is trusted."""
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    trusted = owner is Tensor or (owner.__module__, owner.__name__) == ("monai.data.meta_tensor", "MetaTensor")
    return trusted and kind.__torch_dispatch__ is Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _obstacle(arguments: Sequence[Any]) -> str:
    """Why a call must run as it would unfused."""
    if intercepted() or forward_ad._current_level >= 0 or any(isinstance(x, fx.Proxy) for x in arguments):
        return "the call is being traced or transformed"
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
        self.classes: dict[Any, type] = {}
        self.seen: dict[tuple[Report, int | None], None] = {}
        self.obstacles: dict[str, None] = {}
        self.runs, self.warned = 0, False

    def __reduce__(self) -> Any:
        return Fusion, (self.frozen is not None, self.changes)

    @cached_property
    def backend(self) -> Callable[..., Any]:
        """Dynamo may keep a graph for as long as the model's class lives, which must not keep packed weights."""
        alive, changes = weakref.ref(self), self.changes
        frozen = weakref.ref(self.frozen) if self.frozen else lambda: None

        def convolt(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            report = Report(module.graph)

            def replace(cut: Cut) -> fx.Node:
                report.add(cut)
                region = Region(cut, changes, frozen)

                def fused_region(*arguments: Any) -> Sequence[Tensor]:
                    return region(*arguments)

                return module.graph.call_function(fused_region, tuple(Region.arguments(cut)))

            partition(module.graph, replace, report.leave_out)
            forward = fx.GraphModule(module, module.graph).forward

            def run(*inputs: Any) -> Any:
                if fusion := alive():
                    fusion.seen[report, report.witness(inputs)] = None
                    fusion.runs += 1
                return forward(*inputs)

            return run

        return convolt


def with_own_code(function: Any, name: str) -> Any:
    """Dynamo keeps graphs, its count of them and what it knows of changing sizes for each code object."""
    code = function.__code__.replace(co_name=f"{name}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


class Capture:
    """One method of one class."""

    def __init__(self, fusion: Fusion, kind: type, name: str) -> None:
        self.fusion, self.kind, self.name = fusion, kind, name

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        kind, name = self.kind, self.name

        def entry(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(kind, name)(self, *args, **kwargs)

        return torch.compile(with_own_code(entry, f"{kind.__name__}_{name}"), backend=self.fusion.backend)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        fusion, arguments = self.fusion, (*args, *kwargs.values())
        if obstacle := _obstacle(arguments):
            fusion.obstacles[obstacle] = None
            return getattr(self.kind, self.name)(module, *args, **kwargs)
        if subclassed := [x for x in arguments if isinstance(x, Tensor) and type(x) not in PLAIN]:
            return _unwrapped(lambda *args, **kwargs: self(module, args, kwargs), args, kwargs, subclassed)
        runs, restore = fusion.runs, _configure()()
        try:
            result = self._compiled(module, *args, **kwargs)
        except Exception:
            if fusion.runs == runs:  # Dynamo never looks again at code that it met with bad arguments
                vars(self).pop("_compiled", None)
            raise
        finally:
            restore()
        if not fusion.warned:
            fusion.warned = True
            if not any(report.groups for report, _ in fusion.seen):
                message = f"convolt: nothing in {self.kind.__name__} was fused; convolt.torch.explain(model) says why"
                warnings.warn(message, stacklevel=3)
        return result


dropin.hide_from_dynamo(Capture.__call__)
