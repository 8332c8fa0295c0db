"""Thread-level intrinsics for Gluon kernels: each is one PTX instruction, or a few.

In a kernel built from these, a scalar is one thread's register and a tuple of scalars is a register array. That
reaches what Gluon's tensors cannot: tiles whose width is no power of two, TMA's im2col and multicast modes, and
operands that start at any row of shared memory. Shared addresses are 32-bit integers. Branches must be uniform
across a warp; single lanes are chosen with masks. `tl.store` of a scalar writes from one thread only: use `store`.
"""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..jit.hooks import builtin, fma, inline_asm, known

Value = Any
PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
_ELECTED = ".reg .pred e; elect.sync _|e, 0xffffffff; @e"


def _constraint(kind: Any) -> str:
    if kind.is_ptr():
        return "l"
    return "f" if kind.is_fp32() else {1: "b", 16: "h", 32: "r", 64: "l"}[kind.primitive_bitwidth]


def _asm(semantic: Any, text: str, args: Sequence[Value] = (), outs: Sequence[Any] = (), pure: bool = False) -> Any:
    """In `text`, {0}, {1}, ... are the results and then the arguments; << and >> stand for braces."""
    values = [semantic.to_tensor(value) for value in args]
    kinds = list(outs) or [tl.int32]  # the operation must have a result
    operands = [f"${i}" for i in range(0 if outs else 1, len(kinds) + len(values))]
    body = "{ " + text.format(*operands).replace("<<", "{").replace(">>", "}") + " }"
    constraints = ["=" + _constraint(kind) for kind in kinds] + [_constraint(value.dtype) for value in values]
    results = inline_asm(semantic, body, constraints, values, kinds, pure)
    return results if outs else None


def _list(start: int, count: int) -> str:
    return "<<" + ", ".join(f"{{{i}}}" for i in range(start, start + count)) + ">>"


def _access(values: Sequence[Any]) -> str:
    """The suffix of a load or store of these registers."""
    bits = values[0].primitive_bitwidth
    return (f".v{len(values)}" if len(values) > 1 else "") + f".b{bits}"


@builtin
def instruction(text: str, kind: Any, *args: Value, _semantic: Any = None) -> Value:
    """A pure instruction with one result, such as `instruction("prmt.b32 {0}, {1}, {2}, 0x5410;", tl.int32, a, b)`."""
    return _asm(_semantic, known(text), args, [known(kind)], pure=True)[0]


@builtin
def effect(text: str, *args: Value, _semantic: Any = None) -> None:
    """An instruction with no result."""
    _asm(_semantic, known(text), args)


@builtin
def named(kind: Any, *values: Value, _semantic: Any = None) -> Value:
    """A named tuple whose constants stay constants; assigning it to a variable would undo that."""
    return tl.tuple(values, tl.tuple_type([value.type for value in values], known(kind)._fields))


@builtin
def thread_id(_semantic: Any = None) -> Value:
    return _asm(_semantic, "mov.u32 {0}, %tid.x;", (), [tl.int32], pure=True)[0]


@builtin
def warp_id(_semantic: Any = None) -> Value:
    """The shuffle lets the assembler keep whatever follows from it in uniform registers."""
    text = "mov.u32 {0}, %tid.x; shr.u32 {0}, {0}, 5; shfl.sync.idx.b32 {0}, {0}, 0, 31, -1;"
    return _asm(_semantic, text, (), [tl.int32])[0]


@gluon.jit
def shared_base() -> Value:
    """The 1024-byte aligned start of the `Launch.shared` bytes. The first 16 are not for use."""
    # The symbol exists only in a kernel for which Gluon itself allocates something.
    mbarrier.init(gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()), count=1)
    return instruction("mov.u32 {0}, global_smem;", tl.int32)


