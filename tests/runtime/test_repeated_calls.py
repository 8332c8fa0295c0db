"""A repeated call takes short cuts. None may keep anything from the call before that no longer holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import convolt
from convolt import Spec, runtime
from convolt.plans import request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def integers(*shape):
    """Their sums are exact at any precision."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, torch.float32)


def assert_right(got, x, w):
    assert torch.equal(got.cpu().double(), F.conv1d(x.detach().cpu().double(), w.cpu().double()))


@pytest.fixture
def warm():
    x, w = integers(2, 4, 16), integers(3, 4, 2)
    assert_right(convolt.conv1d(x, w), x, w)
    return x, w


def test_tensors_that_only_look_the_same(warm):
    x, w = warm
    for other in x._neg_view(), integers(129)[1:].view(x.shape), torch.nn.Parameter(x + 1, False):
        assert_right(convolt.conv1d(other, w), other, w)
        assert_right(runtime.run(*request(convolt.conv1d, x, w)[:1], (other, w, None, None, None)), other, w)
    assert convolt.conv1d(x.to("meta"), w.to("meta")).is_meta
    for wrong in x.to_sparse(), x.cpu().numpy():
        with pytest.raises(convolt.ArgumentTypeError):
            convolt.conv1d(wrong, w)


def test_arrays_that_only_look_the_same():
    x, w = integers(2, 4, 16).cpu(), integers(3, 4, 2).cpu()
    shifted = np.zeros(4 * x.numel() + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    shifted[:] = x.numpy()
    for array in x.numpy(), shifted, x.numpy().astype(">f4"), shifted:
        assert_right(torch.from_numpy(convolt.conv1d(array, w.numpy())), x, w)


def test_autograd_autocast_modes_and_options_still_see_a_repeated_call(warm):
    x, w = warm
    assert convolt.conv1d(x.clone().requires_grad_(), w).requires_grad
    with torch.autocast(DEVICE, torch.bfloat16):
        assert convolt.conv1d(x, w).dtype == torch.bfloat16
    with forward_ad.dual_level():
        assert_right(forward_ad.unpack_dual(convolt.conv1d(forward_ad.make_dual(x, x + 1), w)).tangent, x + 1, w)
    with convolt.options(algorithm="no_such"), pytest.raises(convolt.ArgumentError):
        convolt.conv1d(x, w)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    seen = []
    with Watching():
        convolt.conv1d(x, w)
    assert seen == ["convolt.call1.default"]


def test_the_tf32_setting_is_read_on_each_call(warm, monkeypatch):
    planned, plan = [], runtime.Program
    monkeypatch.setattr(runtime.cache, "Program", lambda *given: planned.append(given[2].precision) or plan(*given))
    x, w = integers(2, 4, 23), warm[1]
    for precision in "full", "fast", "full", "fast":
        monkeypatch.setattr("convolt.arrays.torch.precision", lambda *_, precision=precision: precision)
        convolt.conv1d(x, w)
    assert planned == ["full", "fast"]


def test_threads_meet_new_lengths_together():
    def convolve(length):
        x, w = integers(1, 16, length), integers(16, 16, 3)
        assert_right(convolt.conv1d(x, w), x, w)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(convolve, [*range(801, 961, 8)] * 2))


@pytest.mark.parametrize("last", [False, True])
def test_a_short_layer_takes_one_launch_where_that_costs_the_gpu_little(last):
    shapes = ((1, 256, 14, 14), (256, 256, 3, 3)) if last else ((1, 32, 16, 16), (32, 32, 3, 3))
    x, w = (Spec(shape, "bfloat16", channels_last=last) for shape in shapes)
    program = convolt.plan(convolt.conv2d, x, w, None, 1, 1, target="sm_90").program
    assert (len(program.schedule.steps), program.workspace_bytes) == (1, 0)
    quickest = min(schedule.cost for schedule in program.candidates(exhaustive=True))
    assert program.schedule.cost < quickest + 3  # microseconds; a second launch costs the host 7
