"""What the PyTorch tests share."""

from contextlib import contextmanager

import pytest
import torch

import convolt

GPU = torch.cuda.is_available()
DEVICES = ["cpu", "cuda"] if GPU else ["cpu"]
on_each_device = pytest.mark.parametrize("device", DEVICES)
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a CUDA GPU")


def normal(*shape, device="cpu", dtype=torch.float64, last=False, grad=False, seed=0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)
    tensor = torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)
    return (tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor).requires_grad_(grad)


def with_gradients(function, *tensors):
    """The result and its gradients for a fixed cotangent that every floating-point type can hold."""
    result = function(*tensors)
    cotangent = normal(*result.shape, dtype=torch.bfloat16, seed=7).to(result.device, result.dtype)
    return result.detach(), *torch.autograd.grad(result, tensors, cotangent)


def widened(tensor):
    return tensor.detach().to("cpu", torch.float64).requires_grad_(tensor.requires_grad)


def assert_near(got, expected, tolerance):
    """Element by element, within `tolerance` of the largest expected value of each tensor."""
    for ours, theirs in zip(got, expected, strict=True):
        scale = float(theirs.detach().abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(widened(ours), widened(theirs), rtol=0, atol=tolerance * scale)


@contextmanager
def served(**options):
    """`enable()`, giving the list of programs that ran."""
    programs = []
    with convolt.torch.enable(**options), convolt.torch.observe(lambda seen: programs.append(seen.program)):
        yield programs
