"""Compile-time tables: what a plan works out in Python, such as which registers to multiply, for a kernel to unroll."""

import hashlib

import triton.language as tl


class Table:
    """Plain attributes that a kernel reads at compile time."""

    def __repr__(self) -> str:
        return repr(vars(self))


class Constants:
    """A `Table` as a kernel argument. Its text, which keys the compiled kernel, is a digest of the table's."""

    def __init__(self, table: Table) -> None:
        self._text = type(table).__name__ + hashlib.sha256(repr(table).encode()).hexdigest()[:24]
        for name, value in vars(table).items():
            if isinstance(value, Table | int):
                value = tl.constexpr(Constants(value) if isinstance(value, Table) else value)
            setattr(self, name, value)

    def __repr__(self) -> str:
        return self._text
