"""Numbers that note what is done with them, so that the same arithmetic can be repeated on others.

A `Symbol` is not an int, so no code can learn its value unseen. Arithmetic gives another symbol. A comparison gives
a plain bool, and leaves a guard that it came out so. Whatever needs the value itself (`int`, `hash`, `range`, `repr`)
gets it and leaves a guard on that value. A trace therefore holds for exactly those numbers that pass its guards.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

Number = TypeVar("Number", int, float)

MOST_LINES = 20000


class Line(NamedTuple):
    """`symbol` is `function(*operands)`. Without a function, this is the guard that `symbol` has its value."""

    symbol: "Symbol"
    function: Callable[..., Any] | None = None
    operands: Sequence[Any] = ()


class TooLong(Exception):
    """Repeating this much would save little."""


class Trace:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.open = True
        self._known: dict[tuple[Any, ...], Symbol] = {}

    def note(self, function: Callable[..., Any], *operands: Any) -> "Symbol":
        assert self.open, "a symbol outlived its trace"
        if len(self.lines) > MOST_LINES:
            raise TooLong
        symbol = Symbol(self, function(*[o.value if type(o) is Symbol else o for o in operands]))
        self.lines.append(Line(symbol, function, operands))
        return symbol

    def once(self, function: Callable[..., Any], numbers: Sequence[Any]) -> "Symbol":
        """`note`, unless the same has been computed already."""
        key = function, *[id(n) if type(n) is Symbol else (n, type(n)) for n in numbers]
        if key not in self._known:
            self._known[key] = self.note(function, *numbers)
        return self._known[key]

    def close(self) -> None:
        """Lines and symbols refer to each other, so this also frees them at once."""
        self.lines, self._known, self.open = [], {}, False


def plain(number: Any) -> Any:
    """The value of a symbol that a guard has fixed; anything else as it is."""
    return number.value if type(number) is Symbol and number.fixed else number


def apply(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function(*numbers)` as one operation, for a function that would otherwise fix its arguments."""
    if Symbol not in map(type, numbers):
        return function(*numbers)
    for number in numbers:
        if type(number) is Symbol and not number.fixed:
            return plain(number.trace.once(function, [*map(plain, numbers)]))
    return function(*map(plain, numbers))


def gcd(*numbers: int) -> int:
    return apply(math.gcd, *numbers)


def least(*numbers: Any) -> Any:
    """`min`, for where it often changes sides: that would end a recording each time."""
    return apply(min, *numbers)


def most(*numbers: Any) -> Any:
    return apply(max, *numbers)


def _sum(*numbers: float) -> float:
    return sum(numbers)


def total(numbers: Iterable[float]) -> float:
    """`sum` for floats. From Python 3.12 on, `sum` rounds plain floats otherwise than anything else."""
    return apply(_sum, *numbers)


def distinct(numbers: Iterable[Number]) -> list[Number]:
    """In place of a set, which would fix them."""
    found: list[Number] = []
    for number in numbers:
        if number not in found:
            found.append(number)
    return found


def _binary(function: Callable[[Any, Any], Any], neutral: int | None = None, reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        if type(other) in (int, bool) and type(self.value) is int:
            if other == neutral:
                return plain(self)
            if other == 0 and function is operator.mul:
                return 0
        return apply(function, other, self) if reflected else apply(function, self, other)

    return method


def _arithmetic(function: Callable[[Any, Any], Any], right: int | None = None, left: int | None = None) -> Any:
    """An operator and its reflection, given the integers that change nothing on either side."""
    return _binary(function, right), _binary(function, left, reflected=True)


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: fix(apply(function, self, other)) if isinstance(other, int | float) else NotImplemented


def _unary(function: Any) -> Any:
    return lambda self, *others: apply(function, self, *others)


def _fixing(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(fix(self), *others)


def fix(number: Any) -> Any:
    """The plain value, on which the trace now depends."""
    if type(number) is not Symbol:
        return number
    if not number.fixed:
        assert number.trace.open, "a symbol outlived its trace"
        number.trace.lines.append(Line(number))
        number.fixed = True
    return number.value


class Symbol:
    __slots__ = ("fixed", "trace", "value")

    def __init__(self, trace: Trace, value: Any) -> None:
        self.trace, self.value, self.fixed = trace, value, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the value."""
        return type(self.value)

    __add__, __radd__ = _arithmetic(operator.add, 0, 0)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0)
    __mul__, __rmul__ = _arithmetic(operator.mul, 1, 1)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, 1)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow, 1)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, 0)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, 0)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_, 0, 0)
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __neg__, __abs__, __round__ = map(_unary, (operator.neg, abs, round))
    __ceil__, __floor__, bit_length = map(_unary, (math.ceil, math.floor, int.bit_length))
    __index__, __int__, __float__ = map(_fixing, (operator.index, int, float))
    __hash__, __repr__, __format__ = map(_fixing, (hash, repr, format))

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self
