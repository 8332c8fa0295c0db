"""A fused model sees whatever is done to it after its first call."""

import copy

import pytest
import torch
from support.fusing import DEVICE, assert_step, block, pair
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.utils import parametrizations, parametrize, prune

import convolt


@pytest.fixture(autouse=True)
def no_tf32():
    """Some changes leave a layer to PyTorch."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def called_once(model=None, **options):
    model, exact = pair(model or block())
    assert_step(convolt.torch.fuse(model, **options), model, exact)
    return model, exact


def replaced(model, name, layer):
    torch.manual_seed(1)
    for parameter in layer.parameters():
        parameter.data.normal_()
    setattr(model, name, layer.to(model.last.weight))


def patched(layer, name):
    original = getattr(layer, name)
    setattr(layer, name, lambda *args: original(*args).tanh())


def restrided(weight):
    weight.data = weight.data.transpose(0, 1).contiguous().transpose(0, 1)


CHANGES = {
    "forward hook": lambda m: m.norm.register_forward_hook(lambda _, x, y: y * 2),
    "pre-hook": lambda m: m.last.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "hook with keywords": lambda m: m.last.register_forward_hook(lambda _, x, named, y: y * 2, with_kwargs=True),
    "backward hook": lambda m: m.last.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 3,)),
    "tensor hook": lambda m: m.last.weight.register_hook(lambda dw: dw * 2),
    "forward on the instance": lambda m: patched(m.last, "forward"),
    "_conv_forward on the instance": lambda m: patched(m.last, "_conv_forward"),
    "the model's forward": lambda m: patched(m, "forward"),
    "another layer": lambda m: replaced(m, "norm", nn.GroupNorm(2, 8)),
    "another layer of the same class": lambda m: replaced(m, "first", nn.Conv2d(4, 8, 1, bias=False)),
    "an attribute": lambda m: vars(m.norm).update(eps=0.5, momentum=0.7),
    "no momentum": lambda m: setattr(m.norm, "momentum", None),
    "a norm evaluates": lambda m: m.norm.eval(),
    "weights through data": lambda m: m.last.weight.data.mul_(-2),
    "other data": lambda m: setattr(m.last.weight, "data", m.last.weight.data.flip(0)),
    "other strides": lambda m: restrided(m.last.weight),
    "a frozen parameter": lambda m: m.first.weight.requires_grad_(False),
    "weight norm": lambda m: parametrizations.weight_norm(m.last),
    "weight norm by a hook": lambda m: nn.utils.weight_norm(m.last),
    "a parametrization": lambda m: parametrize.register_parametrization(m.last, "weight", nn.Tanh()),
    "pruning": lambda m: prune.l1_unstructured(m.last, "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(compiled, change):
    model, exact = called_once()
    for module in model, exact:
        CHANGES[change](module)
    for _ in range(2):
        assert_step(model, model, exact, tolerance=1e-4)
    assert compiled


def test_thawed_parameters_get_gradients_and_another_type_is_seen(compiled):
    model, exact = called_once(block(norm=nn.GroupNorm(2, 8)).requires_grad_(False))
    assert_step(model, model.requires_grad_(), exact.requires_grad_())
    with pytest.raises(RuntimeError, match=r"(?i)type"):
        model.half()(torch.randn(2, 4, 5, 6, device=DEVICE, requires_grad=True))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "kind, name", [(nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward"), (nn.BatchNorm2d, "forward")]
)
def test_a_method_patched_on_the_class(compiled, monkeypatch, kind, name):
    model, exact = called_once()
    original = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *args: original(*args).sin())
    assert_step(model, model, exact, tolerance=1e-4)
    assert len(compiled) > 1


def test_the_models_own_forward_patched_on_its_class(compiled, monkeypatch):
    model, exact = called_once()
    monkeypatch.setattr(type(exact), "forward", lambda net, x: net.first(x).tanh())
    assert_step(model, model, exact)
    assert len(compiled) == 2


@pytest.mark.filterwarnings("ignore:Using .torch.compile")
def test_a_global_hook_and_its_removal(compiled):
    model, exact = called_once()
    with modules.register_module_forward_hook(lambda layer, x, y: y + 1 if isinstance(layer, nn.Conv2d) else y):
        assert_step(model, model, exact)
    assert_step(model, model, exact)
    assert compiled


def test_gradients_with_respect_to_what_a_hook_has_kept(compiled):
    """As Grad-CAM takes them."""
    found = []
    for model in called_once():
        kept = {}
        model.first.register_forward_hook(lambda _, x, y, kept=kept: kept.update(features=y))
        torch.manual_seed(2)
        y = model(torch.randn(2, 4, 5, 6).to(model.last.weight))
        found += torch.autograd.grad(y.square().sum(), kept["features"])
    torch.testing.assert_close(found[0].double(), found[1], rtol=0, atol=2e-5 * found[1].abs().max().item())
    assert len(compiled) == 3


def test_a_hook_that_fills_a_list_does_not_capture_for_ever():
    (model, exact), lengths = pair(block()), []
    convolt.torch.fuse(model, precision="full").norm.register_forward_hook(lambda _, x, y: lengths.append(len(lengths)))
    with pytest.warns(UserWarning, match="captured anew at 8 calls") as caught:
        for _ in range(12):
            assert_step(model, model, exact, backward=False, tolerance=2e-3)
    assert lengths == list(range(12)) and len(caught) == 1 and model._convolt[1].captures == 8


def test_frozen_weights_are_packed_once_until_fused_again(compiled):
    model, exact = pair(block(last=nn.Conv2d(8, 8, 3, padding=1)).eval().half().float())
    stale = copy.deepcopy(exact)

    def run(x):
        with torch.autocast(DEVICE, torch.float16):
            return model(x)

    convolt.torch.fuse(model, frozen=True)
    assert_step(run, model, exact, backward=False, tolerance=1e-2)
    for module in model, exact:
        module.last.weight.data.neg_()
    assert_step(run, model, stale, backward=False, tolerance=1e-2)
    assert_step(model, model, exact)  # a pass that is differentiated always sees the weights as they are
    convolt.torch.fuse(model, frozen=True)
    assert_step(run, model, exact, backward=False, tolerance=1e-2)
