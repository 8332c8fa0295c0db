"""The CUDA back end's step: a kernel, its grid, and arguments that have no addresses yet."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from triton import JITFunction

from ....problem import Buffer, View
from ....problem.symbols import Symbol, apply

LAUNCH_COST = 2.0  # microseconds that one more kernel adds
MAX_TMA_STRIDE = 2**40  # bytes


@dataclass(frozen=True)
class Const:
    """A compile-time value inside a tuple argument."""

    value: Any


class Wide(int):
    """An integer passed in 64 bits whatever its value."""

    def __new__(cls, value: Any) -> "Wide":
        return apply(cls, value) if type(value) is Symbol else super().__new__(cls, value)


@dataclass(frozen=True)
class Written:
    """A view that the kernel writes."""

    view: View


@dataclass(frozen=True)
class Address:
    """Where a view starts, as a 64-bit integer: the compiled kernel is the same for any type and alignment."""

    view: View
    written: bool = False


class Windows(NamedTuple):
    """TMA's im2col mode: `pixels` windows, whose first taps run from `lower` to size - 1 + `upper` by `steps`."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]
    pixels: int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of a view whose last axis is contiguous. Axes run from outermost to innermost, as in views.

    `box` is one copy's shape, or with `windows` only its channels. `swizzle` is 0, 32, 64 or 128 bytes.
    With `tf32`, loads round float32 to the nearest TF32.
    """

    view: View
    box: tuple[int, ...]
    swizzle: int = 0
    windows: Windows | None = None
    written: bool = False
    tf32: bool = False


def tma_addressable(view: View) -> bool:
    """TMA needs a contiguous last axis, and rows at multiples of 16 bytes."""
    outer = [s for n, s in zip(view.shape[:-1], view.strides[:-1]) if n > 1]
    return view.vector(-1) * view.itemsize == 16 and all(0 < s * view.itemsize < MAX_TMA_STRIDE for s in outer)


def view_of(argument: Any) -> View | None:
    """The memory that an argument points to, if any."""
    kind = type(argument)
    return argument if kind is View else argument.view if kind in (Written, TensorMap, Address) else None


def text_of(value: Any) -> str:
    """A constant as text that is the same in every process."""
    if isinstance(value, tuple):
        return f"{getattr(value, '_fields', '')}({', '.join(map(text_of, value))})"
    return f"{value.fn.__module__}.{value.fn.__qualname__}" if isinstance(value, JITFunction) else repr(value)


class Flat(NamedTuple):
    """Arguments, in one quick pass: the values `passed` at run time, and the `form`, which is all but those."""

    passed: list[Any]
    form: list[object]

    def add(self, values: Iterable[Any]) -> None:
        passed, form = self
        for value in values:
            kind = value.__class__
            if kind is Const:
                form.append(value.value if value.value.__class__ is int else text_of(value.value))
            elif kind is View or kind is Written:
                view = value if kind is View else value.view
                passed.append(value)
                form.append((view.dtype, view.align == 16))
            elif isinstance(value, tuple):
                form.append(kind)
                self.add(value)
                form.append(())
            elif kind is TensorMap:
                passed += value, 0, 0  # Triton adds two unused parameters
                form.append(kind)
            elif kind is Wide or kind is Address:
                passed.append(value)
                form.append(Wide)
            elif value is None:
                form.append(None)
            else:
                passed.append(value)
                form.append(kind if -(2**31) <= value < 2**31 else (kind,))


@dataclass(frozen=True)
class Launch:
    """`arguments` holds every parameter of `kernel` by name.

    A `View` or `Written` becomes a pointer, known to be 16-byte aligned where it is. An int takes 32 bits unless
    it is `Wide` or too large, and a float is a float32; the compiler learns nothing of their values. Tuples,
    named or not, may nest. None, a `Const`, and parameters annotated `tl.constexpr` are compile-time.
    `shared` is the shared memory that a thread-level kernel manages itself. A kernel launched with `pdl` calls
    `pdl_wait` before it touches global memory, so that it can start while the one before is still running.
    """

    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    shared: int = 0
    cluster: int = 1
    pdl: bool = False

    def leaves(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Each argument outside any tuple, with its path; compile-time ones as `Const`."""

        def walk(path: tuple[int, ...], value: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
            if isinstance(value, tuple) and not isinstance(value, View):
                for i, item in enumerate(value):
                    yield from walk((*path, i), item)
            else:
                yield path, Const(None) if value is None else value

        for i, parameter in enumerate(self.kernel.params):
            value = self.arguments[parameter.name]
            yield from walk((i,), Const(value) if parameter.is_constexpr else value)

    @cached_property
    def flat(self) -> Flat:
        flat, arguments = Flat([], []), self.arguments
        flat.add(Const(arguments[p.name]) if p.is_constexpr else arguments[p.name] for p in self.kernel.params)
        return flat

    def parameters(self) -> list[Any]:
        """The compiled kernel's parameters. Triton adds two unused ones at the end."""
        return [*self.flat.passed, 0, 0]

    @cached_property
    def _buffers(self) -> tuple[list[Buffer], list[Buffer]]:
        reads: list[Buffer] = []
        writes: list[Buffer] = []
        pending = list(self.arguments.values())
        while pending:
            value = pending.pop()
            if type(value) is Const or type(value) is int:
                continue
            if isinstance(value, View):
                reads.append(value.buffer)
            elif isinstance(value, tuple):
                pending += value
            elif isinstance(value, Written | TensorMap | Address):
                (writes if getattr(value, "written", True) else reads).append(value.view.buffer)
        return reads, writes

    @property
    def reads(self) -> list[Buffer]:
        return self._buffers[0]

    @property
    def writes(self) -> list[Buffer]:
        return self._buffers[1]

    def __str__(self) -> str:
        reads, writes = (", ".join(sorted({b.name for b in buffers})) for buffers in self._buffers)
        grid = " x ".join(map(str, self.grid))
        return f"{self.kernel.__name__}: {reads or 'nothing'} -> {writes}; {grid} blocks of {self.warps} warps"
