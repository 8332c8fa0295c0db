"""Runs CUDA launches on host memory: Triton kernels in Triton's interpreter, Gluon kernels in a PTX emulator."""

from . import interpreter


def load(steps, slots, gpu):
    """What the CUDA back end's `load` returns, for host addresses."""

    def runner(addresses, stream):
        for launch in steps:
            assert all(0 < n <= most for n, most in zip(launch.grid, (2**31 - 1, 65535, 65535))), str(launch)
            if launch.kernel.is_gluon():
                from .ptx import run

                run(launch, slots, addresses, gpu)
            else:
                interpreter.run(launch, slots, addresses)

    return runner
