"""Launches with their parameters laid out once, so that a call only fills in addresses."""

import struct
import threading
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from ....errors import DeviceError
from ... import Runner, Slots
from ..device import Gpu
from . import driver
from .compiler import compiled, variant
from .launch import Launch, TensorMap, view_of

_functions: dict[tuple[str, int | None], tuple[Any, int]] = {}


def _function(launch: Launch, gpu: Gpu) -> tuple[Any, int]:
    """The loaded kernel and the shared memory that its compiler allocated."""
    key = variant(launch, gpu.sm), gpu.ordinal
    if key not in _functions:
        binary = compiled(launch, gpu.sm)
        _functions[key] = driver.load_function(binary, gpu), binary.shared
    return _functions[key]


@cache
def _attributes(cluster: int, pdl: bool) -> list[Any]:
    attributes = []
    if cluster > 1:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if pdl:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    return attributes


def _configuration(launch: Launch, shared: int) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * launch.warps, 1, 1
    config.sharedMemBytes = shared
    if attributes := _attributes(launch.cluster, launch.pdl):
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Prepared:
    """One launch: an 8-byte cell for each parameter, and the table of their addresses that the driver reads."""

    __slots__ = ("cells", "config", "function", "maps", "pointers", "stream", "table", "table_address")

    def __init__(self, launch: Launch, slots: Slots, gpu: Gpu) -> None:
        self.function, shared = _function(launch, gpu)
        if shared + launch.shared > gpu.shared_bytes:
            raise DeviceError(
                f"{launch} needs {shared + launch.shared} bytes of shared memory, over {gpu.shared_bytes}"
            )
        self.config, self.stream = _configuration(launch, shared + launch.shared), 0
        self.pointers: list[tuple[int, int, int]] = []
        self.maps: list[list[Any]] = []
        values = launch.parameters()
        for i, value in enumerate(values):
            if isinstance(value, int):
                continue
            if view := view_of(value):
                slot, offset = slots[view.buffer]
                place, values[i] = (i, slot, offset + view.offset * view.itemsize), 0
                if isinstance(value, TensorMap):
                    self.maps.append([*place, value, None, None])
                else:
                    self.pointers.append(place)
            elif isinstance(value, float):
                (values[i],) = struct.unpack("i", struct.pack("f", value))
        self.cells = array("q", values)
        first, count = self.cells.buffer_info()
        self.table = array("q", range(first, first + 8 * count, 8))
        self.table_address = self.table.buffer_info()[0]

    def aim_maps(self, addresses: Sequence[int]) -> None:
        for entry in self.maps:
            i, slot, offset, tensor, encoded, last = entry
            address = addresses[slot] + offset
            if address == last:
                continue
            if encoded is None:
                entry[4] = driver.encode(tensor, address)
                self.table[i] = entry[4].getPtr()
            elif (result := cu.cuTensorMapReplaceAddress(encoded, address))[0]:
                driver.checked(result)
            entry[5] = address


class _Launches:
    __slots__ = ("context", "launches", "lock", "ordinal")

    def __init__(self, launches: list[_Prepared], ordinal: int) -> None:
        self.launches, self.ordinal, self.context = launches, ordinal, int(driver.context(ordinal))
        self.lock = threading.Lock()

    def run(self, addresses: Sequence[int], stream: int) -> None:
        if int(cu.cuCtxGetCurrent()[1] or 0) != self.context:
            with driver.current(self.ordinal):
                return self.run(addresses, stream)
        with self.lock:
            for launch in self.launches:
                cells = launch.cells
                for i, slot, offset in launch.pointers:
                    cells[i] = addresses[slot] + offset
                if launch.maps:
                    launch.aim_maps(addresses)
                if stream != launch.stream:
                    launch.config.hStream = launch.stream = stream
                if (result := cu.cuLaunchKernelEx(launch.config, launch.function, launch.table_address, 0))[0]:
                    driver.checked(result)


def load(steps: Sequence[Launch], slots: Slots, gpu: Gpu) -> Runner:
    if gpu.ordinal is None:
        raise DeviceError(f"this plan only describes {gpu.target}; there is no such GPU to run it on")
    return _Launches([_Prepared(step, slots, gpu) for step in steps], gpu.ordinal).run
