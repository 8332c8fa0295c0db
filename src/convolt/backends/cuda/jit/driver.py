"""The CUDA driver, through cuda-bindings: devices, contexts, modules and tensor maps."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from ....errors import DeviceError
from ....problem import View
from ..device import TYPICAL, Gpu, reached_bandwidth, restricted, restriction
from ..rates import rates_file, read_rates
from .assembler import require_loadable
from .compiler import Binary
from .launch import TensorMap

DEFAULT_STREAMS = (0, 1, 2)  # the null stream, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD


@cache
def library() -> Any:
    """For the few calls that every launch makes. They return a plain status, in a fraction of cuda-bindings' time."""
    return ctypes.CDLL("libcuda.so.1")


def fail(status: int) -> None:
    checked((cu.CUresult(status),))


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        hint = " (CUDA does not survive fork: start workers with 'spawn')" if status == 3 else ""
        raise DeviceError(f"the CUDA driver reported {status.name}{hint}")
    return values[0] if values else None


@cache
def present(ordinal: int) -> Gpu:
    try:
        checked(cu.cuInit(0))
    except RuntimeError as error:
        raise DeviceError(f"no CUDA GPU can be used: {error}") from error

    def attribute(name: str) -> int:
        return checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), ordinal))

    sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if sm < min(TYPICAL):
        raise DeviceError(f"GPU {ordinal} is sm_{sm}; convolt needs sm_{min(TYPICAL)} or newer")
    require_loadable(sm)
    typical, multiprocessors = (
        TYPICAL[max(known for known in TYPICAL if known <= sm)],
        attribute("MULTIPROCESSOR_COUNT"),
    )
    name = checked(cu.cuDeviceGetName(256, ordinal)).partition(b"\0")[0].decode()
    bandwidth = reached_bandwidth(attribute("MEMORY_CLOCK_RATE"), attribute("GLOBAL_MEMORY_BUS_WIDTH"))
    if attribute("INTEGRATED") or not bandwidth:  # the host's memory, whose clock the driver does not know
        bandwidth = typical.bandwidth
    gpu = typical._replace(
        sm=sm,
        multiprocessors=multiprocessors,
        bandwidth=bandwidth,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        ordinal=ordinal,
        name=name,
    )
    if older := restriction():
        gpu = restricted(gpu, older)
    return gpu._replace(rates=read_rates(rates_file(gpu.name, multiprocessors)))


@cache
def context(ordinal: int) -> Any:
    """The device's primary context, which PyTorch, CuPy and JAX use too."""
    present(ordinal)  # starts the driver, in a process that was only told of the GPU
    return checked(cu.cuDevicePrimaryCtxRetain(ordinal))


@cache
def context_id(ordinal: int) -> int:
    return int(checked(cu.cuCtxGetId(context(ordinal))))


@contextmanager
def current(ordinal: int) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent(context(ordinal)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@contextmanager
def owner(ordinal: int, stream: int) -> Iterator[int]:
    """Makes current the context that `stream` belongs to, such as a green one, and yields its id.

    The default streams belong to the caller's context, if that is on this GPU. Ids, unlike handles, are never reused.
    """
    found = checked(cu.cuCtxGetCurrent())
    if not int(found) or int(checked(cu.cuCtxGetDevice())) != ordinal:
        found = context(ordinal)
    elif stream not in DEFAULT_STREAMS:
        found = checked(cu.cuStreamGetCtx(stream))
    checked(cu.cuCtxPushCurrent(found))
    try:
        yield int(checked(cu.cuCtxGetId(found)))
    finally:
        cu.cuCtxPopCurrent()


@contextmanager
def relaxed() -> Iterator[None]:
    """This thread may allocate and wait while another stream is captured into a graph."""
    usual = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(usual)


@contextmanager
def aside(ordinal: int) -> Iterator[None]:
    with current(ordinal), relaxed():
        yield


@cache
def side_stream(ordinal: int) -> int:
    """For work that the caller's arrays have no part in. It waits for no other stream."""
    with aside(ordinal):
        return int(checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def load_function(binary: Binary, gpu: Gpu) -> int:
    """Into the current context."""
    function = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(binary.cubin)), binary.name.encode()))
    most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cu.cuFuncSetAttribute(function, most_shared, gpu.shared_bytes))
    if (
        restriction()
    ):  # or more blocks would share a multiprocessor than on that GPU; the driver rounds the percentage up
        carve_out = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(cu.cuFuncSetAttribute(function, carve_out, 100 * gpu.shared_bytes // TYPICAL[90].shared_bytes))
    return int(function)


def _fetched(view: View) -> int:
    """The bytes that a miss brings into the L2: a whole line, unless half of it would lie between the tensor's rows,
    as in a thin slice of a concatenation."""
    pitch = min((stride for n, stride in zip(view.shape[:-1], view.strides) if n > 1), default=0)
    return 64 if view.shape[-1] * view.itemsize <= 64 <= (pitch - view.shape[-1]) * view.itemsize else 128


def encode(tensor: TensorMap, address: int) -> Any:
    view, windows = tensor.view, tensor.windows
    kind = "TFLOAT32" if tensor.tf32 else {1: "UINT8", 2: "UINT16", 4: "UINT32"}[view.itemsize]
    where = (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(view.shape),
        address,
        [cu.cuuint64_t(n) for n in view.shape[::-1]],
        [cu.cuuint64_t(s * view.itemsize if n > 1 else 16) for n, s in zip(view.shape[-2::-1], view.strides[-2::-1])],
    )
    how = (
        [cu.cuuint32_t(s) for s in ((1, *windows.steps[::-1], 1) if windows else [1] * len(view.shape))],
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle((0, 32, 64, 128).index(tensor.swizzle)),
        getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{_fetched(view)}B"),
        cu.CUtensorMapFloatOOBfill(0),
    )
    if windows is None:
        encoded = checked(cu.cuTensorMapEncodeTiled(*where, [cu.cuuint32_t(n) for n in tensor.box[::-1]], *how))
    else:
        corners = list(windows.lower[::-1]), list(windows.upper[::-1])
        encoded = checked(cu.cuTensorMapEncodeIm2col(*where, *corners, tensor.box[0], windows.pixels, *how))
    if view.reach[1] * view.itemsize < 2**17 and checked(cu.cuDriverGetVersion()) <= 13010:
        # These drivers set a bit for small tensors that makes copies fault near the end of an allocation.
        ctypes.c_uint64.from_address(encoded.getPtr() + 8).value &= ~(1 << 21)
    return encoded
