import copy
import io
from types import SimpleNamespace

import pytest
import torch
from support import SITES, models
from support.tensors import GPU, assert_near, needs_gpu, normal, served, widened
from torch import nn

import convolt
from convolt import runtime, settings
from convolt.arrays import torch as tensors
from convolt.problem import ConvCall
from convolt.problem.blocks import BlockCall, ConvGradientCall, FoldedCall
from convolt.torch import normalisation

DEVICE = "cuda" if GPU else "cpu"


@pytest.fixture
def kernels(monkeypatch):
    """The calls beyond plain convolutions, which are simulated where there is no GPU."""
    calls = []

    def run(call, operands):
        if isinstance(call, ConvCall):
            return runtime.run(call, operands)
        calls.append(call)
        if GPU:
            return runtime.run(call, operands)
        specs = [None if t is None else tensors.spec(t) for t in operands]
        program = SITES["portable"].program(call, specs, settings.Options())
        return program.run(tensors, operands[0], [t.data_ptr() for t in operands if t is not None])

    if not GPU:
        monkeypatch.setattr(normalisation, "has_kernels", lambda x: True)
    monkeypatch.setattr(normalisation, "runtime", SimpleNamespace(run=run))
    with convolt.options(precision="full"):
        yield calls


class Unit(nn.Sequential):
    """As torchvision and MONAI have them: a subclass with its own arguments."""

    def __init__(self, conv, *rest):
        super().__init__(conv, nn.Sequential(*rest))


class Shared(nn.Module):
    """As nnU-Net has them: layers that are attributes and also in a sequence."""

    def __init__(self, *layers):
        super().__init__()
        self.conv, self.norm, self.nonlin = layers
        self.all_modules = nn.Sequential(*layers)

    def forward(self, x):
        return self.all_modules(x)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding="same", padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.SiLU(inplace=True),
        Unit(nn.Conv2d(8, 8, 3, 2, 1), nn.InstanceNorm2d(8), nn.Dropout(0.0), nn.LeakyReLU(0.2)),
        Shared(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 1)), nn.GroupNorm(2, 4), nn.GELU()),
        nn.ConvTranspose2d(4, 6, 2, 2, groups=2, bias=False),
        nn.BatchNorm2d(6, momentum=None),
        nn.PReLU(),
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return model


def step(model, x):
    model.zero_grad()
    y = model(x)
    (y * normal(*y.shape, dtype=torch.bfloat16).to(y)).sum().backward()
    return y.detach(), torch.cat([p.grad.flatten() for p in model.parameters()]), *model.buffers()


def compare(ours, theirs, last=False):
    for seed, training in enumerate([True, True, False]):
        x = normal(3, 3, 8, 6, device=DEVICE, dtype=torch.float32, last=last, seed=seed)
        assert_near(step(ours.train(training), x), step(theirs.train(training), widened(x)), 2e-5)
    with torch.no_grad():
        assert_near([ours(x)], [theirs(widened(x))], 2e-5)


def test_it_lists_what_it_did_and_keeps_the_models_state():
    model, before = network(), network()
    assert convolt.torch.fused(model) == []
    assert convolt.torch.fuse(convolt.torch.fuse(model)) is model
    shared = "4.conv", "4.norm", "4.nonlin"
    assert convolt.torch.fused(model) == [("0", "1", "2"), ("3.0", "3.1.0", "3.1.2"), ("5", "6"), shared]
    assert list(model.state_dict()) == list(before.state_dict())
    assert repr(model) == repr(before)
    assert isinstance(model[3], Unit)
    with pytest.raises(convolt.ArgumentTypeError, match="Module"):
        convolt.torch.fuse(before.state_dict())


@pytest.mark.parametrize("last", [False, True])
def test_training_and_evaluation_match_on_our_kernels(kernels, last):
    compare(convolt.torch.fuse(network().to(DEVICE)), network().double(), last)
    assert sum(not isinstance(call, ConvGradientCall) for call in kernels) == 2 * 8 + 4 + 3


def test_training_and_evaluation_match_as_the_device_runs_them():
    with convolt.options(precision="full"):
        compare(convolt.torch.fuse(network().to(DEVICE)), network().double())


@pytest.mark.parametrize("mixed", [False, True])
def test_blocks_run_as_one_call_and_hand_on_channels_last_but_give_pytorchs_strides(kernels, monkeypatch, mixed):
    monkeypatch.setenv("CONVOLT_FIRST_USE_CHECK", "0")
    monkeypatch.setattr(normalisation, "_verified", lambda ordinal: True)
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 2), nn.GroupNorm(2, 8)
    theirs, x = nn.Sequential(*layers), normal(2, 2, 6, 5, device=DEVICE, dtype=torch.float32, grad=True)
    ours, wide = convolt.torch.fuse(copy.deepcopy(theirs).to(DEVICE)), widened(x)
    try:
        torch.set_autocast_enabled("cuda", mixed)
        got = *step(ours, x), x.grad
        with torch.no_grad():
            got += (ours.eval()(x),)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert_near(got, (*step(theirs.double(), wide), wide.grad, theirs.eval()(wide)), 1e-2 if mixed else 2e-5)
    assert all(t.is_contiguous() for t in got)
    forward = [call for call in kernels if isinstance(call, BlockCall | FoldedCall)]
    assert [call.conv.channels_last for call in forward] == [True] * 4
    assert [call.norm.channels_first for call in forward[:2]] == [False, True]