@gluon.jit
def swizzled(offset: tl.tensor, ROW_BYTES: tl.constexpr) -> tl.tensor:
    """TMA's swizzle: the index of a 16-byte unit in its row is XORed with that of its 128-byte line."""
    return offset ^ (((offset >> 7) & (ROW_BYTES // 16 - 1)) << 4)


@builtin
def any_lane(flag: Value, _semantic: Any = None) -> Value:
    return _asm(_semantic, "vote.sync.any.pred {0}, {1}, -1;", [flag], [tl.int1])[0]


@builtin
def pdl_wait(_semantic: Any = None) -> None:
    """Wait for the kernel before this one, then let the next one start its own preamble (sm_90)."""
    _asm(_semantic, "griddepcontrol.wait; griddepcontrol.launch_dependents;")


@builtin
def sync(barrier: Value, threads: int, _semantic: Any = None) -> None:
    """Meet at a named barrier; 0 is kept for the whole block."""
    _asm(_semantic, f"bar.sync {{0}}, {known(threads)};", [barrier])


@builtin
def filled(count: int, value: Value, _semantic: Any = None) -> Value:
    return tl.tuple([_semantic.to_tensor(value)] * known(count))


@builtin
def part(values: Value, start: int, count: int, _semantic: Any = None) -> Value:
    return tl.tuple(list(values)[known(start) : known(start) + known(count)])


@builtin
def spliced(values: Value, start: int, new: Value, _semantic: Any = None) -> Value:
    """`values` with those from `start` on replaced by the `new` ones."""
    return tl.tuple([*list(values)[: known(start)], *new, *list(values)[known(start) + len(new) :]])


@builtin
def added(a: Value, b: Value, _semantic: Any = None) -> Value:
    """Element by element; `b` may be one value for all."""
    others = b if isinstance(b, tl.tuple) else [b] * len(a)
    return tl.tuple([_semantic.add(x, y, False) for x, y in zip(a, others)])


@builtin
def total(values: Value, _semantic: Any = None) -> Value:
    terms = list(values)
    while len(terms) > 1:
        terms = [*terms[2:], _semantic.add(terms[0], terms[1], False)]
    return terms[0]


@builtin
def packed(values: Value, kind: Any, _semantic: Any = None) -> Value:
    """float32 values rounded to a 16-bit type, two to a register."""
    text = f"cvt.rn.{'bf16' if known(kind).is_bf16() else 'f16'}x2.f32 {{0}}, {{2}}, {{1}};"
    pairs = zip(list(values)[::2], list(values)[1::2])
    return tl.tuple([_asm(_semantic, text, pair, [tl.int32], pure=True)[0] for pair in pairs])


@builtin
def joined(low: Value, high: Value, _semantic: Any = None) -> Value:
    """Two 16-bit registers as one."""
    return _asm(_semantic, "mov.b32 {0}, <<{1}, {2}>>;", [low, high], [tl.int32], pure=True)[0]


@builtin
def store(pointer: Value, values: Value, mask: Value, _semantic: Any = None) -> None:
    """One, two or four registers to global memory in one access."""
    text = f"@{{1}} st.global{_access([v.dtype for v in values])} [{{0}}], {_list(2, len(values))};"
    _asm(_semantic, text, [pointer, mask, *values])


@builtin
def load_vector(pointer: Value, nbytes: int = 16, _semantic: Any = None) -> Value:
    """4, 8 or 16 bytes of global memory as a tuple of registers."""
    kinds = [tl.int32] * (known(nbytes) // 4)
    return _asm(_semantic, f"ld.global{_access(kinds)} {_list(0, len(kinds))}, [{{{len(kinds)}}}];", [pointer], kinds)


@builtin
def shuffle_xor(value: Value, bits: int, _semantic: Any = None) -> Value:
    """The value of the lane whose number differs from this one's in these bits."""
    return _asm(_semantic, f"shfl.sync.bfly.b32 {{0}}, {{1}}, {known(bits)}, 31, -1;", [value], [value.dtype])[0]


@builtin
def shuffle(value: Value, lane: Value, _semantic: Any = None) -> Value:
    """The value of that lane."""
    return _asm(_semantic, "shfl.sync.idx.b32 {0}, {1}, {2}, 31, -1;", [value, lane], [value.dtype])[0]


@builtin
def load_shared(address: Value, nbytes: int, _semantic: Any = None) -> Value:
    """2, 4, 8 or 16 bytes as a tuple of registers."""
    kinds = [tl.int32] * (known(nbytes) // 4) or [tl.int16]
    return _asm(_semantic, f"ld.shared{_access(kinds)} {_list(0, len(kinds))}, [{{{len(kinds)}}}];", [address], kinds)


@builtin
def store_shared(address: Value, values: Value, mask: Value, _semantic: Any = None) -> None:
    text = f"@{{1}} st.shared{_access([v.dtype for v in values])} [{{0}}], {_list(2, len(values))};"
    _asm(_semantic, text, [address, mask, *values])


@builtin
def local_array(count: int, _semantic: Any = None) -> Value:
    """The address of `count` float32 values in this thread's local memory. Call this once, at the kernel's start."""
    text = f".local .align 16 .b8 local_array[{4 * known(count)}]; mov.u32 $0, local_array;"
    return inline_asm(_semantic, text, ["=r"], (), [tl.int32], pure=False)[0]


@builtin
def add_local(values: Value, address: Value, mask: Value, _semantic: Any = None) -> Value:
    """`values`, plus those of a `local_array` if `mask`."""
    sums, zeros = [], "".join(f"mov.b32 {{{i}}}, 0; " for i in range(4))
    for i in range(0, len(values), 4):
        text = f"{zeros}@{{5}} ld.local.v4.b32 {_list(0, 4)}, [{{4}}+{4 * i}];"
        loaded = _asm(_semantic, text, [address, mask], [tl.float32] * 4)
        sums += [_semantic.add(value, other, False) for value, other in zip(list(values)[i:], loaded)]
    return tl.tuple(sums)


@builtin
def store_local(address: Value, values: Value, mask: Value, _semantic: Any = None) -> None:
    """Fill a `local_array` if `mask`."""
    for i in range(0, len(values), 4):
        text = f"@{{1}} st.local.v4.b32 [{{0}}+{4 * i}], {_list(2, 4)};"
        _asm(_semantic, text, [address, mask, *list(values)[i : i + 4]])


@builtin
def copy_in(
    to: Value, pointer: Value, nbytes: int, mask: Value, kept: Value = None, line: bool = False, _semantic: Any = None
) -> None:
    """Start copying 4, 8 or 16 bytes to shared memory. With `kept`, only that many are read and the rest are zero.

    With `line`, L2 fetches all the 128 bytes around them.
    """
    extra = [] if known(kept) is None else [kept]
    form = f"{'cg' if known(nbytes) == 16 else 'ca'}.shared.global{'.L2::128B' * known(line)}"
    text = f"@{{2}} cp.async.{form} [{{0}}], [{{1}}], {known(nbytes)}"
    _asm(_semantic, text + ", {3}" * len(extra) + ";", [to, pointer, mask, *extra])


@builtin
def copies_wait(pending: int, _semantic: Any = None) -> None:
    """Until at most `pending` of this thread's committed groups of `copy_in`s are unfinished."""
    _asm(_semantic, f"cp.async.wait_group {known(pending)};")


@builtin
def copy_out(pointer: Value, address: Value, nbytes: int, mask: Value, _semantic: Any = None) -> None:
    """2, 4, 8 or 16 bytes from shared to global memory. Only the store is masked."""
    kinds = [tl.int32] * (known(nbytes) // 4) or [tl.int16]
    names, access = ", ".join(f"held{i}" for i in range(len(kinds))), _access(kinds)
    text = f".reg .b{kinds[0].primitive_bitwidth} {names}; ld.shared{access} <<{names}>>, [{{1}}];"
    _asm(_semantic, f"{text} @{{2}} st.global{access} [{{0}}], <<{names}>>;", [pointer, address, mask])


@builtin
def widened(words: Value, kind: Any, halves: int = 2, _semantic: Any = None) -> Value:
    """The float32 values of registers that hold a float32 each, or a 16-bit value in `halves` of their halves."""
    if known(kind).is_fp32():
        return tl.tuple([_semantic.bitcast(word, tl.float32) for word in words])
    texts = [f".reg .b16 low, high; mov.b32 <<low, high>>, {{1}}; cvt.f32.f16 {{0}}, {h};" for h in ("low", "high")]
    if known(kind).is_bf16():
        texts = ["shl.b32 {0}, {1}, 16;", "and.b32 {0}, {1}, 0xffff0000;"]
    texts = texts[: known(halves)]
    return tl.tuple([_asm(_semantic, text, [word], [tl.float32], True)[0] for word in words for text in texts])


@builtin
def products(sums: Value, a: Value, b: Value, terms: Any, kind: Any = None, _semantic: Any = None) -> Value:
    """sums[s] += a[i] * b[j] for each (s, i, j) in `terms`.

    With a 16-bit `kind`, each is an `mma.sync` on four sums from s on; i and j list its operands' registers.
    """
    sums, kind = list(sums), known(kind)
    for s, i, j in known(terms):
        if kind is None:
            sums[s] = fma(_semantic, a[i], b[j], sums[s])
            continue
        name, at = "bf16" if kind.is_bf16() else "f16", 4 + len(i)
        text = f"mma.sync.aligned.m16n8k{8 * len(j)}.row.col.f32.{name}.{name}.f32 "
        text += f"{_list(0, 4)}, {_list(4, len(i))}, {_list(at, len(j))}, {_list(at + len(j), 4)};"
        operands = [*(a[n] for n in i), *(b[n] for n in j), *sums[s : s + 4]]
        sums[s : s + 4] = _asm(_semantic, text, operands, [tl.float32] * 4)
    return tl.tuple(sums)


@builtin
def mma(sums: Value, first: int, a: Value, b: Value, kind: Any, _semantic: Any = None) -> Value:
    """Add the product of each fragment in `a` with each in `b` to four sums, in that order from `first` on."""
    terms = [
        (known(first) + 4 * (i * len(b) + j), range(i * len(x), (i + 1) * len(x)), range(j * len(y), (j + 1) * len(y)))
        for i, x in enumerate(a)
        for j, y in enumerate(b)
    ]
    left, right = ([word for fragment in operand for word in fragment] for operand in (a, b))
    return products(sums, left, right, terms, kind, _semantic=_semantic)


@builtin
def transposed(matrices: Value, _semantic: Any = None) -> Value:
    """Each register is the warp's fragment of an 8x8 matrix of 16-bit values."""
    text = "movmatrix.sync.aligned.m8n8.trans.b16 {0}, {1};"
    return tl.tuple([_asm(_semantic, text, [matrix], [tl.int32])[0] for matrix in matrices])


@builtin
def load_matrices(address: Value, transposed: bool = False, count: int = 4, _semantic: Any = None) -> Value:
    """Two or four 8x8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i // 8."""
    count, form = known(count), f"x{known(count)}{'.trans' * known(transposed)}"
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {_list(0, count)}, [{{{count}}}];"
    return _asm(_semantic, text, [address], [tl.int32] * count)


@builtin
def store_matrices(address: Value, values: Value, transposed: bool, _semantic: Any = None) -> None:
    """The reverse of `load_matrices` (sm_90)."""
    form = f"x{len(values)}{'.trans' * known(transposed)}"
    _asm(
        _semantic, f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [{{0}}], {_list(1, len(values))};", [address, *values]
    )


@builtin
def barrier_init(barrier: Value, count: int, _semantic: Any = None) -> None:
    _asm(_semantic, f"{_ELECTED} mbarrier.init.shared::cta.b64 [{{0}}], {known(count)};", [barrier])


@builtin
def barrier_expect(barrier: Value, nbytes: Value, mask: Value, _semantic: Any = None) -> None:
    """Arrive, and have the phase wait for this many bytes of copies too."""
    _asm(_semantic, "@{2} mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1};", [barrier, nbytes, mask])


@builtin
def barrier_arrive(barrier: Value, lane: Value, blocks: int, _semantic: Any = None) -> None:
    """One arrival for the warp, at this barrier in each of the cluster's `blocks`."""
    arrive = "mbarrier.arrive.shared::cta.b64 _, [{0}];"
    if known(blocks) > 1:
        arrive = "mapa.shared::cluster.u32 far, {0}, {1}; @p mbarrier.arrive.shared::cluster.b64 _, [far];"
    text = f".reg .pred p; .reg .b32 far; setp.lt.u32 p, {{1}}, {known(blocks)}; @p {arrive}"
    _asm(_semantic, text, [barrier, lane])


@builtin
def barrier_wait(barrier: Value, parity: Value, _semantic: Any = None) -> None:
    text = ".reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [{0}], {1}; @!p bra.uni again;"
    _asm(_semantic, text, [barrier, parity])


@builtin
def tensor_maps(maps: Value, _semantic: Any = None, _generator: Any = None) -> Value:
    """The addresses of a kernel's first parameter, a tuple of `TensorMap`s. Call this in the kernel itself."""
    name = _generator.function_name
    text = "mov.b64 {{0}}, {}_param_{}; cvta.param.u64 {{0}}, {{0}};"
    return tl.tuple([_asm(_semantic, text.format(name, 3 * i), (), [tl.int64], True)[0] for i in range(len(maps))])


@builtin
def first_parameter(_semantic: Any = None, _generator: Any = None) -> Value:
    """Where the kernel's parameters start, for `ld.param` at an offset. Call this in the kernel itself."""
    return _asm(_semantic, f"mov.b64 {{0}}, {_generator.function_name}_param_0;", (), [tl.int64], True)[0]


@builtin
def tma_load(
    tensor: Value, at: Value, to: Value, barrier: Value, offsets: Value = (), blocks: int = 1, _semantic: Any = None
) -> None:
    """The warp copies the box at coordinates `at`, outermost first, into each of the cluster's `blocks`.

    With `offsets`, the filter tap's, `at` is the first of a map's `Windows`.
    """
    rank, taps, wide = len(at), len(offsets), known(blocks) > 1
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{'.im2col' * bool(taps)}.mbarrier::complete_tx::bytes"
    text += f"{'.multicast::cluster' * wide} [{{0}}], [{{1}}, {_list(3, rank)}], [{{2}}]"
    text += f", {_list(3 + rank, taps)}" * bool(taps) + f", {2 ** known(blocks) - 1}" * wide
    short = [_semantic.cast(_semantic.to_tensor(offset), tl.int16) for offset in offsets]
    _asm(_semantic, f"{_ELECTED} {text};", [to, tensor, barrier, *list(at)[::-1], *short[::-1]])


@builtin
def tma_store(tensor: Value, at: Value, source: Value, _semantic: Any = None) -> None:
    """The warp copies a box out, as a group of its own."""
    text = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group [{{0}}, {_list(2, len(at))}], [{{1}}];"
    _asm(_semantic, f"{_ELECTED} {text} cp.async.bulk.commit_group;", [tensor, source, *list(at)[::-1]])


@builtin
def stores_wait(pending: int, _semantic: Any = None) -> None:
    """Until all but the last `pending` groups of `tma_store`s have read their shared memory."""
    _asm(_semantic, f"cp.async.bulk.wait_group.read {known(pending)};")


@builtin
def set_registers(count: int, _semantic: Any = None) -> None:
    """For the whole warpgroup: give registers up, or with a `count` over 128, take them."""
    _asm(_semantic, f"setmaxnreg.{'inc' if known(count) > 128 else 'dec'}.sync.aligned.u32 {known(count)};")


@builtin
def wgmma(sums: Value, a: Value, b: Value, keep: Value, K: Any, _semantic: Any = None) -> Value:
    """Start sums (64 x N) = a @ b + (sums if `keep`), 32 bytes deep.

    `a` and `b` are shared addresses over 16, of what the `Operand`s K.a and K.b describe; or `a` is a fragment in
    four registers, which must stay unchanged until the product is waited for. The assembler fits each instruction into
    the registers that the kernel starts with, so one that is too wide for those goes in two.
    """
    config, values = known(K), list(sums)
    left, right = config.a, config.b
    kinds = f"f32.{PTX_TYPES[left.dtype]}.{PTX_TYPES[right.dtype]}"
    held = isinstance(a, tl.tuple)
    majors = "".join(f", {int(layout.transposed)}" for layout in (left, right)[held:]) * (left.itemsize == 2)
    # Besides its sums, an instruction needs some 28 registers to be free.
    size = len(values) if len(values) + 28 <= config.roles.entry else 64
    for start in range(0, len(values), size):
        count = len(values[start : start + size])
        *x, y, p = (f"${2 * count + i}" for i in range(6 if held else 3))
        text = "{ .reg .b64 a, b; " + f"mov.b64 a, {{{x[0]}, {left.descriptor >> 32}}}; " * (not held)
        text += f"mov.b64 b, {{{y}, {right.descriptor >> 32}}}; "
        text += f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 // left.itemsize}.{kinds} "
        text += f"{{{', '.join(f'${i}' for i in range(count))}}}, "
        text += f"{{{', '.join(x)}}}" if held else "a"
        text += f", b, {p}, 1, 1{majors}; }}"
        shifts = (a, left.descriptor), (b, right.descriptor + right.across(2 * start) // 16)
        lows = [_semantic.add(at, _semantic.to_tensor(shift % 2**32), False) for at, shift in shifts[held:]]
        operands = [*(a if held else ()), *lows, _semantic.to_tensor(keep)]
        values[start : start + size] = _tied(_semantic, text, values[start : start + size], operands)
    return tl.tuple(values)


@builtin
def wgmma_fence(sums: Value, _semantic: Any = None) -> Value:
    """Before the first `wgmma` on registers that ordinary code has touched."""
    return _tied(_semantic, "wgmma.fence.sync.aligned;", sums)


@builtin
def wgmma_wait(sums: Value, pending: int, _semantic: Any = None) -> Value:
    """Until at most `pending` committed groups are unfinished."""
    return _tied(_semantic, f"wgmma.wait_group.sync.aligned {known(pending)};", sums)


def _tied(semantic: Any, text: str, sums: Value, args: Sequence[Value] = ()) -> Value:
    """An instruction that updates `sums` in place."""
    kinds = [value.dtype for value in sums]
    constraints = ["=" + _constraint(kind) for kind in kinds] + [str(i) for i in range(len(kinds))]
    constraints += [_constraint(value.dtype) for value in args]
    return inline_asm(semantic, text, constraints, [*sums, *args], kinds, pure=False)
