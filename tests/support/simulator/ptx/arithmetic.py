"""Instructions that compute each lane's result from that lane's registers."""

import operator
from functools import reduce

import ml_dtypes
import numpy as np

from .machine import instruction
from .memory import SHARED_WINDOW
from .parser import DTYPES, PAIRS, Not

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
UNARY = {
    "abs": np.abs,
    "neg": np.negative,
    "not": np.invert,
    "cnot": lambda a: a == 0,
    "popc": np.bitwise_count,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}


def _integer(kind):
    return DTYPES[kind].kind in "iub"


def _bits(kind):
    return 8 * DTYPES[kind].itemsize


def _lanewise(made, function, result=None, kinds=None):
    """`function` of the source operands, read as `kinds`, written as `result`; by default all are of the last type."""
    target, *sources = made.operands
    result, kinds = result or made.types[-1], kinds or made.types[-1:] * len(sources)
    pairs = list(zip(kinds, sources, strict=True))
    if any(isinstance(row, Not) for row in sources):
        return lambda w, mask: w.put(
            result, target, function(*[~w.file[k][r] if isinstance(r, Not) else w.file[k][r] for k, r in pairs]), mask
        )
    if len(pairs) == 2:
        (j, a), (k, b) = pairs
        return lambda w, mask: w.put(result, target, function(w.file[j][a], w.file[k][b]), mask)
    return lambda w, mask: w.put(result, target, function(*[w.file[k][r] for k, r in pairs]), mask)


def _clamped(made, values):
    if made.has("sat"):
        return np.fmin(np.fmax(values, 0), 1)
    return np.maximum(values, 0) if made.has("relu") else values


def _rounded(made, exact, kind):
    """To nearest, or in the direction that the instruction names."""
    nearest = exact.astype(DTYPES[kind])
    if mode := made.has("rz", "rm", "rp"):
        back = nearest.astype(exact.dtype)
        past = {"rz": abs(back) > abs(exact), "rm": back > exact, "rp": back < exact}[mode]
        towards = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], nearest.dtype)
        return np.where(past, np.nextafter(nearest, towards), nearest)
    return nearest


def _real(made, function, fused=False):
    """A floating-point operation, computed in a wider type and rounded once."""
    kind = made.types[-1]
    if kind in ("f32", "f64") and not fused and not made.has("sat", "rz", "rm", "rp"):
        return _lanewise(made, function)
    wide = np.longdouble if kind == "f64" else np.float64
    return _lanewise(made, lambda *a: _rounded(made, _clamped(made, function(*[x.astype(wide) for x in a])), kind))


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b


@instruction("add", "sub", "div", "rem", "min", "max", *LOGIC, *UNARY)
def _plain(made):
    name, integer = made.parts[0], _integer(made.types[-1])
    assert not made.has("cc", "xorsign") and not (integer and made.has("sat"))
    function = {
        "add": np.add,
        "sub": np.subtract,
        "div": _quotient if integer else np.divide,
        "rem": np.fmod,
        "min": np.minimum if made.has("NaN") else np.fmin,
        "max": np.maximum if made.has("NaN") else np.fmax,
        **LOGIC,
        **UNARY,
    }[name]
    if integer and made.has("relu"):
        return _lanewise(made, lambda a, b: np.maximum(function(a, b), 0))
    return (_lanewise if integer else _real)(made, function)


@instruction("mul", "mad", "fma")
def _multiply(made):
    kind, adds = made.types[-1], made.parts[0] != "mul"
    if not _integer(kind):
        return _real(made, lambda a, b, c: a * b + c, True) if adds else _real(made, np.multiply)
    bits, product = _bits(kind), np.multiply
    result = f"{kind[0]}{2 * bits}" if made.has("wide") else kind
    if made.has("wide", "hi"):
        wide, shift = DTYPES.get(f"{kind[0]}{2 * bits}", object), bits if made.has("hi") else 0

        def product(a, b):
            return ((a.astype(wide) * b.astype(wide)) >> shift).astype(DTYPES[result])

    if adds:
        return _lanewise(made, lambda a, b, c: product(a, b) + c, result, [kind, kind, result])
    return _lanewise(made, product, result)


@instruction("copysign")
def _copysign(made):
    return _lanewise(made, lambda a, b: np.copysign(b, a))


@instruction("shl", "shr")
def _shift(made):
    kind, shift = made.types[0], np.left_shift if made.parts[0] == "shl" else np.right_shift
    return _lanewise(made, lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), kinds=[kind, "u32"])


@instruction("shf")
def _funnel(made):
    left, clamp = made.has("l"), made.has("clamp")

    def funnel(low, high, n):
        both, n = high.astype(np.uint64) << 32 | low, np.minimum(n, 32) if clamp else n & 31
        return both << n >> 32 if left else both >> n

    return _lanewise(made, funnel)


@instruction("bfe")
def _extract(made):
    kind, bits = made.types[0], _bits(made.types[0])

    def extract(a, start, length):
        start, length = (start & 255).astype(np.int64), (length & 255).astype(np.int64)
        field = a << np.maximum(bits - start - length, 0).astype(a.dtype)
        drop = np.where(start + length > bits, start, bits - length)
        return np.where(length == 0, 0, field >> np.minimum(drop, bits).astype(a.dtype))

    return _lanewise(made, extract, kinds=[kind, "u32", "u32"])


