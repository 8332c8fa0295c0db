"""PyTorch's own samples and error inputs for the six convolutions."""

import hypothesis
import pytest
import torch
from support.tensors import assert_near, on_each_device, served, widened, with_gradients

import convolt

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
pytestmark = [
    on_each_device,
    pytest.mark.parametrize("name", NAMES),
    pytest.mark.filterwarnings("ignore:Using padding"),
]


@pytest.fixture
def info(name):
    # The import freezes torch.backends' flags and loads its own Hypothesis profile; other tests must see neither.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile("convolt")

    return next(op for op in op_db if op.name == f"nn.functional.{name}")


def samples(info, device, dtype):
    for sample in info.sample_inputs(device, dtype, requires_grad=True):
        yield [t for t in (sample.input, *sample.args) if t is not None], sample.kwargs


def test_samples_match_pytorch_in_values_and_strides(info, device):
    for tensors, arguments in samples(info, device, torch.float32):

        def function(*tensors, arguments=arguments):
            return info.op(*tensors, **arguments)

        with served(precision="full") as programs:
            got = with_gradients(function, *tensors)
        assert len(programs) == 2
        assert_near(got, with_gradients(function, *map(widened, tensors)), 1e-5)
        theirs = function(*tensors)
        assert all(n == 1 or a == b for n, a, b in zip(theirs.shape, got[0].stride(), theirs.stride()))


def test_samples_through_the_public_functions(info, name, device):
    for tensors, arguments in samples(info, device, torch.float32):
        with convolt.options(precision="full"):
            got = with_gradients(lambda *t, a=arguments: getattr(convolt, name)(*t, **a), *tensors)
        assert_near(got, with_gradients(lambda *t, a=arguments: info.op(*t, **a), *map(widened, tensors)), 1e-5)


def test_error_inputs_keep_pytorchs_errors(info, name, device):
    for case in info.error_inputs(device) if info.error_inputs_func else ():
        sample = case.sample_input
        with pytest.raises(case.error_type) as theirs:
            info.op(sample.input, *sample.args, **sample.kwargs)
        with convolt.torch.enable(), pytest.raises(case.error_type) as ours:
            info.op(sample.input, *sample.args, **sample.kwargs)
        assert str(ours.value) == str(theirs.value)
    rank = int(name[-2])
    with convolt.torch.enable(), pytest.raises(RuntimeError, match="channels") as error:
        info.op(torch.ones(1, 3, *[4] * rank, device=device), torch.ones(2, 2, *[1] * rank, device=device))
    assert not isinstance(error.value, convolt.Error)
