"""Times work on a stream as a network would meet it: with none of its operands in the L2 cache."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver as cu

from ..device import Gpu
from .driver import checked, owner, relaxed

HEAD_START = 200  # microseconds for which the flush keeps the GPU busy, while the host enqueues the timed call


def seconds(run: Callable[[], Any], gpu: Gpu, stream: int) -> float:
    assert gpu.ordinal is not None
    with owner(gpu.ordinal, stream), relaxed(), ExitStack() as held:
        l2 = checked(cu.cuDeviceGetAttribute(cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, gpu.ordinal))
        nbytes = 2 * l2  # lines are not evicted strictly in order
        held.callback(cu.cuMemFree, flush := checked(cu.cuMemAlloc(nbytes)))
        held.callback(cu.cuStreamSynchronize, stream)
        held.callback(cu.cuEventDestroy, start := checked(cu.cuEventCreate(0)))
        held.callback(cu.cuEventDestroy, end := checked(cu.cuEventCreate(0)))
        for _ in range(math.ceil(HEAD_START * gpu.bandwidth / nbytes)):
            checked(cu.cuMemsetD32Async(flush, 0, nbytes // 4, stream))
        checked(cu.cuEventRecord(start, stream))
        run()
        checked(cu.cuEventRecord(end, stream))
        checked(cu.cuEventSynchronize(end))
        return checked(cu.cuEventElapsedTime(start, end)) / 1e3