@instruction("bfi")
def _insert(made):
    def insert(a, b, start, length):
        field = ((np.ones_like(a) << (length & 255)) - 1) << (start & 255)
        return b & ~field | (a << (start & 255)) & field

    return _lanewise(made, insert, kinds=[*made.types * 2, "u32", "u32"])


@instruction("clz")
def _leading_zeros(made):
    return _lanewise(made, lambda a: np.array([_bits(made.types[0]) - n.bit_length() for n in a.tolist()]), "u32")


@instruction("prmt")
def _permute(made):
    assert len(made.parts) == 2, "only the default mode"
    places = np.arange(4, dtype=np.uint32)[:, None]

    def permute(a, b, selector):
        nibbles = selector >> 4 * places
        picked = (b.astype(np.uint64) << 32 | a) >> 8 * (nibbles & 7) & 255
        return (np.where(nibbles & 8, (picked >> 7) * 255, picked) << 8 * places).sum(0)

    return _lanewise(made, permute)


@instruction("lop3")
def _lookup(made):
    def lookup(a, b, c, table):
        terms = [
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1
        ]
        return reduce(operator.or_, terms, np.zeros_like(a))

    return _lanewise(made, lookup)


@instruction("selp")
def _select(made):
    kind = f"b{_bits(made.types[0])}"
    return _lanewise(made, lambda a, b, p: np.where(p, a, b), kind, [kind, kind, "pred"])


def _comparison(name):
    name = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(name, name)
    opposite = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
    if name in opposite:
        ordered = _comparison(opposite[name])
        return lambda a, b: ~ordered(a, b)
    return {"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)}.get(name) or getattr(
        operator, name
    )


@instruction("setp")
def _compare(made):
    kind, test, join = made.types[0], _comparison(made.parts[1]), LOGIC.get(made.parts[2])
    targets, a, b, *rest = made.operands
    if not isinstance(targets, tuple) and not join:
        return _lanewise(made, test, "pred")

    def execute(w, mask):
        truth = test(w.file[kind][a], w.file[kind][b])
        results = truth if kind in PAIRS else (truth, ~truth)
        if join:
            results = [join(result, w.file["pred"][rest[0]] ^ isinstance(rest[0], Not)) for result in results]
        for row, result in zip(targets if isinstance(targets, tuple) else [targets], results):
            w.put("pred", row, result, mask)

    return execute


@instruction("testp")
def _classify(made):
    tests = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan, "number": lambda a: a == a}
    return _lanewise(made, tests[made.parts[1]], "pred")


@instruction("mov")
def _move(made):
    kind, (target, source) = made.types[0], made.operands
    pieces = target if isinstance(target, tuple) else source
    if not isinstance(pieces, tuple):
        return lambda w, mask: w.put(kind, target, w.file[kind][source], mask)
    bits = _bits(kind) // len(pieces)
    piece = f"b{bits}"

    def pack(w, mask):
        w.put(kind, target, np.stack([w.file[piece][row] for row in source], 1).view(DTYPES[kind])[:, 0], mask)

    def unpack(w, mask):
        whole = w.file[kind][source].copy()
        for i, row in enumerate(target):
            w.put(piece, row, whole >> bits * i, mask)

    return unpack if pieces is target else pack


@instruction("cvta")
def _generic(made):
    shift = SHARED_WINDOW if made.has("shared", "shared::cta", "shared::cluster") else 0
    return _lanewise(made, lambda a: a - shift if made.has("to") else a + shift)


def to_tf32(values, ties_away=False):
    bits = values.view(np.uint32)
    rounded = (bits + (0x1000 if ties_away else 0xFFF + (bits >> 13 & 1))) & 0xFFFFE000
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


@instruction("cvt")
def _convert(made):
    result, source = made.types
    dtype, whole = DTYPES[result], ROUNDINGS.get(made.has(*ROUNDINGS))
    if result == "tf32":
        return _lanewise(made, lambda a: to_tf32(a, made.has("rna")), result)
    if _integer(result):
        limits, extended = np.iinfo(dtype), "s64" if result[0] == "s" else "u64"  # the register may be wider
        if _integer(source) and not made.has("sat"):
            return _lanewise(made, lambda a: a.astype(dtype), extended)

        def saturated(a):
            exact = a.astype(np.longdouble) if _integer(source) else whole(a.astype(np.float64)).astype(np.longdouble)
            return np.clip(np.nan_to_num(exact), limits.min, limits.max).astype(dtype)

        return _lanewise(made, saturated, extended)
    if len(made.parts) <= 4 and not whole and not made.has("sat", "relu", "satfinite", "rz", "rm", "rp"):
        return _lanewise(made, lambda *a: np.array(a[::-1] if len(a) > 1 else a[0]).astype(dtype), result)
    largest = float(ml_dtypes.finfo(dtype).max) if made.has("satfinite") else np.inf

    def convert(*values):
        exact = np.array(values[::-1] if len(values) > 1 else values[0]).astype(np.float64)
        return _rounded(made, np.clip(_clamped(made, whole(exact) if whole else exact), -largest, largest), result)

    return _lanewise(made, convert, result)
