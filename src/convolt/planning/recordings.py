"""Repeats what the planner did for some lengths on others, without the planner.

A pure function runs on `Symbol`s. The arithmetic that its result and its decisions rest on becomes one straight
Python function, which gives the very result that the original would, or else says which decision came out otherwise.
That exit leads to another recording. So the answer never depends on what has been recorded; only the time does.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from typing import Any

from ..problem.symbols import Line, Symbol, TooLong, Trace, plain

Replay = Callable[..., tuple[int, Any]]
MOST_RECORDINGS = 2048


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _record(kind: type, state: dict[str, Any]) -> Any:
    record: Any = object.__new__(kind)
    record.__dict__.update(state)
    return record


# What needs no call in the source of a replay: the text before the operands, and that between them.
_SPELLINGS: dict[Any, tuple[str, str]] = {operator.neg: ("-", ""), _tuple: ("", ", ")} | {
    getattr(operator, name): ("", f" {sign} ")
    for name, sign in zip(
        ("add", "sub", "mul", "floordiv", "truediv", "mod", "lt", "le", "eq", "ne", "gt", "ge"),
        ("+", "-", "*", "//", "/", "%", "<", "<=", "==", "!=", ">", ">="),
    )
}


def _parts(value: Any) -> list[Any]:
    """What a structure holds: for a dataclass, its cached properties too. Other classes must hold no symbols."""
    if isinstance(value, tuple | list | frozenset):
        return [*value]
    if type(value) is dict:
        return [part for pair in value.items() for part in pair]
    if not dataclasses.is_dataclass(type(value)):
        return []
    return [vars(value)] if hasattr(value, "__dict__") else [getattr(value, f.name) for f in dataclasses.fields(value)]


class _Rebuilder:
    """Gives one symbol for a whole structure with symbols in it. A part without any is shared by all replays."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.done = trace, dict[int, Any]()

    def __call__(self, value: Any) -> Any:
        if type(value) in (int, str, Symbol):
            return plain(value)
        if id(value) not in self.done:
            self.done[id(value)] = self._rebuilt(value, type(value))
        return self.done[id(value)]

    def _made(self, function: Callable[..., Any], *parts: Any) -> Any:
        return self.trace.note(function, *parts) if Symbol in map(type, parts) else function(*parts)

    def _rebuilt(self, value: Any, kind: type) -> Any:
        olds = _parts(value)
        parts = [*map(self, olds)]
        if Symbol not in map(type, parts) and all(map(operator.is_, parts, olds)):
            return value
        if kind is dict:
            parts = [self._made(_tuple, *pair) for pair in zip(parts[::2], parts[1::2])]
        elif dataclasses.is_dataclass(kind):
            return self._made(_record, kind, *parts) if hasattr(value, "__dict__") else self._made(kind, *parts)
        items = self._made(_tuple, *parts)
        if hasattr(kind, "_fields"):
            return self._made(tuple.__new__, kind, items)
        return items if kind is tuple else self._made(kind, items)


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
    names, constants = dict[int, str](), dict[str, Any]()

    def name(value: Any) -> str:
        if type(value) is int:
            return repr(value)
        if id(value) not in names:
            names[id(value)] = f"v{len(names)}"
            if type(value) is not Symbol:
                constants[names[id(value)]] = value
        return names[id(value)]

    source = [f"def replay({', '.join(map(name, inputs))}):"]
    for symbol, function, operands in _needed(lines, result):
        own, value = name(symbol), symbol.value
        if function is None:
            failed = f"not {own}" if value is True else own if value is False else f"{own} != {name(value)}"
            source.append(f" if {failed}: return {len(source)}, {own}")
        else:
            before, between = _SPELLINGS.get(function) or (name(function), ", ")
            source.append(f" {own} = {before}({between.join(map(name, operands))}{',' * (function is _tuple)})")
    exec("\n".join([*source, f" return 0, {name(result)}"]), constants)
    return constants.pop("replay")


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

    def count(self, place: Hashable) -> int:
        """Note a miss, and say how many there have been."""
        if len(self._made) >= MOST_RECORDINGS or len(self._misses) >= 8 * MOST_RECORDINGS:
            self._made, self._misses = {}, {}
        self._misses[place] = misses = self._misses.get(place, 0) + 1
        return misses

    def record(
        self,
        place: Hashable,
        numbers: Sequence[int],
        function: Callable[..., Any],
        expected: Any = None,
        refusals: tuple[type[Exception], ...] = (),
    ) -> None:
        """Record `function(*numbers)`, which must depend on the numbers and the key alone.

        Code that asks for a number's very `type` can tell a symbol from it. Where that may happen, give the `expected`
        result, and the `refusals` that it may raise.
        """
        # What is too long, or asks more of a number than a symbol can do, is simply planned each time.
        with closing(Trace()) as trace, suppress(TooLong, TypeError, AttributeError, *refusals):
            inputs = [Symbol(trace, number) for number in numbers]
            result = _Rebuilder(trace)(function(*inputs))
            replay = _compiled(trace.lines, inputs, result)
            if expected is None or repr(replay(*numbers)) == repr((0, expected)):
                self._made[place] = replay
