"""Repeats what the planner did for some lengths on others, without the planner.

A pure function runs on `Symbol`s. The arithmetic that its result and its decisions rest on becomes one straight
Python function, which gives the very result that the original would, or else says which decision came out otherwise.
That exit leads to another recording. So the answer never depends on what has been recorded; only the time does.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from ..problem.symbols import Line, Symbol, TooLong, Trace, plain

Replay = Callable[..., tuple[int, Any]]
MOST_RECORDINGS = 2048
WORTH_RECORDING = 3  # misses at one place; a recording takes about ten times as long as planning
_OPERATORS = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//", operator.truediv: "/"},
    **{operator.lt: "<", operator.le: "<=", operator.eq: "==", operator.ne: "!=", operator.gt: ">", operator.ge: ">="},
}


def _collection(kind: type, *items: Any) -> Any:
    return tuple.__new__(kind, items) if issubclass(kind, tuple) else kind(items)


def _mapping(*pairs: Any) -> dict[Any, Any]:
    return dict(zip(pairs[::2], pairs[1::2]))


def _record(kind: type, state: dict[str, Any]) -> Any:
    record: Any = object.__new__(kind)
    record.__dict__.update(state)
    return record


def _rebuilt(value: Any, trace: Trace, done: dict[int, Any]) -> Any:
    """A symbol for the value with numbers in place of its symbols, or if none of them varies, just that value.

    It looks into tuples, lists, frozen sets, dicts and dataclasses, cached properties included.
    """
    kind = type(value)
    if kind is int or kind is str or kind is Symbol:
        return plain(value)
    if id(value) not in done:
        build: Callable[..., Any]
        if isinstance(value, tuple | list | frozenset):
            build, parts = partial(_collection, kind), list(value)
        elif isinstance(value, dict):
            build, parts = _mapping, [part for pair in value.items() for part in pair]
        elif not hasattr(kind, "__dataclass_fields__"):
            return value
        elif hasattr(value, "__dict__"):
            build, parts = partial(_record, kind), [vars(value)]
        else:
            build, parts = kind, [getattr(value, field.name) for field in dataclasses.fields(value)]
        found = [_rebuilt(part, trace, done) for part in parts]
        if any(type(part) is Symbol for part in found):
            done[id(value)] = trace.note(build, *found)
        else:
            done[id(value)] = value if all(map(operator.is_, found, parts)) else build(*found)
    return done[id(value)]


def _needed(lines: Sequence[Line], result: Any) -> list[Line]:
    """The guards, and the lines on which they and the result depend."""
    wanted, kept = {id(result)}, []
    for line in reversed(lines):
        if line.function is None or id(line.symbol) in wanted:
            wanted.update(map(id, (line.symbol, *line.operands)))
            kept.append(line)
    return kept[::-1]


def _compiled(lines: Sequence[Line], inputs: Sequence[Symbol], result: Any) -> Replay:
    """A function of the inputs that gives (0, the result), or the number of the guard that failed and its value."""
    names, constants = {id(symbol): f"v{i}" for i, symbol in enumerate(inputs)}, dict[str, Any]()

    def name(value: Any) -> str:
        if type(value) in (int, bool):
            return repr(value)
        if id(value) not in names:
            names[id(value)] = f"v{len(names)}"
            if type(value) is not Symbol:
                constants[names[id(value)]] = value
        return names[id(value)]

    source = [f"def replay({', '.join(map(name, inputs))}):"]
    for symbol, function, operands in _needed(lines, result):
        if function is None:
            source.append(f" if {name(symbol)} != {name(symbol.value)}: return {len(source)}, {name(symbol)}")
        elif function in _OPERATORS:
            source.append(f" {name(symbol)} = {name(operands[0])} {_OPERATORS[function]} {name(operands[1])}")
        else:
            source.append(f" {name(symbol)} = {name(function)}({', '.join(map(name, operands))})")
    exec("\n".join([*source, f" return 0, {name(result)}"]), constants)
    return constants["replay"]


class Recordings:
    """Each has a place: its key, or the exit of another recording that leads to it."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Replay] = {}
        self._misses: dict[Hashable, int] = {}

    def replay(self, key: Hashable, numbers: Sequence[int]) -> tuple[Any, Hashable]:
        """The result; or None, and the place at which a recording is missing."""
        while recording := self._made.get(key):
            guard, value = recording(*numbers)
            if not guard:
                return value, key
            key = recording, guard, value
        return None, key

    def missed(self, place: Hashable, numbers: Sequence[int], function: Callable[..., Any]) -> None:
        """Record `function(*numbers)` if this place is in demand. It must depend on the numbers and the key alone."""
        if len(self._made) >= MOST_RECORDINGS or len(self._misses) >= 8 * MOST_RECORDINGS:
            self._made, self._misses = {}, {}
        self._misses[place] = misses = self._misses.get(place, 0) + 1
        if misses == WORTH_RECORDING:
            # What is too long, or asks more of a number than a symbol can do, is simply planned each time.
            with contextlib.closing(Trace()) as trace, contextlib.suppress(TooLong, TypeError, AttributeError):
                inputs = [Symbol(trace, number) for number in numbers]
                self._made[place] = _compiled(trace.lines, inputs, _rebuilt(function(*inputs), trace, {}))
