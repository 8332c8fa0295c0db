"""Device code for both layouts: the epilogue, and a block's reduction of its accumulators through shared memory."""

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, combine

THREADS = tl.constexpr(128)  # of a block: one warp for each scheduler
RESERVED = tl.constexpr(16)  # bytes at the start of shared memory, which `ptx.shared_base` takes
SPILL_PITCH = tl.constexpr(4 * (THREADS.value + 1))  # bytes in a row of the table; the extra word spreads the banks


def spill_bytes(registers: int) -> int:
    return RESERVED.value + (registers + 1) * SPILL_PITCH.value


@gluon.jit
def next_stage(stage: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    return tl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def apply_epilogue(acc: tl.tuple, epilogue: EpilogueParams, biases: tl.tuple, residuals: tl.tuple) -> tl.tuple:
    values = ptx.filled(0, 0)
    for i in tl.static_range(len(acc)):
        bias, residual = None if biases is None else biases[i], None if residuals is None else residuals[i]
        values += (combine(acc[i], epilogue, bias, residual),)
    return values


@gluon.jit
def spill_acc(shared: tl.tensor, acc: tl.tuple) -> tl.tensor:
    """Store the accumulators as a table, a row for each register and a column for each thread; return its address."""
    ptx.sync(0, THREADS)  # every thread has read the last stage, which the table overwrites
    for i in tl.static_range(len(acc)):
        ptx.store_shared(shared + RESERVED + i * SPILL_PITCH + ptx.thread_id() * 4, (acc[i],), True)
    ptx.sync(0, THREADS)  # the table is complete
    return shared + RESERVED


@gluon.jit
def load_acc(address: tl.tensor) -> tl.tensor:
    return ptx.load_shared(address, 4)[0].to(tl.float32, bitcast=True)


@gluon.jit
def sum_columns(address: tl.tensor, stop: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Every `step`th of the `stop` entries from an address on."""
    total = 0.0
    for column in range(0, stop, step):
        total += load_acc(address + column * 4)
    return total
