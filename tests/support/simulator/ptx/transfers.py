"""Loads, stores, integer atomics and cp.async."""

import numpy as np

from .machine import ALL, LANES, instruction
from .memory import POISON, RANK_SHIFT, SHARED_WINDOW, require
from .parser import DTYPES

SHARED = ("shared", "shared::cta", "shared::cluster")


def shared_addresses(w, address, mask, remote=False):
    """The active lanes' addresses. The rank bits count only in the cluster's space."""
    addresses = w.file["u32"][address.base][mask].astype(np.int64) + address.offset & 0xFFFFFFFF
    return addresses if remote else addresses & (1 << RANK_SHIFT) - 1 | w.block.base


def _locator(made, address):
    """A function that gives the state space and the active lanes' addresses in it."""
    space = made.has(*SHARED, "global", "local")
    assert not made.has("const"), "only the global, shared, local and parameter spaces"

    def locate(w, mask):
        if space in SHARED:
            return w.cluster.shared, shared_addresses(w, address, mask, space == "shared::cluster")
        if space == "local":
            return w.local, w.local.of(LANES[mask], w.file["s32"][address.base][mask] + address.offset)
        addresses = w.file["s64"][address.base][mask] + address.offset
        if space is None and addresses[0] >= SHARED_WINDOW:
            return w.cluster.shared, addresses - SHARED_WINDOW
        return w.cluster.memory, addresses

    return locate


def _rows(operand):
    return list(operand) if isinstance(operand, tuple) else [operand]


def _load_parameter(row, address, dtype, extended):
    """Through a register, from parameters of 64 bits each. The first one's value stands in for its address."""

    def execute(w, mask):
        parameters = w.cluster.memory.parameters
        at = (w.file["u64"][address.base][mask] - parameters[0]).astype(np.int64) + address.offset
        inside = at.min() >= 0 and at.max() < parameters.nbytes
        require(inside and not (at % dtype.itemsize).any(), f"byte {at[0]} of the parameters cannot be loaded")
        w.file[extended][row][mask] = parameters.view(dtype)[at // dtype.itemsize]

    return execute


@instruction("ld", "ldu")
def _load(made):
    kind, rows, address = made.types[-1], _rows(made.operands[0]), made.operands[1]
    size, signed = DTYPES[kind].itemsize, kind[0] == "s"
    dtype, extended = np.dtype(f"{'i' if signed else 'u'}{size}"), "s64" if signed else "u64"
    if made.has("param", "param::entry"):
        assert len(rows) == 1
        if "_param_" not in made.text:
            return _load_parameter(rows[0], address, dtype, extended)
        return lambda w, mask: w.put(
            extended, rows[0], (w.file["u64"][address.base] >> 8 * address.offset).astype(dtype), mask
        )
    locate = _locator(made, address)

    def execute(w, mask):
        space, addresses = locate(w, mask)
        at, elements = space.indices(addresses, size * len(rows)) // size, space.bytes.view(dtype)
        for i, row in enumerate(rows):
            w.file[extended][row][mask] = elements[at + i]

    return execute


@instruction("st")
def _store(made):
    assert not made.has("async")
    size, rows, locate = DTYPES[made.types[-1]].itemsize, _rows(made.operands[1]), _locator(made, made.operands[0])
    kind = f"u{8 * size}"

    def execute(w, mask):
        space, addresses = locate(w, mask)
        at, elements = space.indices(addresses, size * len(rows), True) // size, space.bytes.view(DTYPES[kind])
        for i, row in enumerate(rows):
            elements[at + i] = w.file[kind][row][mask]

    return execute


@instruction("atom", "red")
def _atomic(made):
    kind, dtype = made.types[-1], DTYPES[made.types[-1]]
    assert dtype.kind in "iu", "floating-point atomics are not repeatable"
    target, address, *sources = made.operands if made.parts[0] == "atom" else [None, *made.operands]
    updates = {
        "add": np.add,
        "min": min,
        "max": max,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "exch": lambda old, new: new,
        "inc": lambda old, last: 0 if old >= last else old + 1,
        "cas": lambda old, expected, new: new if old == expected else old,
    }
    update, locate = updates[made.has(*updates)], _locator(made, address)

    def execute(w, mask):
        space, addresses = locate(w, mask)
        elements = space.bytes.view(dtype)
        for lane, at in zip(np.flatnonzero(mask), space.indices(addresses, dtype.itemsize, True) // dtype.itemsize):
            old = elements[at]
            elements[at] = update(old, *[w.file[kind][row][lane] for row in sources])
            if target is not None:
                w.file[kind][target][lane] = old

    return execute


@instruction("cp.async.ca", "cp.async.cg")
def _copy(made):
    """The destination is poisoned at once and gets its bytes when they are waited for."""
    target, source, size_row, *rest = made.operands
    rest = rest[:-1] if made.has("L2::cache_hint") else rest

    def execute(w, mask):
        shared, memory, size = w.cluster.shared, w.cluster.memory, w.uniform("u32", size_row, ALL)
        counts = w.file["u32"][rest[0] if rest else size_row][mask]
        require(counts.max() <= size, f"the source size must be a number up to {size}, not a predicate")
        at = shared.indices(shared_addresses(w, target, mask), size)[:, None] + np.arange(size)
        starts = w.file["s64"][source.base][mask] + source.offset
        values, read = np.zeros(at.shape, np.uint8), np.arange(size) < counts[:, None]
        if read.any():
            require(not (starts[counts > 0] % size).any(), f"a global address is not a multiple of {size}")
            values[read] = memory.bytes[memory.indices((starts[:, None] + np.arange(size))[read], 1)]
        shared.bytes[at] = POISON
        w.copies.open.append(lambda: shared.bytes.put(at, values))

    return execute


@instruction("cp.async.commit_group")
def _commit(made):
    return lambda w, mask: w.copies.commit()


@instruction("cp.async.wait_group")
def _wait(made):
    return lambda w, mask: w.copies.wait(w.uniform("u32", made.operands[0], mask))


@instruction("cp.async.wait_all")
def _wait_all(made):
    return lambda w, mask: w.copies.commit() or w.copies.wait(0)
