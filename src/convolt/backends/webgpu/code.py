"""Writes one WGSL shader, and collects the buffers and the run-time numbers that it needs."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...arrays.adapter import ALIGNMENT
from ...problem import Buffer, round_up
from ...problem.iteration_space import Access, IterationSpace

LARGEST = 3.4028235e38  # of float32; `struct` refuses more, which must become an infinity
TYPES = {"float32": "f32", "float16": "f16"}


class Binding(NamedTuple):
    """`nbytes` of a buffer, from `start` bytes past its address."""

    buffer: Buffer
    start: int
    nbytes: int
    writable: bool


class Bound(NamedTuple):
    """A binding in the shader: its name, its element type, and where the view's first element lies in it."""

    name: str
    type: str
    origin: int


def window(access: Access, space: IterationSpace) -> tuple[int, int]:
    """The start and the length, in bytes, of the binding that an access needs."""
    low, high = access.span(space.sizes)
    start = low - low % ALIGNMENT
    return start, round_up(high - start, 16)


def total(terms: Iterable[str]) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"


def times(a: str, b: str) -> str:
    return "0" if "0" in (a, b) else a if b == "1" else b if a == "1" else f"{a} * {b}"


class Code:
    """The body of `main`, in which `group` is the workgroup's number and `lane` the thread's within it.

    Sizes and strides go through `number`, so a new size gives the same text and compiles nothing.
    """

    def __init__(self, space: IterationSpace, threads: int) -> None:
        self.space, self.threads = space, threads
        self.bindings: list[Binding] = []
        self.declarations: list[str] = []
        self.numbers = bytearray()
        self._fields: list[str] = []
        self._lines: list[str] = []
        self._scopes: list[dict[str, str]] = [{}]

    def number(self, value: int) -> str:
        """A run-time i32. Offsets may wrap on the way, as long as their sum is in range."""
        return self._field("i32", struct.pack("I", value % 2**32))

    def real(self, value: float) -> str:
        """A run-time f32."""
        return self._field("f32", struct.pack("f", value if abs(value) < LARGEST else value * float("inf")))

    def factor(self, value: int) -> str:
        """As `number`, but 0 and 1 are spelled out so that they cost nothing."""
        return str(value) if value in (0, 1) else self.number(value)

    def _field(self, kind: str, value: bytes) -> str:
        self._fields.append(f"n{len(self._fields)}: {kind}")
        self.numbers += value
        return f"p.n{len(self._fields) - 1}"

    def bind(self, access: Access, vector: bool = False) -> Bound:
        """Temporaries share one buffer, and WebGPU lets a dispatch use a buffer in one way only: all are writable."""
        view, (start, nbytes) = access.view, window(access, self.space)
        writable = view.buffer.nbytes is not None or view.buffer is self.space.result.view.buffer
        self.bindings.append(Binding(view.buffer, start, nbytes, writable))
        number, kind = len(self.bindings), f"vec4<{TYPES[view.dtype]}>" if vector else TYPES[view.dtype]
        mode = "read_write" if writable else "read"
        self.declarations.append(f"@group(0) @binding({number}) var<storage, {mode}> data{number}: array<{kind}>;")
        return Bound(f"data{number}", kind, view.offset - start // view.itemsize)

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self._scopes) + text)

    def let(self, expression: str) -> str:
        """A name for the expression's value, which is computed once in a scope."""
        if expression.replace(".", "").isalnum():
            return expression
        for scope in self._scopes:
            if expression in scope:
                return scope[expression]
        name = self._scopes[-1][expression] = f"v{len(self._lines)}"
        self.line(f"let {name} = {expression};")
        return name

    def divide(self, value: str, divisor: str) -> tuple[str, str]:
        """Quotient and remainder of a value that is not negative."""
        quotient = self.let(f"i32(u32({value}) / u32({divisor}))")
        return quotient, self.let(f"{value} - {quotient} * {divisor}")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def text(self) -> str:
        half = any(access.view.dtype == "float16" for access in self.space.accesses)
        return "\n".join(
            [
                *(["enable f16;"] if half else []),
                f"struct Numbers {{ {', '.join(self._fields)} }}",
                "@group(0) @binding(0) var<uniform> p: Numbers;",
                *self.declarations,
                f"@compute @workgroup_size({self.threads})",
                "fn main(@builtin(workgroup_id) place: vec3u, @builtin(num_workgroups) grid: vec3u,",
                "        @builtin(local_invocation_index) local: u32) {",
                "  let group = i32((place.z * grid.y + place.y) * grid.x + place.x);",
                f"  let lane = i32(local) & {self.threads - 1};",
                *self._lines,
                "}\n",
            ]
        )
