"""Device memory for arrays that live on the host, taken straight from the driver."""

import weakref

import numpy as np
from cuda.bindings import driver as cu

from .device import Gpu
from .driver import checked, current


def _free(ordinal: int, address: int) -> None:
    with current(ordinal):
        checked(cu.cuMemFree(address))


class Block:
    """Copies are ordered with kernels on the default stream."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        assert gpu.ordinal is not None
        self.ordinal = gpu.ordinal
        with current(self.ordinal):
            self.address = int(checked(cu.cuMemAlloc(max(nbytes, 1))))
        weakref.finalize(self, _free, self.ordinal, self.address)

    def write(self, offset: int, data: np.ndarray) -> None:
        with current(self.ordinal):
            checked(cu.cuMemcpyHtoD(self.address + offset, data.ctypes.data, data.size))

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        with current(self.ordinal):
            checked(cu.cuMemcpyDtoH(data.ctypes.data, self.address + offset, nbytes))
        return data