def test_second_derivatives(kernels):
    def penalised(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), [model[0].weight, model[1].weight])

    x = normal(3, 3, 8, 6, device=DEVICE, dtype=torch.float32)
    expected = penalised(network().double(), widened(x))
    assert_near(penalised(convolt.torch.fuse(network().to(DEVICE)), x), expected, 1e-4)
    assert kernels


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True), nn.GroupNorm(2, 8)], ids=type)
def test_autocast_gives_the_same_types(norm, training):
    theirs = nn.Sequential(nn.Conv2d(8, 8, 3), norm, nn.SiLU()).to(DEVICE).train(training)
    ours, x = convolt.torch.fuse(copy.deepcopy(theirs)), normal(4, 8, 9, 9, device=DEVICE, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        got, expected = step(ours, x), step(theirs, x)
        with torch.no_grad():
            got, expected = (*got, ours(x)), (*expected, theirs(x))
    assert [t.dtype for t in got] == [t.dtype for t in expected]
    assert_near(got, expected, 5e-2)


def test_hooked_layers_are_left_alone_even_if_hooked_later():
    model, seen = convolt.torch.fuse(network()), []
    hooks = [model[i].register_forward_hook(lambda layer, *_: seen.append(layer)) for i in (2, 5)]
    hooks.append(model[3][1].register_forward_pre_hook(lambda layer, *_: seen.append(layer)))
    model(normal(2, 3, 8, 6, dtype=torch.float32))
    assert seen == [model[2], model[3][1], model[5]]
    assert [block[0] for block in convolt.torch.fused(model)] == ["0", "4.conv"]
    assert convolt.torch.fused(model)[0] == ("0", "1")
    for hook in hooks:
        hook.remove()
    assert len(convolt.torch.fused(model)) == 4


def test_what_cannot_be_fused_safely_is_left_alone():
    class Scaled(nn.Conv1d):
        def forward(self, x):
            return 2 * super().forward(x)

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    for model in (
        nn.Sequential(Scaled(2, 2, 1), nn.BatchNorm1d(2)),
        Residual(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)),
        nn.Sequential(nn.Conv1d(2, 2, 1), nn.Dropout(0.5), nn.BatchNorm1d(2)),
        nn.Sequential(nn.Conv1d(2, 2, 1), nn.SyncBatchNorm(2)),
        nn.Sequential(nn.Conv1d(2, 2, 1), nn.InstanceNorm1d(2, track_running_stats=True)),
    ):
        assert convolt.torch.fused(convolt.torch.fuse(model)) == []


def test_unusual_inputs_behave_as_before(kernels):
    theirs = nn.Sequential(nn.Conv1d(2, 4, 3), nn.InstanceNorm1d(4), nn.ReLU()).to(DEVICE)
    ours, x = convolt.torch.fuse(copy.deepcopy(theirs)), normal(3, 2, 9, device=DEVICE, dtype=torch.float32, last=True)
    assert ours(x).stride() == theirs(x).stride()
    assert_near([ours(x[0]), torch.vmap(ours)(x[:, None])[:, 0]], [theirs(x[0]), theirs(x)], 5e-3)
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        ours(x[..., :3])


def test_copies_and_pickles_stay_fused_and_independent():
    model = convolt.torch.fuse(Unit(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU()))
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert isinstance(twin, Unit)
        assert convolt.torch.fused(twin) == [("0", "1.0", "1.1")]
        twin(torch.randn(2, 2, 3))
        assert (twin[1][0].num_batches_tracked, model[1][0].num_batches_tracked) == (1, 0)


def test_the_options_of_enable_govern_fused_blocks(monkeypatch):
    seen, run = [], runtime.Program.run
    monkeypatch.setattr(runtime.Program, "run", lambda *a: seen.append(a[0].options.workspace_limit) or run(*a))
    model = convolt.torch.fuse(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)))
    with convolt.torch.enable(workspace_limit=1 << 20):
        model(torch.randn(2, 2, 3)).sum().backward()
    assert seen == [1 << 20] * 2


def test_a_fused_model_compiles_whole():
    theirs = Unit(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE).double()
    ours = torch.compile(convolt.torch.fuse(copy.deepcopy(theirs)), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (2, 3, 8, 6), (5, 3, 7, 9):
        with served() as programs:
            got = step(ours, normal(*shape, device=DEVICE))
        assert len(programs) == 2
        assert_near(got, step(theirs, normal(*shape, device=DEVICE)), 1e-10)


@needs_gpu
def test_float16_overflow_reaches_the_loss_scaler():
    model = convolt.torch.fuse(nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ReLU())).cuda()
    with torch.autocast("cuda", torch.float16):
        y = model(normal(2, 8, 9, 9, device="cuda", dtype=torch.float32))
    (y.float().sum() * 1e6).backward()
    assert not model[0].weight.grad.isfinite().any()


@needs_gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("options", [{}, {"workspace_limit": 1 << 26}], ids=["one call", "two calls"])
def test_a_mixed_precision_step_is_as_near_as_pytorchs_and_needs_no_more_memory(last, options):
    torch.manual_seed(0)
    layout = torch.channels_last_3d if last else torch.contiguous_format
    model = models.UNet3d(features=(32, 64)).to("cuda", memory_format=layout)
    x = normal(2, 1, 48, 56, 64, device="cuda", dtype=torch.float32).to(memory_format=layout)

    def measured(model, mixed):
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16, mixed):
            y = model(x)
        gradients = torch.autograd.grad(y.float().square().mean(), list(model.parameters()))
        return (
            torch.cuda.max_memory_allocated() - start,
            y.detach().float(),
            torch.cat([g.flatten() for g in gradients]),
        )

    (_, *exact), (room, *theirs) = measured(model, False), measured(model, True)
    with convolt.torch.enable(**options):
        needed, *ours = measured(convolt.torch.fuse(model), True)
    assert needed <= room
    for got, peer, expected in zip(ours, theirs, exact):
        assert (got - expected).norm() <= 1.5 * (peer - expected).norm()
