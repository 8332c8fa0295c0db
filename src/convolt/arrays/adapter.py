"""The process's one WebGPU device, and its memory.

WebGPU has no pointers, so each buffer is given a range of made-up addresses. Everything above can then treat
it like any other memory.
"""

import contextlib
import itertools
import os
import threading
from collections import deque
from functools import cache
from typing import Any

import numpy as np
import wgpu

from ..errors import DeviceError
from ..problem import round_up

ALIGNMENT = 256  # bytes; every adapter can bind a buffer from a multiple of this
_RANGE = 1 << 48  # addresses of one buffer
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_SPARE_BYTES = 2 << 30

_lock = threading.RLock()
_numbers = itertools.count(1)
_buffers: dict[int, Any] = {}
_released: deque[int] = deque()  # filled by finalisers, which must not wait for the lock
_spare: list[int] = []
_owner: int | None = None  # the process that loaded the drivers


def preferred(adapters: list[Any]) -> Any:
    """The fastest kind of adapter, software last. OpenGL lacks WebGPU's guarantees and is left out."""
    usable = [adapter for adapter in adapters if adapter.info["backend_type"] != "OpenGL"]
    if not usable:
        raise DeviceError("the webgpu back end found no adapter; it needs a Vulkan, Metal or Direct3D 12 driver")
    return min(usable, key=lambda adapter: _KINDS.index(adapter.info["adapter_type"]))


@cache
def _open() -> Any:
    """Listing OpenGL's adapters makes Mesa's LLVM global, and importing Triton, which has its own, then crashes."""
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    with contextlib.suppress(RuntimeError):  # the program has started wgpu itself
        set_instance_extras(backends=["Primary"])
    adapter = preferred(wgpu.gpu.enumerate_adapters_sync())
    return adapter.request_device_sync(required_features=list({"shader-f16"} & adapter.features))


def opened() -> Any:
    """The `wgpu.GPUDevice`, opened on first use."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():  # the driver's threads stayed in the parent, and any call would wait for them for ever
        raise DeviceError(
            "WebGPU cannot be used in a forked child of a process that has used it; "
            'start the child with multiprocessing.get_context("spawn")'
        )
    with _lock:
        return _open()


def locate(address: int) -> tuple[Any, int]:
    """The buffer that holds an address, and the offset in it."""
    number, offset = divmod(address, _RANGE)
    return _buffers[number], offset


def _take(size: int) -> int:
    """A spare buffer of this size or a new one. WebGPU clears new buffers, which costs as much as a light kernel."""
    while _released:
        _spare.append(_released.popleft())
    for number in reversed(_spare):
        if _buffers[number].size == size:
            _spare.remove(number)
            return number
    while _spare and (len(_spare) > 64 or size + sum(_buffers[n].size for n in _spare) > _SPARE_BYTES):
        _buffers.pop(_spare.pop(0)).destroy()
    try:
        buffer = opened().create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
    except wgpu.GPUError as error:
        raise DeviceError(f"the WebGPU adapter could not allocate {size} bytes: {error}") from error
    _buffers[number := next(_numbers)] = buffer
    return number


class Block:
    """Device memory that lasts while this object lives. The one queue runs in order, so reuse is safe at once."""

    address = stream = 0

    def __init__(self, nbytes: int) -> None:
        size, most = round_up(max(nbytes, 1), ALIGNMENT), opened().limits["max-buffer-size"]
        if size > most:
            raise DeviceError(
                f"an array of {nbytes} bytes is larger than this WebGPU adapter's largest buffer, {most} bytes; "
                "split the batch"
            )
        with _lock:
            self.address = _take(size) * _RANGE

    def __del__(self, release: Any = _released.append, span: int = _RANGE) -> None:  # globals go first at exit
        if self.address:
            release(self.address // span)

    def write(self, offset: int, data: np.ndarray) -> None:
        """Copy bytes in. WebGPU moves whole words, so up to 3 bytes on each side are cleared."""
        head, tail = offset % 4, -(offset + data.size) % 4
        if data.size:
            words = np.pad(data, (head, tail)) if head or tail else data
            opened().queue.write_buffer(locate(self.address)[0], offset - head, words)

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        """Wait for the queue, and copy bytes out."""
        if not nbytes:
            return np.empty(0, np.uint8)
        head = offset % 4
        words = opened().queue.read_buffer(locate(self.address)[0], offset - head, round_up(head + nbytes, 4))
        return np.frombuffer(words, np.uint8, nbytes, head)
