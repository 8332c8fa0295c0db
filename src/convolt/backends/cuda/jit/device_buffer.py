"""Device memory for arrays that live on the host, taken straight from the driver."""

import weakref

import numpy as np
from cuda.bindings import driver as cu

from ..device import Gpu
from .driver import aside, checked, side_stream


def _free(ordinal: int, address: int) -> None:
    with aside(ordinal):
        checked(cu.cuMemFree(address))


class DeviceBuffer:
    """Copies are ordered with kernels on `stream`. None of it disturbs a CUDA graph that is being captured."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        assert gpu.ordinal is not None
        self.ordinal, self.stream = gpu.ordinal, side_stream(gpu.ordinal)
        with aside(self.ordinal):
            self.address = int(checked(cu.cuMemAlloc(max(nbytes, 1))))
        weakref.finalize(self, _free, self.ordinal, self.address)

    def write(self, offset: int, data: np.ndarray) -> None:
        with aside(self.ordinal):
            checked(cu.cuMemcpyHtoDAsync(self.address + offset, data.ctypes.data, data.size, self.stream))
            checked(cu.cuStreamSynchronize(self.stream))

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        with aside(self.ordinal):
            checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, self.address + offset, nbytes, self.stream))
            checked(cu.cuStreamSynchronize(self.stream))
        return data
