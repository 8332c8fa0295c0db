"""Vectors of floats: loads and stores that convert from and to every storage type, and shuffles."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
from llvmlite import ir

from ....problem import ITEMSIZE
from .language import I32, Int, Value, builder, intrinsic, isa, load, minimum, opaque, pointer, raw, select, store

_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


class _BFloat16(ir.Type):
    """LLVM has it, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloat16(), 32)


def vector(dtype: str, lanes: int = 0) -> ir.VectorType:
    """The type of `lanes` floats; by default, of a full register."""
    return ir.VectorType(_FLOATS[dtype], lanes or isa().lanes(dtype))


def integers(bits: int, lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(bits), lanes)


def constant(number: float, kind: ir.VectorType) -> Value:
    return Value(raw(number, kind))


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    return Value(builder().shuffle_vector(a.ir, b.ir, integers(32, len(lanes))(list(lanes))))


def everywhere(one: Value, lanes: int) -> Value:
    """The first lane in all of them."""
    return shuffle(one, one, [0] * lanes)


def splat(scalar: Value, lanes: int) -> Value:
    return everywhere(Value(builder().insert_element(ir.VectorType(scalar.type, 1)(None), scalar.ir, I32(0))), lanes)


def fma(a: Value, b: Any, c: Any) -> Value:
    return Value(intrinsic(f"llvm.fmuladd.{_suffix(a.type)}", a.type, a.ir, raw(b, a.type), raw(c, a.type)))


def fma_pairs(a: Value, b: Value, c: Value) -> Value:
    """c plus the products of both bfloat16 halves of each lane of a and b, with subnormals as zero. AVX512-BF16."""
    halves = (v.cast("bitcast", _HALVES).ir for v in (a, b))
    return Value(intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", c.type, c.ir, *halves))


def half_of_pairs(v: Value, second: Value) -> Value:
    """The first bfloat16 of each lane as a float32, or if `second` is one, the other."""
    bits = v.cast("bitcast", integers(32, v.type.count))
    return (bits >> splat((second * 16).cast("trunc", I32), v.type.count) << 16).cast("bitcast", v.type)


def rounded_normals(v: Value) -> Value:
    """The bfloat16 bits of sixteen float32, in one instruction that flushes subnormals. AVX512-BF16."""
    rounded = intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_HALVES.element, 16), v.ir)
    return Value(rounded).cast("bitcast", integers(16, 16))


