"""Launches with their parameters laid out once, so that a call only fills in addresses."""

import ctypes
import struct
import threading
from array import array
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cu

from ....errors import DeviceError
from ... import Runner, Slots
from ..device import Gpu
from . import driver
from .compiler import compiled, identity
from .launch import Launch, TensorMap, view_of

_functions: dict[tuple[str, int], tuple[int, int]] = {}  # by kernel and context


def _function(launch: Launch, gpu: Gpu, context: int) -> tuple[int, int]:
    """The kernel, loaded into the current context, whose id that is; and the shared memory that Triton allocated."""
    key = identity(launch, gpu.sm), context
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


def _configuration(launch: Launch, shared: int, gpu: Gpu) -> Any:
    if shared > gpu.shared_bytes:
        raise DeviceError(f"{launch} needs {shared} bytes of shared memory, over {gpu.shared_bytes}")
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * launch.warps, 1, 1
    config.sharedMemBytes = shared
    if attributes := _attributes(launch.cluster, launch.pdl):
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _TensorMap:
    """A tensor map among the parameters. It is encoded once, and after that only its address is replaced."""

    __slots__ = ("address", "cell", "encoded", "handle", "offset", "slot", "tensor")

    def __init__(self, tensor: TensorMap, cell: int, slot: int, offset: int) -> None:
        self.tensor, self.cell, self.slot, self.offset = tensor, cell, slot, offset
        self.address: int | None = None
        self.encoded: Any = None

    def aim(self, address: int, table: "array[int]") -> None:
        if self.encoded is None:
            self.encoded = driver.encode(self.tensor, address)
            table[self.cell] = self.encoded.getPtr()
            self.handle = ctypes.c_void_p(table[self.cell])
        elif status := driver.library().cuTensorMapReplaceAddress(self.handle, ctypes.c_void_p(address)):
            driver.fail(status)
        self.address = address


class _Launches:
    """An 8-byte cell for each parameter of each launch, and the table of the cells' addresses that the driver reads.

    Kernels are loaded into the primary context at once, and into any other, such as a green one, on demand.
    """

    def __init__(self, steps: Sequence[Launch], slots: Slots, gpu: Gpu, ordinal: int) -> None:
        self.steps, self.gpu, self.ordinal = steps, gpu, ordinal
        self.pointers: list[tuple[int, int, int]] = []  # cell, slot and offset
        self.maps: list[_TensorMap] = []
        self.cells, self.starts = array("q"), list[int]()
        for step in steps:
            self.starts.append(len(self.cells))
            for value in step.parameters():
                self.cells.append(value if isinstance(value, int) else self._cell(value, slots))
        first, count = self.cells.buffer_info()
        self.table = array("q", range(first, first + 8 * count, 8))
        self.configs: list[Any] = []
        self.calls: dict[int, list[tuple[Any, ...]]] = {}
        with driver.current(ordinal):
            self.primary_calls = self._calls(driver.context_id(ordinal))
        self.primary, self.stream, self.lock = int(driver.context(ordinal)), 0, threading.Lock()
        self.current = ctypes.c_void_p()
        self.read_current = partial(driver.library().cuCtxGetCurrent, ctypes.byref(self.current))
        self.launch = driver.library().cuLaunchKernelEx

    def _cell(self, value: Any, slots: Slots) -> int:
        """A float's bits, or nothing yet for an address."""
        if (view := view_of(value)) is None:
            return struct.unpack("i", struct.pack("f", value))[0]
        slot, offset = slots[view.buffer]
        place = len(self.cells), slot, offset + view.offset * view.itemsize
        if isinstance(value, TensorMap):
            self.maps.append(_TensorMap(value, *place))
        else:
            self.pointers.append(place)
        return 0

    def _calls(self, context: int) -> list[tuple[Any, ...]]:
        """The arguments of each `cuLaunchKernelEx`, in the current context, whose id that is."""
        if context not in self.calls:
            loaded = [_function(step, self.gpu, context) for step in self.steps]
            self.configs = self.configs or [
                _configuration(step, shared + step.shared, self.gpu) for step, (_, shared) in zip(self.steps, loaded)
            ]
            table = self.table.buffer_info()[0]
            self.calls[context] = [
                tuple(map(ctypes.c_void_p, (config.getPtr(), function, table + 8 * start, None)))
                for config, (function, _), start in zip(self.configs, loaded, self.starts)
            ]
        return self.calls[context]

    def in_primary(self) -> bool:
        return not self.read_current() and self.current.value == self.primary

    def aim(self, addresses: Sequence[int], stream: int) -> None:
        cells = self.cells
        for cell, slot, offset in self.pointers:
            cells[cell] = addresses[slot] + offset
        for tensor in self.maps:
            if (address := addresses[tensor.slot] + tensor.offset) != tensor.address:
                tensor.aim(address, self.table)
        if stream != self.stream:
            for config in self.configs:
                config.hStream = stream
            self.stream = stream

    def launch_all(self, calls: list[tuple[Any, ...]]) -> None:
        launch = self.launch
        for call in calls:
            if status := launch(*call):
                driver.fail(status)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        with self.lock:
            if self.in_primary():
                self.aim(addresses, stream)
                return self.launch_all(self.primary_calls)
            with driver.owner(self.ordinal, stream) as context:
                calls = self._calls(context)
                self.aim(addresses, stream)
                self.launch_all(calls)


class _Joined:
    """Runs loaded launches back to back. Weights stay where they are, and an allocator tends to give out the same
    memory at each call, so most calls find all parameters as they left them."""

    def __init__(self, parts: Sequence[_Launches]) -> None:
        self.parts, self.calls = parts, [call for part in parts for call in part.primary_calls]
        self.aimed: tuple[list[int], int] | None = None
        self.lock = threading.Lock()

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        first, wanted = self.parts[0], (list(addresses), stream)
        with self.lock:
            aimed, self.aimed = self.aimed, None
            if wanted == aimed and first.in_primary():
                first.launch_all(self.calls)
            else:
                for part in self.parts:
                    part(addresses, stream)
            self.aimed = wanted


def load(steps: Sequence[Launch], slots: Slots, gpu: Gpu) -> Runner:
    if gpu.ordinal is None:
        raise DeviceError(f"this plan only describes {gpu.target}; there is no such GPU to run it on")
    return _Launches(steps, slots, gpu, gpu.ordinal)


def join(runners: Sequence[Any]) -> Runner:
    """One runner for several that `load` gave, which nothing else may call from now on."""
    return _Joined(runners) if runners[1:] else runners[0]
