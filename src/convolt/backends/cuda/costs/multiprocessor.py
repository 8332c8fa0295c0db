"""What the blocks on a multiprocessor of sm_80 or newer share: registers, shared memory and tensor cores."""

from ..device import TYPICAL, Gpu

REGISTERS = 2**16
SCHEDULERS = 4  # each has its own part of the registers
MOST_REGISTERS = 255  # of a thread; they are allotted in eights
SYSTEM_SHARED = 1024  # bytes of shared memory that the driver adds to each block's


def blocks_in_shared(gpu: Gpu, nbytes: int) -> int:
    """How many blocks of `nbytes` fit one multiprocessor's shared memory."""
    return (gpu.shared_bytes + SYSTEM_SHARED) // (nbytes + SYSTEM_SHARED)


def at_h100_speed(gpu: Gpu, mmas: float) -> float:
    """The MMAs that an H100's multiprocessor gets through while this one does `mmas`."""
    return mmas * TYPICAL[90].sm_flops / gpu.sm_flops
