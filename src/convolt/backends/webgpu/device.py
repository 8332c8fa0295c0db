"""The facts about a WebGPU adapter that planning needs."""

from functools import cache
from typing import NamedTuple

from ...arrays.adapter import opened

CLOCK = 1700  # cycles in a microsecond
LANES = 128  # instructions that one compute unit starts in a cycle
UNIT_BANDWIDTH = 40e3  # bytes that one compute unit moves in a microsecond
DISPATCH_COST = 4.0  # microseconds that one more dispatch adds


class Adapter(NamedTuple):
    """The defaults are the limits that WebGPU guarantees. It does not tell an adapter's size: `units` is a guess."""

    binding_bytes: int = 128 << 20
    workgroups: int = 65535  # along one axis of a dispatch
    shared_bytes: int = 16 << 10
    float16: bool = True
    units: int = 128

    @property
    def target(self) -> str:
        return "webgpu"

    def microseconds(self, instructions: float, nbytes: int) -> float:
        """Of one dispatch whose busiest compute unit runs this many instructions, counted over all its threads."""
        return DISPATCH_COST + instructions / (LANES * CLOCK) + nbytes / (self.units * UNIT_BANDWIDTH)


@cache
def present() -> Adapter:
    device = opened()
    limits = device.limits
    return Adapter(
        min(limits["max-storage-buffer-binding-size"], 1 << 31),  # so that offsets fit 32 bits
        min(limits["max-compute-workgroups-per-dimension"], Adapter().workgroups),
        limits["max-compute-workgroup-storage-size"],
        "shader-f16" in device.features,
        {"DiscreteGPU": 128, "CPU": 4}.get(device.adapter.info["adapter_type"], 16),
    )
