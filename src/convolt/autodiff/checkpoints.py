"""Gives a forward pass that PyTorch's checkpointing repeats the options that the first one had.

It repeats during the backward pass: on autograd's thread, or after the `options` block has ended.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from .. import settings


def _with_current_options(function: Callable[..., Any]) -> Callable[..., Any]:
    options = settings.current()

    def repeated(*args: Any, **kwargs: Any) -> Any:
        with settings.using(options):
            return function(*args, **kwargs)

    return repeated


@cache
def _install() -> None:
    from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

    forward, start = CheckpointFunction.forward, _CheckpointFrame.__init__

    @wraps(forward)
    def reentrant(ctx: Any, function: Any, *others: Any) -> Any:
        return forward(ctx, _with_current_options(function), *others)

    @wraps(start)
    def frame(self: Any, function: Any, *others: Any, **named: Any) -> None:
        start(self, _with_current_options(function), *others, **named)

    CheckpointFunction.forward, _CheckpointFrame.__init__ = staticmethod(reentrant), frame  # type: ignore[method-assign, assignment]


def follow() -> None:
    """From now on, if the program uses PyTorch. One that opens no `options` block is left as it is."""
    if sys.modules.get("torch"):
        _install()
