"""Tensor maps and bulk copies.

A load poisons its destination when it is issued and lands later. A store's source must stay unchanged until it is
waited for, and only then is global memory written.
"""

import numpy as np

from .arithmetic import to_tf32
from .machine import LANES, instruction
from .memory import POISON, RANK_SHIFT, require, swizzled
from .synchronisation import mbarrier_at
from .transfers import shared_addresses

CORNER_BITS = {3: 16, 4: 8, 5: 5}  # of im2col corners and offsets, by rank


class Descriptor:
    """A tensor map that the driver would accept. Axes run from outermost to innermost."""

    def __init__(self, tensor, address):
        self.tensor, self.address, self.size = tensor, address, tensor.view.itemsize
        view, box, windows, rank = tensor.view, tensor.box, tensor.windows, len(tensor.view.shape)
        strides, inner = [s * self.size for n, s in zip(view.shape[:-1], view.strides) if n > 1], box[-1] * self.size
        rules = {
            "a rank of 1 to 5 and sizes of 1 to 2^32": 0 < rank <= 5 and all(0 < n <= 2**32 for n in view.shape),
            "a contiguous last axis": view.strides[-1] == 1 or view.shape[-1] == 1,
            "an address that is a multiple of 16": address % 16 == 0,
            "strides that are multiples of 16 bytes, under 2^40": all(s % 16 == 0 and 0 <= s < 2**40 for s in strides),
            "a box of 1 to 256 along each axis": len(box) == (1 if windows else rank)
            and 0 < min(box) <= max(box) <= 256,
            "box rows of a multiple of 16 bytes": inner % 16 == 0,
            "a swizzle of 0, 32, 64 or 128": tensor.swizzle in (0, 32, 64, 128),
            "box rows no longer than the swizzle": inner <= (tensor.swizzle or inner),
            "box rows as long as the swizzle (the emulator does not model shorter ones)": inner >= tensor.swizzle,
            "4-byte elements for TF32": self.size == 4 or not tensor.tf32,
        }
        if windows:
            half = 2 ** CORNER_BITS.get(rank, 1) // 2
            lower, upper, steps, pixels = windows
            rules |= {
                "a rank of 3 to 5": rank in CORNER_BITS and len(lower) == len(upper) == len(steps) == rank - 2,
                f"corners from {-half} to {half - 1}": all(-half <= corner < half for corner in (*lower, *upper)),
                "corners that enclose a pixel": all(n + u > lo for n, lo, u in zip(view.shape[1:], lower, upper)),
                "steps of 1 to 8": all(0 < step <= 8 for step in steps),
                "1 to 1024 pixels": 0 < pixels <= 1024,
            }
        broken = [rule for rule, holds in rules.items() if not holds]
        require(not broken, f"a tensor map needs {' and '.join(broken)}: {tensor}")

    def _pixels(self, start, offsets):
        """Batch and spatial coordinates of each pixel. At the end of an axis the walk restarts from its corner."""
        (lower, upper, steps, pixels), shape = self.tensor.windows, self.tensor.view.shape
        most = 2 ** CORNER_BITS[len(shape)]
        require(max(offsets) < most, f"im2col offsets {offsets} must be under {most}")
        moves, coordinates = np.arange(pixels), []
        for n, at, low, up, step, offset in reversed(list(zip(shape[1:], start[1:], lower, upper, steps, offsets))):
            require(low <= at < n + up, f"im2col start {start} lies outside the corners of {self.tensor.windows}")
            ahead, each = -(-(n + up - at) // step), -(-(n + up - low) // step)
            coordinates.append(np.where(moves < ahead, at + moves * step, low + (moves - ahead) % each * step) + offset)
            moves = np.where(moves < ahead, 0, 1 + (moves - ahead) // each)
        return [c[:, None] for c in (start[0] + moves, *coordinates[::-1])]

    def elements(self, start, offsets):
        """For each element of the box in order: its address, and whether it lies inside the tensor."""
        view, box = self.tensor.view, self.tensor.box
        require(len(start) == len(view.shape), f"{len(start)} coordinates for a tensor map of rank {len(view.shape)}")
        require(bool(offsets) == bool(self.tensor.windows), "the copy and its tensor map differ in mode")
        require(start[-1] * self.size % 16 == 0, f"the box at {start} does not start on a multiple of 16 bytes")
        if offsets:
            coordinates = [*self._pixels(start, offsets), start[-1] + np.arange(box[0])]
        else:
            coordinates = np.ix_(*(at + np.arange(n) for at, n in zip(start, box)))
        addresses, inside = self.address, True
        for c, n, stride in zip(coordinates, view.shape, view.strides):
            addresses, inside = addresses + c * (stride * self.size), inside & (c >= 0) & (c < n)
        return addresses.ravel(), inside.ravel()


def _shared_address(w, operand, lane, remote):
    return int(shared_addresses(w, operand, lane == LANES, remote)[0])


def _box(made, w, lane, operand, offsets):
    """Global addresses, which of them exist, the element size, the swizzle, and whether to round to TF32."""
    descriptor = w.cluster.maps.get(int(w.file["u64"][operand.base][lane]) + operand.offset)
    require(descriptor, "the operand is not the address of a tensor map")
    start = [int(w.file["s32"][row][lane]) for row in operand.coordinates[::-1]]
    require(made.has("mbarrier::complete_tx::bytes") or min(start) >= 0, f"a store cannot start at {start}")
    elements = descriptor.elements(start, [int(w.file["u16"][row][lane]) for row in offsets[::-1]])
    return *elements, descriptor.size, descriptor.tensor.swizzle, descriptor.tensor.tf32


def _run_of_bytes(w, lane, operand, count):
    start, count = int(w.file["u64"][operand.base][lane]) + operand.offset, int(w.file["u32"][count][lane])
    require(start % 16 == 0 and count % 16 == 0 and count, f"{count} bytes at {start:#x} are not in units of 16")
    return start + np.arange(0, count, 4), np.ones(count // 4, bool), 4, 0, False


def _in_shared(made, shared, start, count, size, swizzle):
    alignment = 128 if made.has("tensor") else 16
    require(start % alignment == 0, f"shared address {start:#x} is not a multiple of {alignment}")
    return shared.indices(swizzled(start + size * np.arange(count), swizzle), size)


def _load(made):
    target, source, *rest = made.operands
    count = None if made.has("tensor") else rest.pop(0)
    barrier, remote = rest.pop(0), made.has("shared::cluster")
    offsets = rest.pop(0) if made.has("im2col") else ()
    offsets, multicast = offsets if isinstance(offsets, tuple) else (offsets,), made.has("multicast::cluster")

    def deliver(w, start, signal, values, swizzle):
        shared, size = w.cluster.shared, values.itemsize
        at = _in_shared(made, shared, start, len(values), size, swizzle)
        mbarrier_at(w.cluster, signal)
        shared.bytes.view(values.dtype)[at // size] = int.from_bytes([POISON] * size)
        shared.unfenced[start : start + values.nbytes] = False

        def complete():
            shared.bytes.view(values.dtype)[at // size] = values
            mbarrier_at(w.cluster, signal).update(expected=-values.nbytes)

        w.cluster.landing.append((w, made, complete))

    def issue(w, lane):
        box = _box(made, w, lane, source, offsets) if count is None else _run_of_bytes(w, lane, source, count)
        addresses, inside, size, swizzle, tf32 = box
        memory, values = w.cluster.memory, np.zeros(len(inside), f"u{size}")
        if inside.any():
            values[inside] = memory.bytes.view(values.dtype)[memory.indices(addresses[inside], size) // size]
        if tf32:
            values = to_tf32(values.view(np.float32)).view(np.uint32)
        start, signal = (_shared_address(w, operand, lane, remote) for operand in (target, barrier))
        require(start >> RANK_SHIFT == signal >> RANK_SHIFT, "the destination and its mbarrier are in different blocks")
        ranks = int(w.file["u16"][rest[0]][lane]) if multicast else 1 << (start >> RANK_SHIFT)
        for rank in range(ranks.bit_length()):
            if ranks >> rank & 1:
                shift = rank - (start >> RANK_SHIFT) << RANK_SHIFT
                deliver(w, start + shift, signal + shift, values, swizzle)

    return issue


def _store(made):
    target, source, *rest = made.operands

    def issue(w, lane):
        box = _box(made, w, lane, target, ()) if made.has("tensor") else _run_of_bytes(w, lane, target, rest[0])
        addresses, inside, size, swizzle, _ = box
        memory, shared = w.cluster.memory, w.cluster.shared
        at = _in_shared(made, shared, _shared_address(w, source, lane, False), len(inside), size, swizzle)
        if inside.any():
            values, unchanged = shared.borrow(at[inside], size, made)
            places = memory.indices(addresses[inside], size, True) // size
            # Not `put`: it copies the whole span of memory if the values happen to lie within it.
            w.stores[lane].open += [unchanged, lambda: memory.bytes.view(values.dtype).__setitem__(places, values)]

    return issue


def _each_lane(function):
    def execute(w, mask):
        for lane in np.flatnonzero(mask).tolist():
            function(w, lane)

    return execute


@instruction("cp.async.bulk")
def _copy(made):
    assert made.has("global") and not made.has("im2col_no_offs")
    return _each_lane(_store(made) if made.has("bulk_group") else _load(made))


@instruction("cp.async.bulk.commit_group")
def _commit(made):
    return _each_lane(lambda w, lane: w.stores[lane].commit())


@instruction("cp.async.bulk.wait_group")
def _wait(made):
    return _each_lane(lambda w, lane: w.stores[lane].wait(int(w.file["u32"][made.operands[0]][lane])))
