"""What reaches the driver, which a stand-in plays here; and on a GPU, a real green context."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cu
from support.tensors import assert_near, needs_gpu, normal, widened

import convolt
from convolt import Spec
from convolt.backends.cuda.device import TYPICAL
from convolt.backends.cuda.jit import driver, runner
from convolt.backends.cuda.jit.launch import TensorMap, view_of
from convolt.plans import request
from convolt.runtime import Program
from convolt.settings import Options

PRIMARY, GREEN, OTHER_GPUS = 0x10, 0x20, 0x30
PRIMARY_STREAM, GREEN_STREAM = 0x11, 0x21


class Map:
    """Stands in for an encoded tensor map: just its address."""

    def __init__(self, tensor, address):
        self.address = ctypes.c_int64(address)

    def getPtr(self):
        return ctypes.addressof(self.address)


class Driver:
    """A function is the number of its step, plus 256 times the context that it was loaded into."""

    def __init__(self, steps):
        self.steps, self.stack, self.launched, self.status = steps, [PRIMARY], [], 0

    def bindings(self):
        return {
            "cuCtxGetCurrent": lambda: (0, self.stack[-1]),
            "cuCtxGetDevice": lambda: (0, int(self.stack[-1] == OTHER_GPUS)),
            "cuCtxGetId": lambda context: (0, context),
            "cuStreamGetCtx": lambda stream: (0, stream - 1),
            "cuCtxPushCurrent": lambda context: (self.stack.append(context),),
            "cuCtxPopCurrent": lambda: (0, self.stack.pop()),
        }

    def function(self, step, gpu, context):
        assert context == self.stack[-1]
        return 256 * context + [id(s) for s in self.steps].index(id(step)), 0

    def cuCtxGetCurrent(self, found):
        found._obj.value = self.stack[-1]

    def cuTensorMapReplaceAddress(self, tensor, address):
        ctypes.c_int64.from_address(tensor.value).value = address.value

    def cuLaunchKernelEx(self, config, function, table, _):
        (context, index), config = divmod(function.value, 256), cu.CUlaunchConfig(_ptr=config.value)
        assert context == self.stack[-1]
        cells = (ctypes.POINTER(ctypes.c_int64) * len(self.steps[index].parameters())).from_address(table.value)
        self.launched.append((context, int(config.hStream), config.gridDimX, [cell[0] for cell in cells]))
        return self.status


@pytest.fixture
def program():
    x, w = Spec((1, 128, 9001), "bfloat16"), Spec((128, 128, 7), "bfloat16")
    program = Program(*request(convolt.conv1d, x, w, padding=3, activation=("leaky_relu", 0.25)), Options(), "sm_90")
    program.device = program.device._replace(ordinal=0)
    return program


@pytest.fixture
def fake(program, monkeypatch):
    fake = Driver(program.schedule.steps)
    monkeypatch.setattr(driver, "cu", SimpleNamespace(**vars(cu) | fake.bindings()))
    monkeypatch.setattr(driver, "library", lambda: fake)
    monkeypatch.setattr(driver, "context", lambda ordinal: PRIMARY)
    monkeypatch.setattr(driver, "context_id", lambda ordinal: PRIMARY)
    monkeypatch.setattr(driver, "encode", Map)
    monkeypatch.setattr(runner, "_function", fake.function)
    return fake


def whole(program):
    return program.load(program.schedule.steps)


def joined(program):
    assert len(program.schedule.steps) > 1
    slots = {buffer: (i, 0) for i, buffer in enumerate(program.buffers)}
    slots |= {buffer: (len(program.buffers), at) for buffer, at in program.schedule.layout.offsets.items()}
    return runner.join([runner.load([step], slots, program.device) for step in program.schedule.steps])


@pytest.mark.parametrize("load", [whole, joined])
def test_each_launch_carries_its_own_addresses_and_stream(program, fake, load):
    steps, offsets = program.schedule.steps, program.schedule.layout.offsets
    assert any(isinstance(value, TensorMap) for step in steps for value in step.parameters())

    def expected(value, addresses):
        if view := view_of(value):
            starts = dict(zip(program.buffers, addresses)) | {b: addresses[-1] + at for b, at in offsets.items()}
            return starts[view.buffer] + view.offset * view.itemsize
        return struct.unpack("i", struct.pack("f", value))[0] if isinstance(value, float) else value

    run = load(program)
    for base, stream in (1, 0), (5, 7), (5, 7), (5, 0), (1, 0):
        addresses = [(base + i) << 32 for i in range(4)]
        fake.launched.clear()
        run(addresses, stream)
        assert fake.launched == [
            (PRIMARY, stream, s.grid[0], [expected(v, addresses) for v in s.parameters()]) for s in steps
        ]


@pytest.mark.parametrize("load", [whole, joined])
def test_launches_go_to_the_context_of_their_stream(program, fake, load):
    run = load(program)
    for current, stream, context in (
        (GREEN, 0, GREEN),
        (GREEN, GREEN_STREAM, GREEN),
        (GREEN, PRIMARY_STREAM, PRIMARY),
        (PRIMARY, 0, PRIMARY),
        (0, 0, PRIMARY),
        (OTHER_GPUS, 0, PRIMARY),
    ):
        fake.stack, fake.launched = [current], []
        run([1 << 32] * 4, stream)
        assert {launch[:2] for launch in fake.launched} == {(context, stream)} and fake.stack == [current]


def test_a_failed_launch_raises_and_is_the_last(program, fake):
    fake.status = int(cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)
    with pytest.raises(convolt.DeviceError, match="ILLEGAL_ADDRESS"):
        program.load(program.schedule.steps)([1 << 32] * 4, 0)
    assert len(fake.launched) == 1


def described_by_the_driver(monkeypatch, sm, multiprocessors, kilohertz, bus_bits, integrated=0):
    facts = dict(zip(("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"), divmod(sm, 10)))
    facts |= {"MULTIPROCESSOR_COUNT": multiprocessors, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": TYPICAL[sm].shared_bytes}
    facts |= {"MEMORY_CLOCK_RATE": kilohertz, "GLOBAL_MEMORY_BUS_WIDTH": bus_bits, "INTEGRATED": integrated}
    calls = {
        "cuInit": lambda flags: (0,),
        "cuDeviceGetName": lambda size, ordinal: (0, b"Some GPU\0 "),
        "cuDeviceGetAttribute": lambda name, ordinal: (0, facts[name.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]),
    }
    monkeypatch.setattr(driver, "cu", SimpleNamespace(**vars(cu) | calls))
    return driver.present.__wrapped__(0)


def test_a_gpu_is_not_taken_for_its_sister(monkeypatch):
    h100 = described_by_the_driver(monkeypatch, 90, 132, 2619000, 5120)
    assert h100 == TYPICAL[90]._replace(ordinal=0, name="Some GPU")
    h200 = described_by_the_driver(monkeypatch, 90, 132, 3201000, 6016)
    rtx_3060 = described_by_the_driver(monkeypatch, 86, 28, 7501000, 192)
    assert (h200.bandwidth, rtx_3060.bandwidth, rtx_3060.multiprocessors) == (4.3e6, 0.32e6, 28)
    assert described_by_the_driver(monkeypatch, 87, 8, 624000, 128, integrated=1).bandwidth == TYPICAL[87].bandwidth


@needs_gpu
def test_in_a_green_context_a_call_waits_for_the_work_before_it():
    x, w = (normal(*shape, device="cuda", dtype=torch.float16) for shape in ((2, 64, 20, 20), (64, 64, 3, 3)))
    late, expected = torch.zeros_like(x), torch.nn.functional.conv2d(widened(x), widened(w))
    convolt.conv2d(late, w)
    torch.cuda.synchronize()
    sms = driver.checked(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups = driver.checked(cu.cuDevSmResourceSplitByCount(1, sms, 0, 16))
    description = driver.checked(cu.cuDevResourceGenerateDesc(groups, 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = driver.checked(cu.cuGreenCtxCreate(description, 0, flags))
    driver.checked(cu.cuCtxPushCurrent(driver.checked(cu.cuCtxFromGreenCtx(green))))
    try:
        convolt.conv2d(late, w)  # loads the kernels, which may wait for the GPU
        torch.cuda._sleep(10**8)
        late.copy_(x)
        y = convolt.conv2d(late, w).cpu()
    finally:
        cu.cuCtxPopCurrent()
    assert_near([y], [expected], 2**-10)
