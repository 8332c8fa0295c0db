"""What a kernel is written in. Running its Python function emits LLVM IR.

A `Value` is an integer, an address or a vector of the compiled code. Python's own `for` and `if` act while tracing,
so they unroll and specialise; `for i in loop(n)` and `with when(c)` are loops and branches of the compiled code.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ..host import Isa

Int = Any
"""A Python int while planning, a 64-bit `Value` while tracing. Addresses are integers too."""

WORD = 8  # bytes of an `Int`
I32, I64, POINTER = ir.IntType(32), ir.IntType(64), ir.PointerType()
_state = threading.local()


@contextmanager
def tracing(function: ir.Function, target: Isa) -> Iterator[None]:
    """Emit the body of `function`."""
    _state.entry, _state.isa = ir.IRBuilder(function.append_basic_block()), target
    _state.builder = ir.IRBuilder(body := function.append_basic_block())
    yield
    _state.entry.branch(body)
    _state.builder.ret_void()


def builder() -> ir.IRBuilder:
    return _state.builder


def isa() -> Isa:
    return _state.isa


def raw(value: Any, kind: ir.Type = I64) -> ir.Value:
    """The IR of a `Value`, or a Python number as a constant of `kind`."""
    if isinstance(value, Value):
        return value.ir
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def _operator(on_ints: str, on_floats: str = "", reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = (self.ir, raw(other, self.type))[:: -1 if reflected else 1]
        return Value(getattr(builder(), on_floats if self.floating else on_ints)(*operands))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        compare = builder().fcmp_ordered if self.floating else builder().icmp_signed
        return Value(compare(sign, self.ir, raw(other, self.type)))

    return apply


class Value:
    """Integers are signed; `//` and `%` round towards zero, and `>>` shifts in zeros."""

    def __init__(self, value: ir.Value) -> None:
        self.ir, self.type = value, value.type
        self.floating = not isinstance(getattr(self.type, "element", self.type), ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __lshift__, __rshift__ = map(_operator, ("and_", "or_", "shl", "lshr"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.ir) if self.floating else builder().neg(self.ir))

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.ir))

    def __abs__(self) -> "Value":
        return select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are not known while it is traced: use when() or select()")

    def __call__(self, *arguments: Any) -> None:
        """Call the routine at this address."""
        words = [raw(argument) for argument in arguments]
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(words))
        builder().call(builder().inttoptr(self.ir, kind.as_pointer()), words)

    def below(self, limit: Int) -> "Value":
        """0 <= self < limit, in one comparison."""
        return Value(builder().icmp_unsigned("<", self.ir, raw(limit)))

    def cast(self, how: str, kind: ir.Type) -> "Value":
        """Convert by the LLVM instruction `how`."""
        return Value(getattr(builder(), how)(self.ir, kind))


def select(condition: Value, yes: Any, no: Any) -> Value:
    kind = next((v.type for v in (yes, no) if isinstance(v, Value)), I64)
    return Value(builder().select(condition.ir, raw(yes, kind), raw(no, kind)))


def minimum(a: Value, b: Any) -> Value:
    """A NaN in `a` passes through."""
    return select(a > b, b, a)


def maximum(a: Value, b: Any) -> Value:
    """A NaN in `a` passes through."""
    return select(a < b, b, a)


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call one of LLVM's functions or the C library's."""
    module = builder().module
    kind = ir.FunctionType(result, [a.type for a in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def pointer(address: Int) -> ir.Value:
    return builder().inttoptr(raw(address), POINTER)


def load(address: Int, kind: ir.Type = I64) -> Value:
    return Value(builder().load(pointer(address), align=1, typ=kind))


def store(address: Int, value: Any) -> None:
    builder().store(raw(value), pointer(address), align=1)


def take_ticket(counter: Int) -> Value:
    """Add one to the word at `counter`, atomically, and return what it held."""
    return Value(builder().atomic_rmw("add", pointer(counter), I64(1), "monotonic"))


def answer_of(function: Value) -> Value:
    """What the C function `int function(void)` returns."""
    kind = ir.FunctionType(ir.IntType(32), [])
    return Value(builder().call(builder().inttoptr(function.ir, kind.as_pointer()), [])).cast("sext", I64)


def stack(nbytes: int) -> Value:
    """The address of room in the routine's frame."""
    room = _state.entry.alloca(I64, nbytes // WORD)
    room.align = 64
    return Value(builder().ptrtoint(room, I64))


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, initial: Any) -> None:
        self._slot = _state.entry.alloca(raw(initial).type)
        self.value = initial

    @property
    def value(self) -> Any:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Any) -> None:
        builder().store(raw(new), self._slot)


class Rows:
    """A table of integers at `address`, `width` to a row."""

    def __init__(self, address: Int, width: int) -> None:
        self.address, self.width = address, width

    @classmethod
    def local(cls, rows: int, width: int) -> "Rows":
        return cls(stack(rows * width * WORD), width)

    def at(self, row: Int, column: int = 0) -> Int:
        return self.address + row * (self.width * WORD) + column * WORD

    def __getitem__(self, row: Int) -> list[Value]:
        return [load(self.at(row, column)) for column in range(self.width)]

    def __setitem__(self, row: Int, values: Sequence[Int]) -> None:
        for column, value in enumerate(values):
            store(self.at(row, column), value)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


def either(condition: Value) -> Iterator[bool]:
    """`for holds in either(c)` traces its body twice: for where `c` holds, and for where it does not."""
    with builder().if_else(condition.ir) as branches:
        for holds, branch in zip((True, False), branches):
            with branch:
                yield holds


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop."""
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(stop: Int, start: Int = 0, step: Int = 1) -> Iterator[Value]:
    counter = Variable(start)
    with repeat(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def opaque(value: Value) -> Value:
    """The same value, hidden from LLVM, which would otherwise turn one offset shared by ten addresses into ten
    counters. A vector must fill a register."""
    kind = value.type
    register = "r" if kind == I64 else "v" if isa().triple.startswith("x86") else "w"
    return Value(builder().asm(ir.FunctionType(kind, [kind]), "", f"={register},0", [value.ir], side_effect=False))
