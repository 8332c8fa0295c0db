"""The state spaces. Each turns addresses into checked indices of one array of bytes."""

import ctypes

import numpy as np

POISON = 0xFF  # a NaN in every floating-point type
SHARED_START = 1024  # the system keeps the first KiB
RANK_SHIFT = 24  # a shared address holds its block's rank in the cluster from this bit up
SHARED_WINDOW = 1 << 56  # where shared memory lies among generic addresses


class Fault(AssertionError):
    """The kernel did something that a GPU does not allow, or that the emulator does not model."""


def require(condition, message):
    if not condition:
        raise Fault(message)


def swizzled(addresses, span):
    """The 16-byte chunks of each `span` bytes, permuted by the address's bits from 7 up."""
    return addresses ^ ((addresses >> 3) & (span - 16)) if span else addresses


def _aligned(addresses, size, space):
    if np.count_nonzero(off := addresses & (size - 1)):
        raise Fault(f"{space} address {addresses[off != 0][0]:#x} is not a multiple of {size}")


class Global:
    """Host memory. An extent is a name, the first byte's address, the address past the last, and if it is written."""

    def __init__(self, extents, parameters=()):
        self.extents, self.parameters = extents, np.array(parameters, np.uint64)
        self.base = min((start for _, start, _, _ in extents), default=0) // 16 * 16
        size = (max((stop for _, _, stop, _ in extents), default=0) - self.base + 15) // 16 * 16
        self.bytes = np.frombuffer((ctypes.c_uint8 * size).from_address(self.base), np.uint8) if size else None

    def indices(self, addresses, size, writing=False):
        _aligned(addresses, size, "global")
        allowed = [(start, stop) for _, start, stop, written in self.extents if written or not writing]
        low, high = int(addresses.min()), int(addresses.max()) + size
        if not any(start <= low and high <= stop for start, stop in allowed):
            for address in addresses.ravel().tolist():
                if not any(start <= address <= stop - size for start, stop in allowed):
                    name, start, stop, written = min(
                        self.extents, key=lambda e: max(e[1] - address, address + size - e[2])
                    )
                    raise Fault(
                        f"{'store' if writing else 'load'} of {size} bytes outside the launch's views: at byte "
                        f"{address - start} of {'' if written else 'read-only '}{name}, which has {stop - start}"
                    )
        return addresses - self.base


class Local:
    """A warp's local memory: one array of `size` bytes for each lane."""

    def __init__(self, size):
        self.size, self.bytes = size, np.full(32 * size, POISON, np.uint8)

    def of(self, lanes, addresses):
        require(addresses.min() >= 0 and addresses.max() < self.size, f"outside the {self.size} bytes of local memory")
        return lanes * self.size + addresses

    def indices(self, addresses, size, writing=False):
        _aligned(addresses, size, "local")
        return addresses


class Shared:
    """The shared memory of one cluster. `unfenced` marks what threads wrote since their block's last proxy fence."""

    def __init__(self, blocks, size):
        self.size, self.alive = size, [True] * blocks
        self.bytes = np.zeros(blocks << RANK_SHIFT, np.uint8)
        self.unfenced = np.zeros(blocks << RANK_SHIFT, bool)
        for rank in range(blocks):
            self.bytes[self.of(rank)] = POISON

    def of(self, rank):
        start = (rank << RANK_SHIFT) + SHARED_START
        return slice(start, start + self.size)

    def indices(self, addresses, size, writing=False):
        _aligned(addresses, size, "shared")
        low, high = int(addresses.min()), int(addresses.max())
        rank = low >> RANK_SHIFT
        if rank != high >> RANK_SHIFT:
            for other in np.unique(addresses >> RANK_SHIFT):
                self.indices(addresses[addresses >> RANK_SHIFT == other], size, writing)
            return addresses
        require(0 <= rank < len(self.alive), f"shared address {low:#x} is in no block of the cluster")
        require(self.alive[rank], f"block {rank} of the cluster has exited, and its shared memory is gone")
        start = self.of(rank).start
        if low < start or high + size > start + self.size:
            raise Fault(f"shared bytes {low - start} to {high + size - start} are outside the {self.size} allocated")
        if writing:
            self.unfenced[addresses[..., None] + np.arange(size)] = True
        return addresses

    def borrow(self, addresses, size, reader):
        """Start an asynchronous read. Returns the elements, and a check to make when it has been waited for."""
        require(
            not np.count_nonzero(self.unfenced.take(addresses)),
            "reads shared memory that threads wrote, with no fence.proxy.async since",
        )
        elements, at = self.bytes.view(f"u{size}"), addresses // size
        values = elements.take(at)

        def unchanged():
            if np.count_nonzero(changed := elements.take(at) != values):
                byte = addresses[changed][0] % (1 << RANK_SHIFT) - SHARED_START
                raise Fault(f"shared byte {byte} was overwritten before this wait, while being read by {reader}")

        return values, unchanged
