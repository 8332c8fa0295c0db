"""The frameworks' plug-ins, found by name on first use, as back ends are. They build on this package, not it on them.

Each is an attribute of this module, because Dynamo can read an attribute while it traces but cannot follow importlib.
"""

import importlib
from types import ModuleType

PLUG_INS = {"torch": "convolt.torch.autograd", "dynamo": "convolt.torch.dynamo", "jax": "convolt.jax.autodiff"}


def __getattr__(name: str) -> ModuleType:
    if name not in PLUG_INS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = importlib.import_module(PLUG_INS[name])
    return globals()[name]
