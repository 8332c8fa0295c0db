"""Sends a call through its framework's differentiation, whose registration is loaded on first use."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import runtime
from ..arrays import library_name
from ..problem import Call, Spec
from . import frameworks

Route = Callable[[Call, Sequence[Any]], Any]


class Request(NamedTuple):
    """What a public function returns when given `Spec`s: the call that it would run."""

    call: Call
    specs: Sequence[Any]


_routes: dict[type, Route] = {Spec: Request}


def _route(kind: type) -> Route:
    name = library_name(kind)
    _routes[kind] = getattr(frameworks, name).apply if name in frameworks.PLUG_INS else runtime.run
    return _routes[kind]


def compiling() -> bool:
    """Whether `torch.compile` is tracing the caller, in which case caches must be left alone."""
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def apply(call: Call, arrays: Sequence[Any]) -> Any:
    """Run `call` on arrays in the order of `call.operands`."""
    if compiling():
        dynamo = frameworks.dynamo
        return dynamo.in_graph(dynamo.flattened(call), dynamo.options, *arrays)
    kind = type(arrays[0] if arrays[0] is not None else arrays[1] if len(arrays) > 1 else None)
    return (_routes.get(kind) or _route(kind))(call, arrays)


def concrete(call: Call, arrays: Sequence[Any]) -> Sequence[Any] | None:
    """The arrays as `apply` would run them, if their framework need not see the call and lets memory be rewritten."""
    if compiling():
        return None
    route = _routes.get(type(arrays[0])) or _route(type(arrays[0]))
    if route is runtime.run:
        return arrays
    return getattr(sys.modules[route.__module__], "concrete", lambda *_: None)(call, arrays)
