"""Importing this lets a `Launch` be pickled, to be compiled in another process.

A kernel that can be imported travels by name. Any other, such as one made from text at run time, travels as its source
and the values of the names in it.
"""

import ast
import copyreg
import importlib
import inspect
import linecache
import sys
from types import ModuleType
from typing import Any

from triton import JITFunction
from triton.experimental.gluon._runtime import GluonJITFunction


def _reduced(kernel: JITFunction) -> Any:
    function = kernel.fn
    module, name = function.__module__, function.__qualname__
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is kernel:
        return name
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    named = {node.id for node in ast.walk(ast.parse(kernel.src)) if isinstance(node, ast.Name)} & scope.keys()
    modules = {key: scope[key].__name__ for key in named if isinstance(scope[key], ModuleType)}
    values = {key: scope[key] for key in named - modules.keys()}
    return _rebuilt, (type(kernel), module, name, kernel.src, modules, values)


def _rebuilt(kind: type, module: str, name: str, source: str, modules: dict[str, str], values: dict[str, Any]) -> Any:
    filename = f"<{module}.{name} {hash(source):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # where Triton looks
    scope = {"__name__": module, **values, **{key: importlib.import_module(path) for key, path in modules.items()}}
    exec(compile(source, filename, "exec"), scope)
    function = scope[name.rpartition(".")[2]]
    function.__qualname__ = name
    return kind(function)


copyreg.pickle(JITFunction, _reduced)
copyreg.pickle(GluonJITFunction, _reduced)
