"""A digest of all the code and data that compiling some kernels and constants can reach, and of nothing else.

Triton's own hash misses intrinsics and the methods of constants, and varies with the kernels that a process met before.
Here a walk starts afresh from the given values. From a function it goes to the globals that it names. From an object it
goes to its fields, and from a class or a module to those members that some function on the way names as an attribute.
It reads what is in memory, so a file that is edited while a process runs cannot lend its name to the old code.
"""

import dataclasses
import dis
import hashlib
import sys
from collections.abc import Iterable
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import triton.language as tl

from .hooks import JITCallable

LIBRARIES = frozenset({"triton", "numpy", *sys.stdlib_module_names})  # their code is not walked
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


class _Code(NamedTuple):
    text: str
    globals: list[str]
    attributes: frozenset[str]


@cache
def _read(code: CodeType) -> _Code:
    """With the functions and comprehensions inside it. Strings count as attributes, for the sake of `getattr`."""
    inner = [_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    constants = [sorted(map(repr, c)) if type(c) is frozenset else c for c in code.co_consts if type(c) is not CodeType]
    text = repr((code.co_code, constants, code.co_names, code.co_varnames, code.co_argcount, [c.text for c in inner]))
    named = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    strings = (s for c in code.co_consts for s in (c if type(c) is tuple else (c,)) if type(s) is str)
    return _Code(
        hashlib.sha256(text.encode()).hexdigest(),
        sorted(named.union(*(c.globals for c in inner))),
        frozenset(code.co_names).union(strings, *(c.attributes for c in inner)),
    )


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


class _Walk:
    def __init__(self) -> None:
        self.words: list[str] = []
        self.seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not used again
        self.attributes: set[str] = set()
        self.members: list[dict[str, Any]] = []  # of each class and module, those not visited yet

    def visit(self, value: Any) -> None:
        kind, say = type(value), self.words.append
        if kind in _ATOMS:
            say(repr(value))
        elif isinstance(value, tuple | list):
            self.visit_all((kind, *value))
        elif isinstance(value, dict):
            self.visit_all((kind, *value.items()))
        elif isinstance(value, set | frozenset):
            self.visit_all((kind, *sorted(value, key=repr)))
        elif isinstance(value, JITCallable | FunctionType | ModuleType | type):
            self._definition(value)
        elif isinstance(value, tl.constexpr):
            self.visit_all((kind, value.value))
        elif isinstance(value, partial | cached_property):
            self.visit_all((value.func, getattr(value, "args", ()), getattr(value, "keywords", ())))
        elif isinstance(value, MethodType):
            self.visit_all((value.__func__, value.__self__))
        elif isinstance(value, BuiltinFunctionType):
            say(value.__qualname__)
        elif isinstance(value, property):
            self.visit(value.fget)
        elif _is_library(kind.__module__):
            self.visit(getattr(value, "__wrapped__", None) or repr(value))  # a cached function, a class method, a dtype
        elif dataclasses.is_dataclass(kind):  # a field that its text leaves out is for the planner alone
            self.visit_all((kind, *(getattr(value, f.name) for f in dataclasses.fields(value) if f.repr)))
        else:
            self.visit_all((kind, vars(value) if hasattr(value, "__dict__") else repr(value)))

    def visit_all(self, values: Iterable[Any]) -> None:
        self.words.append("(")
        for value in values:
            self.visit(value)
        self.words.append(")")

    def _definition(self, value: Any) -> None:
        if id(value) in self.seen:
            return self.words.append(f"#{self.seen[id(value)][0]}")
        self.seen[id(value)] = len(self.seen), value
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if _is_library(module):
            self.words.append(f"{module}.{value.__name__}")
        elif isinstance(value, ModuleType | type):
            self.members.append(dict(vars(value)))
            self.visit_all((getattr(value, "_fields", ()), getattr(value, "__bases__", ())))
        elif isinstance(value, JITCallable):  # its text has the annotations, which bytecode lacks
            self.visit_all((type(value), value.src, getattr(value, "noinline", None), value.fn))
        elif hasattr(value, "__wrapped__") and _is_library(value.__globals__.get("__name__")):
            self.visit(value.__wrapped__)
        else:
            code, scope = _read(value.__code__), value.__globals__
            self.attributes |= code.attributes
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self.visit_all((code.text, value.__defaults__, value.__kwdefaults__, *cells))
            self.visit_all(scope.get(name) for name in code.globals)  # a built-in gives None

    def finish(self) -> str:
        """A member may name further attributes, so this goes round until it meets no new one."""
        while wanted := [
            (i, name) for i, left in enumerate(self.members) for name in left if self._is_used(left, name)
        ]:
            for i, name in sorted(wanted):
                self.visit_all((i, name, self.members[i].pop(name)))
        return hashlib.sha256(" ".join(self.words).encode()).hexdigest()

    def _is_used(self, members: dict[str, Any], name: str) -> bool:
        """Python calls special methods without naming them."""
        if name.startswith("__"):
            return isinstance(members[name], FunctionType | staticmethod)
        return name in self.attributes


def fingerprint(*values: Any) -> str:
    walk = _Walk()
    walk.visit_all(values)
    return walk.finish()
