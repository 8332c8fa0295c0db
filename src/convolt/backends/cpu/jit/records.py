"""How a job, a nest of named tuples, reaches compiled code: as a block of words that is read back in the same shape.

Integers, floats (as their bits), addresses, routines and `Many` lists are run-time data. Only the shape of the nest is
compiled in, so one kernel serves every size.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ....problem import Buffer, View
from .compiler import Routine
from .language import WORD, Int, load, loop


class Address(NamedTuple):
    """A byte in one of the call's arrays or in its workspace."""

    buffer: Buffer | None = None
    offset: int = 0

    @classmethod
    def of(cls, view: View) -> "Address":
        return cls(view.buffer, view.offset * view.itemsize)


class Many(NamedTuple):
    """Records of one shape, however many. In a kernel, iterating over them is a run-time loop."""

    items: Sequence[Any]
    like: Any = None  # a record of that shape, if there may be none


def shape_of(value: Any) -> Any:
    kind = type(value)
    if kind is Many:
        return Many, shape_of(value.like or value.items[0])
    if kind is Address:
        return Address
    return (kind, *map(shape_of, value)) if isinstance(value, tuple) and kind is not Routine else int


def packed(job: Any, code: Callable[[Routine], int], slot: Callable[[Buffer], tuple[int, int]]) -> list[int]:
    """The job's words, with each `Many` as a count and a distance to its items, which follow."""
    words: list[int] = []
    pending: list[tuple[int, Many]] = []

    def add(record: Sequence[Any]) -> None:
        for value in record:
            kind = type(value)
            if kind is int or kind is bool:
                words.append(value)
            elif kind is float:
                words.extend(struct.unpack("q", struct.pack("d", value)))
            elif kind is Routine:
                words.append(code(value))
            elif kind is Address:
                place, shift = slot(value.buffer) if value.buffer else (0, 0)
                words.extend((place, shift + value.offset))
            elif kind is Many:
                pending.append((len(words), value))
                words.extend((len(value.items), 0))
            else:
                add(value)

    add(job)
    for at, many in pending:
        words[at + 1] = (len(words) - at) * WORD
        add(many.items)
    return words


def _size(shape: Any) -> int:
    if shape is int:
        return WORD
    return 2 * WORD if shape is Address or shape[0] is Many else sum(map(_size, shape[1:]))


class _Items:
    def __init__(self, shape: Any, at: Int, addresses: Int) -> None:
        self.shape, self.addresses = shape, addresses
        self.count, self.start = load(at), at + load(at + WORD)

    def __getitem__(self, index: Int) -> Any:
        return unpacked(self.shape, self.start + index * _size(self.shape), self.addresses)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in loop(self.count))


def unpacked(shape: Any, at: Int, addresses: Int) -> Any:
    """While tracing: the record whose words are at `at`, given the call's table of addresses."""
    if shape is int:
        return load(at)
    if shape is Address:
        return load(addresses + load(at) * WORD) + load(at + WORD)
    kind, *parts = shape
    if kind is Many:
        return _Items(parts[0], at, addresses)
    values, offset = [], 0
    for part in parts:
        values.append(unpacked(part, at + offset, addresses))
        offset += _size(part)
    return kind(*values) if hasattr(kind, "_fields") else kind(values)
