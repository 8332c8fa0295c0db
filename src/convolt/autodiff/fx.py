"""`torch.fx` records a public function as one node, as it does `F.conv2d`. Any argument may be a proxy."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def _tracer(arguments: Any) -> Any:
    """That of any proxy among these, at any depth."""
    leaves: list[Any] = []
    if fx := sys.modules.get("torch.fx"):
        fx.node.map_aggregate(arguments, leaves.append)
    return next((value.tracer for value in leaves if fx and isinstance(value, fx.Proxy)), None)


def leaf(function: Function) -> Function:
    """Every function refuses a proxy, so only a call that has failed pays for the search."""

    def public(*args: Any, **arguments: Any) -> Any:
        try:
            return function(*args, **arguments)
        except Exception:
            if compiling() or (tracer := _tracer((args, arguments))) is None:
                raise
        return tracer.create_proxy("call_function", public, args, arguments)

    public.__code__ = public.__code__.replace(co_name=function.__name__)  # Dynamo limits recompiles by code object
    return cast(Function, functools.update_wrapper(public, function))
