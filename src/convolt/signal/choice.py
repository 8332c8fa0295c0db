"""Picks the type of the sums, and the method."""

from functools import partial
from typing import Any, NamedTuple

from ..errors import ArgumentTypeError
from . import integers, nonfinite
from .direct import by_parts, direct
from .fourier import fourier, least_cost
from .records import Array, Method, Place, Run, Window

_WIDENED = {"float16": "float32", "bfloat16": "float32", "complex32": "complex64"}
_WHOLE = ("bool", "int", "uint")


class Types(NamedTuple):
    """The names of the operands' types and of the result's."""

    op: str
    x: str
    w: str
    result: str

    @classmethod
    def of(cls, op: str, library: Any, first: Any, second: Any) -> "Types":
        x, w = library.type_name(first), library.type_name(second)
        for name, dtype in ("in1", x), ("in2", w):
            if not dtype.startswith((*_WHOLE, "float", "bfloat", "complex", "object")) or "_" in dtype:
                raise ArgumentTypeError(f"{op}: {name} must hold booleans, integers, reals or complex, got {dtype}")
        try:
            return cls(op, x, w, library.type_name(library.promote(first, second)))
        except (TypeError, RuntimeError):
            raise ArgumentTypeError(f"{op}: {x} and {w} have no common type; cast one of the arrays") from None

    def swapped(self) -> "Types":
        return self._replace(x=self.w, w=self.x)


def chosen(window: Window, types: Types, method: str, place: Place) -> Run:
    if types.result.startswith(_WHOLE):
        return integers.exact(window, types.x, types.w, types.result, method, place)
    if types.result == "object":
        if method == "fft":
            raise ArgumentTypeError(f"{types.op}: method 'fft' needs arrays of a numeric type, got object")
        method = "direct"
    dtype, cast = _WIDENED.get(types.result, types.result), place.library.cast
    run = _floating(window, dtype, types, method, place)
    if types.x == types.w == dtype:
        return run
    if types.result == dtype:
        return lambda x, w: run(cast(x, dtype), cast(w, dtype))
    return lambda x, w: cast(run(cast(x, dtype), cast(w, dtype)), types.result)


def _floating(window: Window, dtype: str, types: Types, method: str, place: Place) -> Run:
    if method == "fft":
        return fourier(window, dtype, place).run
    is_complex = dtype.startswith("complex")
    real = f"float{int(dtype.removeprefix('complex')) // 2}" if is_complex else dtype
    parts = tuple(1 + name.startswith("complex") for name in (types.x, types.w))

    def whole(of_reals: Method) -> Method:
        return by_parts(of_reals, parts, window, place) if is_complex else of_reals

    summed = direct(window, real, place)
    plain = whole(summed)
    if method == "direct" or plain.cost <= least_cost(window, place):
        return plain.run
    transformed = fourier(window, dtype, place, checked=True)
    if plain.cost <= transformed.cost:
        return plain.run
    mended = whole(Method(partial(nonfinite.mended, window, real, summed, place), 0))

    def guarded(x: Array, w: Array) -> Array:
        y = transformed.run(x, w)
        return mended.run(x, w) if y is None else y

    return guarded
