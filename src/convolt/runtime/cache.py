"""The one cache of programs, and the way from a call's arrays through it.

A key holds all that planning depends on: the call, the options in force, each array's traits, and the precision.
`run` builds it here. PyTorch's quick paths build theirs in the pass that makes their own checks.
"""

import operator
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from .. import settings
from ..arrays import Library, find, library_of
from ..caches import keep
from ..errors import ArgumentTypeError
from ..problem import Call, GemmCall
from ..settings import Options
from .program import Program
from .tuning import tune

MOST_PROGRAMS = 1024
programs: dict[Hashable, Program] = {}


def remember(key: Hashable, program: Program) -> Program:
    return keep(programs, MOST_PROGRAMS, key, program)


def library_for(call: Call, arrays: Sequence[Any]) -> tuple[Library, Any]:
    """The one library that all the arrays belong to, and the first of them."""
    first, like, library = call.operands[0], None, None
    for name, array in zip(call.operands, arrays):
        if array is None or type(array) is type(like):
            continue
        if like is None:
            first, like, library = name, array, library_of(call.name, name, array)
        elif library_of(call.name, name, array) is not library:
            raise ArgumentTypeError(
                f"{call.name}: {name} is a {type(array).__module__}.{type(array).__name__}, expected the same kind "
                f"of array as {first}, a {type(like).__module__}.{type(like).__name__}"
            )
    return library or library_of(call.name, first, None), like


@lru_cache(64)
def _at(precision: str, options: Options) -> Options:
    return options._replace(precision=precision)


def effective(call: Call, library: Library, like: Any) -> Options:
    """The options in force, with the precision settled."""
    options = settings.current()
    return options if options.precision else _at(library.precision(like, type(call) is GemmCall), options)


def planned(call: Call, library: Library, like: Any, arrays: Sequence[Any], addresses: list[int]) -> Program:
    """A new program for these plain arrays, under the options in force."""
    specs = [None if array is None else library.spec(array) for array in arrays]
    program = Program(call, specs, effective(call, library, like))
    if program.options.tune:
        tune(program, library, like, addresses)
    return program


def run(call: Call, arrays: Sequence[Any]) -> Any:
    """The call's result, or a tuple of several, from arrays in the order of `call.operands`. No autograd."""
    library: Any = None
    key: list[Any] = [call, settings.current()]
    like, addresses = None, []
    for array in arrays:
        if array is None:
            key.append(None)
            continue
        if like is None:
            library, like = find(type(array)) or library_for(call, arrays)[0], array
        elif type(array) is not type(like) and find(type(array)) is not library:
            library_for(call, arrays)  # refuses the mix
        traits, address = library.inspect(array)
        key.append(traits)
        addresses.append(address)
    if like is None:
        library_for(call, arrays)
    key.append(library.precision(like, type(call) is GemmCall))
    program = programs.get(found := tuple(key))
    if program is None:
        plain = [None if array is None else library.plain(array) for array in arrays]
        if any(map(operator.is_not, plain, arrays)):
            return run(call, plain)
        program = remember(found, planned(call, library, like, arrays, addresses))
    return program.run(library, like, addresses)
