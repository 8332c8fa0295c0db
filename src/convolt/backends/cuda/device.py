"""The facts about a CUDA GPU that planning needs."""

import os
from typing import NamedTuple

from ...errors import ArgumentError
from ...problem import Problem
from .rates import DEFAULT_RATES, Rates

KIB = 1024
REACHED = 0.89  # the share of the memory's peak bandwidth that a large copy gets
HOST_CALL, HOST_LAUNCH, HOST_WORKSPACE = 9, 5, 2  # microseconds of the host's time for each
HOPPER_MMA_SYNC = 4.6e6  # an H100's `sm_flops` without wgmma
IDLE_WEIGHT = 0.25  # small, since a CUDA graph or a queue of longer work hides the host


class Gpu(NamedTuple):
    """Speeds are what large jobs reach, not the datasheet's. `ordinal` is None for a GPU that is only described."""

    sm: int
    multiprocessors: int
    shared_bytes: int  # for one block
    sm_flops: float  # of one multiprocessor in a microsecond, with 16-bit operands
    bandwidth: float  # bytes in a microsecond
    ordinal: int | None = None
    name: str = ""
    rates: Rates = DEFAULT_RATES

    @property
    def target(self) -> str:
        return f"sm_{self.sm}"

    @property
    def flops(self) -> float:
        return self.sm_flops * self.multiprocessors

    def floor(self, problem: Problem) -> float:
        """Microseconds that no kernel beats."""
        return max(problem.flops / self.flops, problem.bytes / self.bandwidth)

    def with_launch_overhead(self, cost: float, launches: int, workspace: bool) -> float:
        """What ranks a schedule: its time, and a part of that for which the GPU would then wait for the host."""
        host = HOST_CALL + HOST_LAUNCH * launches + HOST_WORKSPACE * workspace
        return cost + IDLE_WEIGHT * max(host - cost, 0)


# T4, A100, A10, Orin, L40S, H100, B200, B300, RTX 5090, GB10. Blackwell speeds are those of the portable kernels.
TYPICAL = {
    gpu.sm: gpu
    for gpu in (
        Gpu(75, 40, 64 * KIB, 0.15e6, 0.27e6),
        Gpu(80, 108, 163 * KIB, 2.4e6, 1.7e6),
        Gpu(86, 72, 99 * KIB, 1.1e6, 0.5e6),
        Gpu(87, 16, 163 * KIB, 1.3e6, 0.18e6),
        Gpu(89, 142, 99 * KIB, 1.4e6, 0.75e6),
        Gpu(90, 132, 227 * KIB, 6.06e6, 3.0e6),
        Gpu(100, 148, 227 * KIB, 8e6, 6.5e6),
        Gpu(103, 148, 227 * KIB, 8e6, 6.5e6),
        Gpu(120, 170, 99 * KIB, 1.3e6, 1.5e6),
        Gpu(121, 48, 99 * KIB, 1.3e6, 0.24e6),
    )
}


def reached_bandwidth(kilohertz: int, bus_bits: int) -> float:
    """Memory moves data on both edges of its clock. `REACHED` is good to two digits, and so is the result."""
    return float(f"{REACHED * 2 * kilohertz / 1000 * bus_bits / 8:.2g}")


def restriction() -> Gpu | None:
    """The older GPU to whose instructions and shared memory CONVOLT_RESTRICT holds an H100, if it is set."""
    text = os.environ.get("CONVOLT_RESTRICT", "").strip().lower()
    older = {gpu.target: gpu for gpu in TYPICAL.values() if 80 <= gpu.sm < 90}
    if text and text not in older:
        raise ArgumentError(f"CONVOLT_RESTRICT must be one of {', '.join(older)}, got {text!r}")
    return older.get(text)


def restricted(gpu: Gpu, older: Gpu) -> Gpu:
    """It keeps its multiprocessors and its memory. Its own name keeps its saved choices and rates apart."""
    if gpu.sm != 90:
        raise ArgumentError(f"CONVOLT_RESTRICT is for an sm_90 GPU, and this one is {gpu.target}")
    name = f"{gpu.name} as {older.target}"
    return gpu._replace(sm=older.sm, shared_bytes=older.shared_bytes, sm_flops=HOPPER_MMA_SYNC, name=name)


def described(target: str) -> Gpu:
    sm = int(target.removeprefix("sm_"))
    if sm not in TYPICAL:
        raise ArgumentError(f"target must be one of {', '.join(g.target for g in TYPICAL.values())}, got {target!r}")
    return TYPICAL[sm]