def total(v: Value, join: Callable[[Value, Value], Value] = operator.add) -> Value:
    """The sum of the lanes, by halves, as a vector of one."""
    while (half := v.type.count // 2) > 0:
        v = join(shuffle(v, v, range(half)), shuffle(v, v, range(half, 2 * half)))
    return v


def totals(v: Value, span: int) -> Value:
    """The sum of each `span` neighbouring lanes."""
    if span == (lanes := v.type.count):
        return total(v)
    for level in range(span.bit_length() - 1):
        # In plain sight this would become x86's horizontal add, which reaches only half of the registers.
        v = v + opaque(shuffle(v, v, [i ^ 1 << level for i in range(lanes)]))
    return shuffle(v, v, range(0, lanes, span)) if span > 1 else v


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return Value(integers(32, lanes)(list(range(lanes)))) < splat(minimum(count, lanes).cast("trunc", I32), lanes)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square block, turned within 16-byte pieces and then piece by piece, as x86 and NEON shuffles work."""
    lanes = len(rows)
    piece = min(lanes, 2 if isinstance(rows[0].type.element, ir.DoubleType) else 4)
    starts, half = range(0, lanes, piece), piece // 2
    zipped = [[s + h + i + side for s in starts for i in range(half) for side in (0, lanes)] for h in (0, half)]
    alternate = [[s + i for s in range(first, 2 * lanes, 2 * piece) for i in range(piece)] for first in (0, piece)]
    out = list(rows)
    for _ in range(piece.bit_length() - 1):
        out = [shuffle(out[s + i], out[s + i + half], m) for s in starts for i in range(half) for m in zipped]
    for _ in range(len(starts).bit_length() - 1):
        out = [shuffle(out[s + i], out[s + piece + i], m) for m in alternate for s in starts[::2] for i in range(piece)]
    return out


def _resized(v: Value, kind: ir.VectorType) -> Value:
    return v.cast("fpext" if isinstance(kind.element, ir.DoubleType) else "fptrunc", kind)


def _small_float(dtype: str) -> tuple[int, int, int, int]:
    """Its bits, those of its fraction, what turns its exponent into float32's, and its first non-finite code."""
    facts = ml_dtypes.finfo(dtype)
    beyond = int(facts.max.view(f"u{ITEMSIZE[dtype]}")) + 1
    return facts.bits, facts.nmant, (126 + facts.minexp) << 23, beyond


def _decoded(bits: Value, dtype: str) -> Value:
    """float32 from the bits of a smaller type."""
    lanes = bits.type.count
    floats = vector("float32", lanes)
    if dtype == "float16" and isa().converts_float16:
        return bits.cast("bitcast", vector(dtype, lanes)).cast("fpext", floats)
    bits = bits.cast("zext", integers(32, lanes))
    if dtype == "bfloat16":
        return (bits << 16).cast("bitcast", floats)
    width, fraction, rebias, beyond = _small_float(dtype)
    size = bits & (1 << width - 1) - 1
    subnormal = size.cast("sitofp", floats) * float(ml_dtypes.finfo(dtype).smallest_subnormal)
    widened = select(size >= beyond, size << 23 - fraction | 0x7F800000, (size << 23 - fraction) + rebias)
    widened = select(size < 1 << fraction, subnormal.cast("bitcast", bits.type), widened)
    return (widened | bits >> width - 1 << 31).cast("bitcast", floats)


def _encoded(v: Value, dtype: str) -> Value:
    """The bits of float32 values rounded to a smaller type, ties to even."""
    lanes = v.type.count
    if dtype == "float16" and isa().converts_float16:
        return v.cast("fptrunc", vector(dtype, lanes)).cast("bitcast", integers(16, lanes))
    if dtype == "bfloat16":  # x86's own conversion would flush subnormals
        bits = v.cast("bitcast", integers(32, lanes))
        rounded = select(v == v, bits + (bits >> 16 & 1) + 0x7FFF, 0x7FFF0000)
        return (rounded >> 16).cast("trunc", integers(16, lanes))
    width, fraction, rebias, beyond = _small_float(dtype)
    bits, dropped = v.cast("bitcast", integers(32, lanes)), 23 - fraction
    size = bits & 0x7FFFFFFF
    code = (size - rebias + (size >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped
    magic = rebias + (dropped + 1 << 23)  # adding this power of two leaves a subnormal's code in the low bits
    lifted = size.cast("bitcast", v.type) + constant(magic, bits.type).cast("bitcast", v.type)
    code = select(size < rebias + (1 << 23), lifted.cast("bitcast", bits.type) - magic, minimum(code, beyond))
    code = select(size > 0x7F800000, (1 << width - 1) - 1, code)
    return (code | bits >> 31 << width - 1).cast("trunc", integers(width, lanes))


def read_bits(address: Int, kind: ir.VectorType, mask: Value | None = None) -> Value:
    """Lanes outside `mask` are not touched and give zero."""
    if mask is None:
        return load(address, kind)
    return Value(intrinsic(f"llvm.masked.load.{_suffix(kind)}.p0", kind, pointer(address), I32(1), mask.ir, kind(None)))


def read(address: Int, dtype: str, kind: ir.VectorType, mask: Value | None = None) -> Value:
    """Consecutive elements of `dtype` as a vector of `kind`."""
    small = ITEMSIZE[dtype] < 4
    held = integers(8 * ITEMSIZE[dtype], kind.count) if small else vector(dtype, kind.count)
    v = read_bits(address, held, mask)
    return _resized(_decoded(v, dtype) if small else v, kind)


def read_pairs(first: Int, second: Int, kept: Int, kind: ir.VectorType, mask: Value | None = None) -> Value:
    """16-bit elements from two places as the halves of 32-bit lanes, of which only the bits of `kept` remain."""
    words = integers(32, kind.count)
    low, high = (read_bits(at, integers(16, kind.count), mask).cast("zext", words) for at in (first, second))
    return ((low | high << 16) & splat(kept.cast("trunc", I32), kind.count)).cast("bitcast", kind)


def write(address: Int, dtype: str, v: Value, mask: Value | None = None) -> None:
    v = _resized(v, vector("float64" if dtype == "float64" else "float32", v.type.count))
    write_bits(address, _encoded(v, dtype) if ITEMSIZE[dtype] < 4 else v, mask)


def write_bits(address: Int, v: Value, mask: Value | None = None) -> None:
    if mask is None:
        store(address, v)
    else:
        intrinsic(f"llvm.masked.store.{_suffix(v.type)}.p0", ir.VoidType(), v.ir, pointer(address), I32(1), mask.ir)


def broadcast(address: Int, dtype: str, kind: ir.VectorType, span: int = 1) -> Value:
    """One element in every lane, or `span` elements over and over."""
    few = read(address, dtype, ir.VectorType(kind.element, span))
    return shuffle(few, few, [i % span for i in range(kind.count)])


def number(word: Value, kind: ir.VectorType) -> Value:
    """The float64 whose bits are `word`, in every lane."""
    return _resized(splat(word.cast("bitcast", _FLOATS["float64"]), kind.count), kind)


def prefetch(address: Int, level: int = 1) -> None:
    """Ask for a cache line to be brought into L1 or L2. Any address will do."""
    intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer(address), I32(0), I32(4 - level), I32(1))
