"""Learns an elementwise function, and its derivative, by watching PyTorch compute them on a few numbers.

So there is no list of activations: anything that decomposes into the operators below is served.
"""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache, reduce
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from ...graph.operators.elementwise import Formula
from ...graph.values import Graph, Unsupported, Value, expression_of
from ...problem.expression import FUNCTIONS

PROBE = (2, 3, 4, 5, 6)  # sizes that differ, so that nothing which moves elements can look elementwise


class Slot(NamedTuple):
    """Stands for tensor operand number `place` among a function's arguments."""

    place: int
    boolean: bool


def _number(x: Value) -> Value:
    return x.where(1.0, 0.0) if x.dtype == "bool" else x


def _truth(x: Value) -> Value:
    return x if x.dtype == "bool" else x.apply("ne", 0)


def _power(x: Value, exponent: Value) -> Value:
    power = float(exponent.detail) if exponent.op == "constant" else math.nan
    if power in (0.5, -0.5):
        return x.apply("sqrt" if power > 0 else "rsqrt")
    if power not in range(-8, 9):
        raise Unsupported("a power is not a small whole number or a square root")
    product = (
        reduce(mul, [x] * abs(int(power)), x.graph.constant(1.0)) if not power else reduce(mul, [x] * abs(int(power)))
    )
    return 1 / product if power < 0 else product


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x.apply("maximum", min) if min else x
    return x.apply("minimum", max) if max else x


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Unsupported("a division rounds")
    return x * (1 / float(y.detail)) if y.op == "constant" and float(y.detail) else x / y  # as PyTorch's kernel does


def _named(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].apply(name, *operands[1:])


def _logical(name: str) -> Callable[..., Value]:
    return lambda *operands: _named(name)(*map(_truth, operands))


_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: _named(name) for name in (*FUNCTIONS, "mul", "neg", "abs", "minimum", "maximum")},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "relu": lambda x: x.apply("maximum", 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    **dict.fromkeys(("sgn", "sign"), lambda x: _number(x > 0) - _number(x < 0)),
}
# Steps that jump are left to PyTorch unless they are comparisons: without its roundings, `floor` could be off by one.
_PREDICATES: dict[str, Callable[..., Value]] = {
    **{name: _named(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "isnan": lambda x: x.apply("ne", x),
    **{f"{kind}_{name}": _logical(name) for kind in ("logical", "bitwise") for name in ("and", "or", "not")},
}
_COPIES = ("alias", "detach", "clone", "_to_copy", "convert_element_type")
_FILLS = {"empty_like": math.nan, "zeros_like": 0.0, "ones_like": 1.0, "zeros": 0.0, "new_zeros": 0.0, "new_ones": 1.0}


class _Watcher(TorchDispatchMode):
    """Knows each tensor by its memory, so that aliases and writes in place need no special care."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.graph, self.shape, self.seen = Graph(), shape, False
        self._values: dict[int, tuple[Value, Tensor]] = {}

    def probe(self, name: Hashable, boolean: bool = False) -> Tensor:
        tensor = torch.ones(self.shape, dtype=torch.bool if boolean else torch.float32, device="cpu")
        return self.bind(tensor, self.graph.input(name, (1,), "bool" if boolean else "float32"))

    def bind(self, tensor: Any, value: Value) -> Tensor:
        fits = isinstance(tensor, Tensor) and tensor.shape in ((), self.shape) and tensor.is_cpu
        if not fits or tensor.dtype != (torch.bool if value.dtype == "bool" else torch.float32):
            raise Unsupported("it is not elementwise arithmetic")
        self._values[tensor.data_ptr()] = value, tensor  # which keeps the address from being used again
        return tensor

    def value(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self._values[x.data_ptr()][0] if x.data_ptr() in self._values else self.graph.constant(float(x))
        return self.graph.constant(float(x)) if isinstance(x, int | float) else x

    def _step(self, name: str, args: Any, kwargs: Any) -> Value | None:
        values, named = [self.value(x) for x in args], {key: self.value(x) for key, x in kwargs.items()}
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*(_number(x) if isinstance(x, Value) else x for x in values), **named)
        if name in _PREDICATES:
            return _PREDICATES[name](*values)
        if name == "where":
            return values[0].where(*values[1:])
        if name == "masked_fill":
            return values[1].where(values[2], values[0])
        if name in _COPIES:
            return _number(values[0]) if torch.float32 in (*args[1:], kwargs.get("dtype")) else values[0]
        if name in ("scalar_tensor", "full_like", "full", "fill", "copy"):
            return values[name != "scalar_tensor"]
        return self.graph.constant(_FILLS[name]) if name in _FILLS else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self.seen = kwargs or {}, True
        name = func.overloadpacket.__name__
        if func.namespace not in ("aten", "prims") or "out" in kwargs:
            raise Unsupported(f"{func} is not served")
        if value := self._step(name.removesuffix("_"), args, kwargs):
            return self.bind(func(*args, **kwargs), value)
        pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), func._overloadname, None)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if pure not in decomposition_table or torch.Tag.nondeterministic_seeded in func.tags or func.is_view:
                raise Unsupported(f"{func} is not served")
            result = decomposition_table[pure](*args, **kwargs)
        return self.bind(args[0], self.value(result)) if name.endswith("_") else result


@lru_cache(4096, typed=True)
def formula(
    function: Callable[..., Any], args: tuple, kwargs: tuple, rank: int, recorded: bool
) -> tuple[Formula, bool]:
    """Of `function(*args, **dict(kwargs))`, whose tensors are `Slot`s; and whether its result is boolean."""
    slots: dict[int, Slot] = {}
    slots |= {slot.place: slot for slot in (*args, *dict(kwargs).values()) if isinstance(slot, Slot)}
    watcher = _Watcher(PROBE[:rank] or PROBE[:1])
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)  # the user's must not see the probes
    with torch.inference_mode(False), torch.set_grad_enabled(recorded), torch.autocast("cpu", enabled=False), hooks:
        probes = [watcher.probe(i, slots[i].boolean).requires_grad_(not slots[i].boolean) for i in range(len(slots))]
        inputs, seed = [watcher.value(probe) for probe in probes], watcher.probe("gradient")
        copies = [watcher.bind(probe.clone(), value) for probe, value in zip(probes, inputs)]  # may be written in place

        def filled(arguments: Any) -> Any:
            return [copies[x.place] if isinstance(x, Slot) else x for x in arguments]

        with watcher:
            result = function(*filled(args), **dict(zip(dict(kwargs), filled(dict(kwargs).values()))))
        if not (watcher.seen and isinstance(result, Tensor) and result.shape == watcher.shape):
            raise Unsupported("it is not elementwise arithmetic")
        value = watcher.value(result)
        found = Formula(expression_of([value], given=inputs)[0])
        if recorded and result.requires_grad:
            numbers = [i for i, probe in enumerate(probes) if probe.requires_grad]
            with watcher:
                parts = torch.autograd.grad(result, [probes[i] for i in numbers], seed, allow_unused=True)
            reached = {i: watcher.value(part) for i, part in zip(numbers, parts) if part is not None}
            derivative = expression_of(list(reached.values()), given=[*inputs, watcher.value(seed)])[0]
            found = Formula(found.function, derivative, tuple(reached))
    return found, value.dtype == "bool"
