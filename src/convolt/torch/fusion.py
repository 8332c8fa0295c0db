"""`fuse`: gives a model, and each module in it that holds convolutions, a subclass whose methods are captured.

The outermost such method that is called captures all that it calls. A subclass, unlike an attribute, follows a module
into its copies and replicas, and leaves its `__dict__` as it was.
"""

import dis
import functools
import inspect
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import fx, nn

from ..errors import ArgumentTypeError
from ..settings import Options
from . import aten, compile_hook, conversion, dropin
from .capture import Capture, Fusion
from .graph import inductor

Model = TypeVar("Model", bound=nn.Module)
_LISTS = (nn.ModuleList, nn.ModuleDict)
_fused_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _is_layer(module: nn.Module) -> bool:
    """Whether it has a filter of its own, or is a list of such layers."""
    if isinstance(module, _LISTS):
        return any(map(_is_layer, module.children()))
    return isinstance(module, nn.modules.conv._ConvNd) or any(p.ndim > 2 for p in module.parameters(recurse=False))


def _holds_layers(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.conv._ConvNd):
        return False
    return any(_is_layer(child) or _holds_layers(child) for child in module.children())


def _loops_and_builds(code: CodeType) -> tuple[bool, ...]:
    steps = [step.opname for step in dis.get_instructions(code)]
    return tuple(any(word in step for step in steps) for word in ("BACKWARD", "STORE_ATTR"))


def _methods(module: nn.Module) -> tuple[str, ...]:
    """`forward`, and the other methods that call layers themselves. One that loops around larger parts, as over a
    video's frames or an image's tiles, is left out: those parts are captured once, where the loop would be unrolled."""
    layers = {name for name, child in module.named_children() if _is_layer(child)}
    parts = {name for name, child in module.named_children() if _holds_layers(child)} - layers
    found = ["forward"]
    for name in dir(type(module)) if layers else ():
        method = inspect.getattr_static(type(module), name)
        if inspect.isfunction(method) and name != "forward" and not name.startswith("__"):
            code = inspect.unwrap(method).__code__
            if not layers.isdisjoint(code.co_names) and code.co_argcount > 1:
                loops, builds = _loops_and_builds(code)
                if not builds and not (loops and parts.intersection(code.co_names)):
                    found.append(name)
    return tuple(found)


def _captured(fusion: Fusion, kind: type, name: str) -> Any:
    capture = Capture(fusion, kind, name)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            return getattr(kind, name)(self, *args, **kwargs)
        return capture(self, args, kwargs)

    own = conversion.with_own_code(method, f"{kind.__name__}.{name}")
    conversion.entrances.add(own.__code__)
    return functools.wraps(getattr(kind, name))(own)


def _fused_class(kind: type, fusion: Fusion, methods: tuple[str, ...]) -> type:
    def reduce(self: nn.Module, protocol: Any) -> Any:
        return _blank, (kind, fusion, methods), self.__getstate__()

    if (kind, methods) not in fusion.classes:
        members = {name: _captured(fusion, kind, name) for name in methods}
        members |= {"_convolt": (kind, fusion), "__reduce_ex__": reduce, "__module__": kind.__module__}
        fusion.classes[kind, methods] = type(kind)(kind.__name__, (kind,), members)  # type: ignore[misc]
    return fusion.classes[kind, methods]


def _noted(module: Any) -> nn.Module:
    """Packed weights go with the last of their modules, since a class may outlive its instances by long."""
    _fused_modules.add(module)
    if (fusion := module._convolt[1]).frozen:
        fusion.modules += 1
        weakref.finalize(module, _forget, weakref.ref(fusion))
    return module


def _forget(reference: weakref.ref[Fusion]) -> None:
    if (fusion := reference()) and fusion.frozen:
        fusion.modules -= 1
        if not fusion.modules:
            fusion.frozen.clear()


def _blank(kind: type, fusion: Fusion | None = None, methods: tuple[str, ...] = ("forward",)) -> nn.Module:
    """What pickles call, by this name; those of release 0.1.0 with the first argument alone."""
    return _noted(object.__new__(_fused_class(kind, fusion or Fusion(), methods)))


def check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def fuse(model: Model, *, frozen: bool = False, **options: Any) -> Model:
    """Run the model's convolutions, and the norms and elementwise steps around them, as convolt's fused kernels.

    The model is changed in place and returned; its parameters, buffers and `state_dict` stay as they are. With
    `frozen`, weights are packed once, so fuse again after changing them. `options` are those of `convolt.options`.
    """
    check_model("fuse", model)
    if not isinstance(frozen, bool):
        raise ArgumentTypeError(f"fuse: frozen must be True or False, got {frozen!r}")
    chosen = Options().updated(**options)
    aten.check_algorithm(chosen)
    fusion = Fusion(frozen, {name: getattr(chosen, name) for name in options})
    for module in unfuse(model).modules():
        wraps = isinstance(module, torch.jit.ScriptModule | fx.GraphModule) or "forward" in vars(module)
        if (module is model or _holds_layers(module)) and not wraps and not isinstance(module, _LISTS):
            module.__class__ = _fused_class(type(module), fusion, _methods(module))
            _noted(module)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`. The model is changed in place and returned."""
    check_model("unfuse", model)
    for module in model.modules():
        kind = type(module)
        if "_convolt" in vars(kind):
            module.__class__ = vars(kind)["_convolt"][0]
        elif any("_convolt" in vars(base) for base in kind.__bases__):  # a class made since, as by FSDP
            kind.__bases__ = tuple(vars(base).get("_convolt", (base,))[0] for base in kind.__bases__)
        _fused_modules.discard(module)
    return model


def fusions(model: nn.Module) -> Iterator[Fusion]:
    yield from dict.fromkeys(kind._convolt[1] for kind in map(type, model.modules()) if hasattr(kind, "_convolt"))


def _before_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """A graph gets the pass if it takes a fused model's parameters, with that model's options, or under `enable`."""
    # DDP hands over parts of a graph with fake inputs, but their placeholders still know the real ones.
    sources = (node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder"))
    given = {*map(id, inputs), *(id(source.example) for source in sources if source)}
    owner = next((m for m in list(_fused_modules) if not given.isdisjoint(map(id, m.parameters()))), None)
    if owner is not None:
        fusion = next(fusions(owner))
        report = inductor.rewrite(module, fusion.changes)
        fusion.seen[report, report.witness(inputs)] = None
    elif inductor.gains(module):
        compile_hook.guard_on_enable()
        if dropin.in_force():
            inductor.rewrite(module, {})


compile_hook.passes.append(_before_inductor)
compile_hook.install()  # now, so that a graph compiled before `enable` is compiled again under it
