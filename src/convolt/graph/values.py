"""The dataflow graph that fused networks are compiled from. Shapes are known; layouts are not chosen yet."""

import math
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from itertools import zip_longest
from typing import Any

from ..problem import ITEMSIZE
from ..problem.expression import ACROSS_CHANNELS, ELEMENTWISE, PREDICATES, Expression, Op
from ..problem.views import Shape

MOST_AXES = 5  # of a value that is computed with: batch, channels and three of space. Views may have more.
VIEWS = frozenset({"reshape", "permute", "narrow", "expand"})
REDUCTIONS = frozenset({"sums", "mean", "rstd"})
INLINE = ELEMENTWISE | ACROSS_CHANNELS | {"constant", "number", "coordinate", "take"}


class Unsupported(Exception):
    """The graph cannot express something; the message says what."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Value:
    """The result of `op`. Axis 0 is the batch and axis 1 the channels. `number` orders values as they were made.

    An `INLINE` value is a step of an `Expression`. It lives in registers, as float32, unless something needs it in
    memory, and only then does `dtype` matter. `VIEWS` look at their argument's memory. The others have their own:
      "input", "cat", "conv", "gemm", "gather", "sums"
      "mean" and "rstd", which always come as a pair.
    """

    graph: "Graph"
    number: int
    op: str
    args: tuple["Value", ...]
    detail: Any
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    @property
    def inline_args(self) -> tuple["Value", ...]:
        """The arguments that may be handed over in registers."""
        if self.op in REDUCTIONS:
            return self.args[:1]
        return self.args[1:] if self.op == "take" else self.args if self.op in INLINE else ()

    @property
    def memory_args(self) -> tuple["Value", ...]:
        if self.op in REDUCTIONS:
            return self.args[1:]
        return self.args[:1] if self.op == "take" else () if self.op in INLINE else self.args

    def __repr__(self) -> str:
        return f"%{self.number} = {self.op}({', '.join(f'%{a.number}' for a in self.args)}) {self.dtype}{self.shape}"

    def apply(self, op: str, *others: Any) -> "Value":
        return self.graph.elementwise(op, self, *others)

    def _reflected(self, op: str, other: Any) -> "Value":
        return self.graph.elementwise(op, other, self)

    __add__ = __radd__ = partialmethod(apply, "add")
    __mul__ = __rmul__ = partialmethod(apply, "mul")
    __sub__, __rsub__ = partialmethod(apply, "sub"), partialmethod(_reflected, "sub")
    __truediv__, __rtruediv__ = partialmethod(apply, "div"), partialmethod(_reflected, "div")
    __floordiv__, __neg__ = partialmethod(apply, "floordiv"), partialmethod(apply, "neg")
    __lt__, __gt__ = partialmethod(apply, "lt"), partialmethod(apply, "gt")
    __le__, __ge__ = partialmethod(apply, "le"), partialmethod(apply, "ge")
    __and__, __or__ = partialmethod(apply, "and"), partialmethod(apply, "or")

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        return self.apply("where", chosen, otherwise)

    def to(self, dtype: str) -> "Value":
        """The same numbers, in that type if they are stored."""
        if dtype == self.dtype:
            return self
        if self.op == "copy" and self.detail is None and self.args[0].shape == self.shape:
            return self.args[0].to(dtype)
        return self.graph.elementwise("copy", self, dtype=dtype)

    def copied(self, dtype: str) -> "Value":
        """The same numbers as a new value, which can be stored in a place of its own."""
        rank = len(self.shape)
        if rank > MOST_AXES:
            return self.reshape((self.size,)).copied(dtype).reshape(self.shape)
        return self.graph.add("copy", (self,), len(self.graph), self.shape, dtype)

    def broadcast(self, shape: Sequence[int]) -> "Value":
        return self if self.shape == tuple(shape) else self.graph.add("copy", (self,), None, shape, self.dtype)

    def reshape(self, shape: Sequence[int]) -> "Value":
        if self.shape == tuple(shape):
            return self
        if self.op == "reshape":
            return self.args[0].reshape(shape)
        return self.graph.add("reshape", (self,), None, shape, self.dtype)

    def permute(self, order: Sequence[int]) -> "Value":
        if not self.shape or list(order) == sorted(order):
            return self
        if self.op == "permute":
            return self.args[0].permute([self.detail[axis] for axis in order])
        shape, moved = [self.shape[axis] for axis in order], [axis for axis in order if self.shape[axis] > 1]
        if self.op == "reshape" and moved == sorted(moved) and order[-1] != 1:  # so that a later reshape can undo both
            return self.reshape(shape)
        return self.graph.add("permute", (self,), tuple(order), shape, self.dtype)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> "Value":
        if count == self.shape[axis]:
            return self
        return self.graph.add("narrow", (self,), (axis, start, step), resized(self.shape, axis, count), self.dtype)

    @property
    def in_memory(self) -> "Value":
        """A view of all of it, which is therefore stored, and not computed again by each of its users."""
        return self.graph.add("narrow", (self,), (0, 0, 1), self.shape, self.dtype)

    @property
    def turned(self) -> Shape | None:
        """If this is a computed value with its channels moved to the last axis, the order that puts them back."""
        if self.op == "permute" and self.detail[0] == 0 and self.detail[-1] == 1 and self.args[0].op != "input":
            return inverse(self.detail)
        return None

    def coordinate(self, axis: int) -> "Value":
        return self.graph.coordinate(self.shape, axis)

    def take(self, indices: dict[int, "Value"], fill: float = 0.0) -> "Value":
        """The elements at these indices along spatial axes, which count from the end; `fill` outside."""
        kept = [1 if axis in indices else n for axis, n in enumerate(self.shape, -len(self.shape))]
        shape = broadcast_shapes(tuple(kept), *(index.shape for index in indices.values()))
        taken = self.graph.add("take", (self, *indices.values()), (tuple(indices), repr(fill)), shape, self.dtype)
        return self.graph.add("copy", (taken,), "taken", shape, self.dtype)  # so that a "take" itself is never stored

    @property
    def source(self) -> "Value":
        """The tensor in memory that a pass reads for this leaf."""
        return self.args[0] if self.op == "take" else self


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast_shapes(*shapes: Shape) -> Shape:
    found: Shape = ()
    for shape in shapes:
        if not found:
            found = shape
        elif shape and shape != found:
            pairs = list(zip_longest(found[::-1], shape[::-1], fillvalue=1))
            if any(a != 1 and b != 1 and a != b for a, b in pairs):
                raise Unsupported(f"shapes {shapes} do not broadcast")
            found = tuple([b if a == 1 else a for a, b in pairs[::-1]])
    return found


class Graph:
    """Makes values, each distinct one once. Sizes are compared and never hashed, as they may be `Symbol`s."""

    def __init__(self) -> None:
        self._made: dict[Hashable, list[Value]] = {}
        self._count = 0
        self.tensors: set[Value] = set()  # what PyTorch would store, and so may be rounded to its type
        self.filters: set[Value] = set()
        self.effects: list[Value] = []  # moments that update running statistics, and so run even if unused

    def __len__(self) -> int:
        return self._count

    def add(self, op: str, args: Iterable[Value], detail: Hashable, shape: Sequence[int], dtype: str) -> Value:
        args, shape = tuple(args), tuple(shape)
        if 0 in shape:
            raise Unsupported("a tensor is empty")
        if len(shape) > MOST_AXES and op not in VIEWS and op not in ("cat", "input", "gather"):
            raise Unsupported(f"a tensor has more than {MOST_AXES} axes")
        name = detail if op in ("input", "constant") else self._count if op == "number" else None
        alike = self._made.setdefault((op, args, dtype, name), [])
        for value in alike:
            if value.detail == detail and value.shape == shape:
                return value
        alike.append(Value(self, self._count, op, args, detail, shape, dtype))
        self._count += 1
        return alike[-1]

    def input(self, name: Hashable, shape: Sequence[int], dtype: str) -> Value:
        return self.add("input", (), name, shape, dtype)

    def constant(self, number: float) -> Value:
        """Part of a kernel's source."""
        return self.add("constant", (), repr(number), (), "float32" if isinstance(number, float) else "int32")

    def number(self, number: float) -> Value:
        """A kernel's argument: for what follows from sizes, so that a new size compiles nothing."""
        # Each is distinct, or a kernel's source would depend on which of them happen to be equal.
        return self.add("number", (), (number, len(self)), (), "float32" if isinstance(number, float) else "int32")

    def coordinate(self, shape: Shape, axis: int) -> Value:
        """Each element's index along a spatial axis, which counts from the end."""
        if shape[axis] == 1:
            return self.constant(0)
        return self.add("coordinate", (), axis, resized((1,) * len(shape), axis, shape[axis]), "int32")

    def elementwise(self, op: str, *operands: Any, detail: Hashable = None, dtype: str | None = None) -> Value:
        """Python numbers take the kind of the values beside them. Shapes broadcast."""
        values = [x for x in operands[op == "where" :] if isinstance(x, Value)]
        whole = bool(values) and all(value.dtype == "int32" for value in values)
        args = [x if isinstance(x, Value) else self.constant(int(x) if whole else float(x)) for x in operands]
        if op in ("add", "sub", "mul", "div") and args[1].op == "constant":
            neutral = float(args[1].detail) == (op in ("mul", "div"))
            if neutral:
                return args[0].to(dtype or args[0].dtype)
        shape = broadcast_shapes(*(arg.shape for arg in args))
        # Scalars that are not in memory broadcast as they are; all else is brought to one rank.
        args = [
            arg.reshape((1,) * (len(shape) - len(arg.shape)) + arg.shape) if arg.shape or arg.op == "input" else arg
            for arg in args
        ]
        whole = op == "to_int" or (whole and op != "to_float")
        dtype = dtype or ("bool" if op in PREDICATES else "int32" if whole else "float32")
        if back := next((arg.turned for arg in args if arg.shape == shape and arg.turned), None):
            args = [self._unviewed(arg.permute(back)) for arg in args]
            return self.add(op, args, detail, [shape[axis] for axis in back], dtype).permute(inverse(back))
        return self.add(op, map(self._unviewed, args), detail, shape, dtype)

    def _unviewed(self, value: Value) -> Value:
        """A view needs memory, which a mask has only as numbers."""

        def numbers(mask: Value) -> Value:
            if mask.op in VIEWS:
                return self.add(mask.op, map(numbers, mask.args), mask.detail, mask.shape, "float32")
            return self.add("where", (mask, self.constant(1.0), self.constant(0.0)), None, mask.shape, "float32")

        if value.dtype != "bool" or value.op not in VIEWS:
            return value
        return self.add("ne", (numbers(value), self.constant(0.0)), None, value.shape, "bool")

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("cat", parts, axis, shape, parts[0].dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Value:
        flat = (math.prod(shape),) if len(shape) > MOST_AXES else shape
        return self.add("copy", (self.constant(0.0),), len(self), flat, dtype).reshape(shape)


def expression_of(
    results: Sequence[Value], loaded: Container[Value] = (), rounded: Container[Value] = (), given: Iterable[Value] = ()
) -> tuple[Expression, list[Value]]:
    """The steps that compute `results`, and their operands: those `given`, then what is `loaded` or is not inline.

    Values that are being stored are `rounded`, so that all their users see the same numbers, now and later.
    """
    ops: dict[Op, int] = {}
    operands = {value: i for i, value in enumerate(given)}
    steps: dict[Value, int] = {}

    def step(op: Op) -> int:
        return ops.setdefault(op, len(ops))

    def computed(value: Value) -> int:
        inputs = tuple(map(visit, value.inline_args))
        if value.op == "take":
            return step(Op("take", inputs, (operands.setdefault(value.args[0], len(operands)), *value.detail)))
        return inputs[0] if value.op == "copy" else step(Op(value.op, inputs, value.detail))

    def visit(value: Value) -> int:
        if value in steps:
            return steps[value]
        if value in rounded:
            exact = computed(value)
            steps[value] = exact if value.dtype == "float32" else step(Op("round", (exact,), value.dtype))
        elif value in loaded or value.op not in INLINE or value.op == "number":
            steps[value] = step(Op("operand", (), operands.setdefault(value, len(operands))))
        else:
            steps[value] = computed(value)
        return steps[value]

    found = tuple(map(visit, results))
    return Expression(tuple(ops), found), list(operands)


def ancestors(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The roots and all that they are computed from, short of what lies behind the `known`, in the order of making."""
    found, pending = set(), list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += () if value in known else value.args
    return sorted(found, key=lambda value: value.number)
