"""A fused model under autograd's and PyTorch's other modes."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support.fusing import DEVICE, assert_fuses_alike, assert_same, assert_step, block, observed, pair, residual
from support.tensors import GPU, needs_gpu
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import convolt
from convolt.bench import models

SHAPE = 2, 4, 5, 6


def smooth(net, x):
    return net.last(net.norm(net.first(x)).tanh())


def assert_alike(use, model, tolerance=1e-4):
    """`use(model, x)` gives tensors."""
    model, exact = pair(model)
    x = torch.randn(SHAPE, device=DEVICE)
    got, expected = (
        dict(enumerate(use(m, x.to(m.last.weight, copy=True)))) | dict(m.named_buffers())
        for m in (convolt.torch.fuse(model), exact)
    )
    assert_same(got, expected, tolerance)


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return slope, *torch.autograd.grad(slope.square().sum(), list(model.parameters()))


def test_second_derivatives(compiled):
    assert_alike(penalty, block(smooth))
    assert compiled


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[0] ** 2 * dy


def test_second_derivatives_through_a_function_of_the_users(compiled):
    assert_alike(penalty, block(lambda net, x: net.last(Cube.apply(net.norm(net.first(x))))))
    assert compiled


def retained(model, x):
    y = model(x.requires_grad_())
    return [torch.autograd.grad((y * factor).square().sum(), x, retain_graph=True)[0] for factor in (1, 2)]


def batched_gradients(model, x):
    return [torch.autograd.functional.jacobian(lambda x: model(x)[0, :2, 0, 0], x, vectorize=True)]


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x.cos())))


def other_weights(model, x):
    return [model(x), torch.func.functional_call(model, {n: p * 2 for n, p in model.named_parameters()}, x)]


def in_each_mode(model, x):
    with torch.inference_mode():
        results = [model(x), model(x + 1)]
    with torch.no_grad():
        results.append(model(results[0][:, :4]))
    return *results, *torch.autograd.grad(model(x).square().sum(), model.first.weight)


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


@pytest.mark.parametrize("use", [retained, batched_gradients, other_weights, in_each_mode, offloaded])
def test_uses_that_stay_fused(compiled, use):
    assert_alike(use, block(smooth, norm=nn.GroupNorm(2, 8)))
    assert compiled


@pytest.mark.parametrize(
    "use",
    [
        forward_mode,
        lambda model, x: [torch.vmap(model)(x[:, None])],
        lambda model, x: [torch.func.grad(lambda x: model(x).square().sum())(x)],
    ],
    ids=["forward mode", "vmap", "grad"],
)
def test_transforms_run_the_model_as_it_was(compiled, use):
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_alike(use, block(smooth, norm=nn.GroupNorm(2, 8)))
    assert not compiled


def test_what_only_an_unused_result_reaches_has_no_gradient(compiled):
    model, exact = pair(block(lambda net, x: (net.norm(y := net.first(x)), net.last(y))))
    convolt.torch.fuse(model)
    assert_step(lambda x: model(x)[0], model, exact, exact_run=lambda x: exact(x)[0])
    assert model.last.weight.grad is None and len(compiled) == 1


def dropped(net, x):
    y = net.norm(net.first(x))
    return net.last(y * torch.rand(y.shape, dtype=torch.float32, device=y.device))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_repeated_forward_pass_has_the_options_of_the_first(compiled, reentrant, inside):
    model = block(lambda net, x: checkpoint(dropped, net, x, use_reentrant=reentrant) if inside else dropped(net, x))
    convolt.torch.fuse(model.to(DEVICE))
    x = torch.randn(SHAPE, device=DEVICE, requires_grad=True)
    with convolt.options(workspace_limit=12345):
        y = model(x) if inside else checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    assert {region._tasks.options.workspace_limit for region in compiled} == {12345}


@pytest.mark.parametrize("enabled", [False, True])
def test_an_observer_sees_each_fused_layer_and_can_run_it_alone(compiled, enabled):
    layers = {"first": nn.Conv2d(4, 8, 3, padding="same", bias=False), "last": nn.ConvTranspose2d(8, 8, 1)}
    model, seen = convolt.torch.fuse(block(**layers).to(DEVICE)), []
    x = torch.randn(SHAPE, device=DEVICE)
    with convolt.torch.enable(precision="full") if enabled else nullcontext(), convolt.torch.observe(seen.append):
        model(x).sum().backward()
        state = torch.get_rng_state()
        for layer in list(seen):
            ours, theirs = ([y for y in pytree.tree_leaves(run()) if y is not None] for run in layer[2:4])
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05 if GPU else 1e-4)  # cuDNN may use TF32
    assert torch.equal(state, torch.get_rng_state()) and all(layer.fused for layer in seen)
    wanted = [("output",), ("output",), ("input", "weight", "bias"), ("weight",)]
    assert [layer.program.call.wanted for layer in seen] == wanted


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing(compiled, reentrant, inside):
    """The second forward pass draws the same numbers and, as it does unfused, moves the running statistics again."""

    def within(net, x):
        return checkpoint(dropped, net, x, use_reentrant=reentrant)

    def around(model):
        return model if inside else lambda x: checkpoint(model, x, use_reentrant=reentrant)

    model, exact = pair(block(within if inside else dropped))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        around(convolt.torch.fuse(copy.deepcopy(model)))(torch.randn(SHAPE, device=DEVICE, requires_grad=True))
    assert max(x.numel() for x in saved) == torch.Size(SHAPE).numel()
    convolt.torch.fuse(model)
    assert_step(around(model), model, exact, exact_run=around(exact))
    assert compiled and not convolt.torch.explain(model).left_out


def drop_path(net, x):
    y = net.first(x)
    return net.last(y + net.norm(y) * y.new_empty((y.shape[0], 1, 1, 1), dtype=torch.float32).bernoulli_(0.5).div_(0.5))


@pytest.mark.parametrize(
    "function",
    [drop_path, lambda net, x: net.last(F.dropout2d(net.norm(net.first(x)), 0.3, inplace=True))],
    ids=["samples", "channels"],
)
def test_masks_are_the_same_and_cut_nothing(compiled, function):
    model, _ = pair(block(function))
    plain = copy.deepcopy(model)
    convolt.torch.fuse(model)
    for batch in 6, 5:
        x, seen = torch.randn(batch, 4, 3, 3, device=DEVICE), []
        for module in model, plain:
            torch.manual_seed(batch)
            with torch.backends.cudnn.flags(allow_tf32=False):
                seen.append(observed(module, [x], True) | {"the next number": torch.rand(1, device=DEVICE)})
        assert_same(*seen, 1e-4)
    assert len(compiled) == 2


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True), nn.GroupNorm(2, 8)], ids=type)
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_gives_the_same_types(compiled, norm, inside):
    def mixed(net, x):
        with torch.autocast(DEVICE, torch.float16):
            return smooth(net, x), net.norm(net.first(x))

    def run(model):
        return model if inside else torch.autocast(DEVICE, torch.float16)(model)

    plain, _ = pair(block(mixed if inside else smooth, norm=copy.deepcopy(norm)))
    model, x = convolt.torch.fuse(copy.deepcopy(plain)), torch.randn(SHAPE, device=DEVICE)
    got, expected = observed(model, [x], True, run(model)), observed(plain, [x], True, run(plain))
    assert [t.dtype for t in got.values()] == [t.dtype for t in expected.values()]
    assert_same(got, expected, 1e-2)
    assert compiled


@pytest.mark.parametrize("activation", [nn.LeakyReLU(), nn.SiLU(), nn.Identity()], ids=type)
def test_a_result_may_be_changed_in_place(compiled, activation):
    def use(model, x):
        y = model(x.requires_grad_())
        y += x.repeat(1, 2, 1, 1)
        return y, *torch.autograd.grad(y.square().sum(), [x, model.first.weight, model.norm.weight])

    assert_alike(use, block(lambda net, x: net.act(net.norm(net.first(x))), act=activation).eval())
    assert compiled


@pytest.mark.parametrize(
    "last", [lambda y: y / (y * y + 1), F.normalize, F.instance_norm], ids=["quotient", "unit", "norm"]
)
def test_a_result_that_only_our_backward_pass_needs_may_be_changed_in_place(compiled, last):
    def use(model, x):
        return torch.autograd.grad(model(x).add_(1).pow(3).sum(), model.first.weight)

    assert_alike(use, block(lambda net, x: last(net.first(x))))
    assert compiled


def test_an_input_may_be_changed_in_place_where_pytorch_saves_none_of_it(compiled):
    def network(net, x):
        y = net.first(x).cumsum(3)
        y += net.last(net.norm(y * 2 + 1)).mul(y.neg()).cumsum(3)
        return y

    assert_fuses_alike(block(network), SHAPE, tolerance=1e-4)
    assert compiled


def test_dropout_that_drops_nothing_gives_its_very_input(compiled):
    def network(net, x):
        y = net.first(x)
        return net.last(F.dropout(y, training=False).relu_()) + y

    assert_fuses_alike(block(network), SHAPE)
    assert compiled


@needs_gpu
@pytest.mark.parametrize("training", [False, True])
def test_cuda_graphs(compiled, training):
    model, exact = pair(block(residual).train(training))
    x, side = torch.randn(SHAPE, device=DEVICE), torch.cuda.Stream()
    convolt.torch.fuse(model, frozen=not training)

    def step(model, x):
        with torch.set_grad_enabled(training):
            y = model(x)
        return [y.detach(), *(torch.autograd.grad(y.square().sum(), list(model.parameters())) if training else ())]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model, x), step(exact, x.double())
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step(model, x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        expected = step(exact, x.double())
        assert_same(dict(enumerate([*got, *model.buffers()])), dict(enumerate([*expected, *exact.buffers()])), 1e-4)
    assert compiled


@needs_gpu
def test_float16_overflow_reaches_the_loss_scaler(compiled):
    model = convolt.torch.fuse(nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ReLU())).cuda()
    with torch.autocast("cuda", torch.float16):
        y = model(torch.randn(2, 8, 9, 9, device="cuda"))
    (y.float().sum() * 1e6).backward()
    assert compiled and not model[0].weight.grad.isfinite().any()


@needs_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_a_mixed_precision_step_is_as_near_as_pytorchs_and_needs_no_more_memory(layout):
    torch.manual_seed(0)
    model = models.UNet3d(features=(32, 64)).to("cuda", memory_format=layout)
    x = torch.randn(2, 1, 48, 56, 64, device="cuda").to(memory_format=layout)

    def measured(model, mixed):
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16, mixed):
            y = model(x)
        gradients = torch.autograd.grad(y.float().square().mean(), list(model.parameters()))
        needed = torch.cuda.max_memory_allocated() - start
        return needed, y.detach().float(), torch.cat([g.flatten() for g in gradients])

    (_, *exact), (room, *theirs) = measured(model, False), measured(model, True)
    needed, *ours = measured(convolt.torch.fuse(model), True)
    assert needed <= room and convolt.torch.fused(model)
    for got, peer, expected in zip(ours, theirs, exact):
        assert (got - expected).norm() <= 1.5 * (peer - expected).norm()
