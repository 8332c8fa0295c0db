"""What becomes of a thread's sums: the epilogue, or for a weight gradient a total through shared memory."""

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, combine
from . import timing

THREADS = tl.constexpr(timing.THREADS)
PITCH = tl.constexpr(4 * (timing.THREADS + 1))  # of the table's rows, so that its columns spread over the banks


def table_bytes(registers: int) -> int:
    return 16 + (registers + 1) * PITCH.value


@gluon.jit
def combined(sums: tl.tuple, epilogue: EpilogueParams, biases: tl.tuple, residuals: tl.tuple) -> tl.tuple:
    values = ptx.filled(0, 0)
    for i in tl.static_range(len(sums)):
        bias, residual = None if biases is None else biases[i], None if residuals is None else residuals[i]
        values += (combine(sums[i], epilogue, bias, residual),)
    return values


@gluon.jit
def tabled(shared: tl.tensor, sums: tl.tuple) -> tl.tensor:
    """The address of a table with a row for each register and a column for each thread. It overwrites all else."""
    ptx.sync(0, THREADS)
    for i in tl.static_range(len(sums)):
        ptx.store_shared(shared + 16 + i * PITCH + ptx.thread_id() * 4, (sums[i],), True)
    ptx.sync(0, THREADS)
    return shared + 16


@gluon.jit
def entry(address: tl.tensor) -> tl.tensor:
    return ptx.load_shared(address, 4)[0].to(tl.float32, bitcast=True)


@gluon.jit
def team_sum(address: tl.tensor, stop: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Every `step`th of the `stop` entries from an address on."""
    total = 0.0
    for column in range(0, stop, step):
        total += entry(address + column * 4)
    return total
