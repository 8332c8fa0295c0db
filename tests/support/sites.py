"""The places where the shared tests run: each back end, on a real GPU if there is one and simulated otherwise."""

from types import SimpleNamespace

import pytest
import torch

from convolt import ArgumentTypeError, DeviceError, MissingExtraError, backends
from convolt.runtime import Program

GPU = torch.cuda.is_available()


class Site:
    """A back end that takes host addresses."""

    def __init__(self, name, backend, target=None):
        self.name, self.backend, self.target = name, backend, target

    def __repr__(self):
        return self.name

    def program(self, call, specs, options, out=None):
        return Program(call, specs, options._replace(backend=self.backend), self.target, out)


class Cuda(Site):
    """The CUDA back end. With `sm`, it plans as for that architecture, so that Hopper can run the portable kernels.

    Without a GPU, launches are simulated, on a device of few multiprocessors so that small problems fill it.
    """

    def __init__(self, name, sm):
        super().__init__(name, "cuda", None if GPU else f"sm_{sm}")
        self.sm = sm

    def program(self, call, specs, options, out=None):
        program = super().program(call, specs, options._replace(algorithm=None), out)
        program.staged = False  # guarded buffers are on the device already
        program.options, real = options, program.device
        if not GPU:
            from . import simulator

            program.device = real._replace(multiprocessors=4)
            program.backend = SimpleNamespace(ALGORITHMS=program.backend.ALGORITHMS, load=simulator.load)
        elif self.sm < real.sm:
            backend = program.backend
            program.device = real._replace(sm=self.sm, shared_bytes=backend.described(f"sm_{self.sm}").shared_bytes)
            program.backend = SimpleNamespace(**vars(backend))
            program.backend.load = lambda steps, slots, _: backend.load(steps, slots, real)
        program.adopt(program.candidates()[0])
        return program


class WebGpu(Site):
    """The WebGPU back end, on any adapter. Tests are skipped if there is none, or it lacks their type."""

    def __init__(self):
        super().__init__("webgpu", "webgpu")

    def program(self, call, specs, options, out=None):
        try:
            backends.backend("webgpu").present()
        except (DeviceError, MissingExtraError) as error:
            pytest.skip(str(error))
        try:
            program = super().program(call, specs, options, out)
        except ArgumentTypeError as error:
            if "WebGPU adapter serves only" not in str(error):
                raise
            pytest.skip("the WebGPU adapter lacks this type")
        program.staged = False
        return program


SITES = {"cpu": Site("cpu", "cpu"), "portable": Cuda("portable", 80), "hopper": Cuda("hopper", 90), "webgpu": WebGpu()}
