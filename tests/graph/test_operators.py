"""Each operator of the graph pass, forward and backward, on the generated kernels."""

import pytest
import torch
import torch.nn.functional as F
from support.fusing import Net, assert_fuses_alike, assert_same, observed, pair, simulated
from support.sites import GPU
from torch import nn

import convolt
from convolt.backends.cuda.passes import epilogue_plan
from convolt.problem import Conv, Gather
from convolt.problem.passes import ConvPass, Pass
from convolt.torch.graph import region

CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def between(function, shape=(2, 8, 6, 5), channels=8, backward=True, **layers):
    """`function` between two convolutions, which must all be one region."""
    conv = CONVS[len(shape) - 2]
    layers |= {"first": conv(shape[1], 8, 1), "last": conv(channels, 4, 1)}
    return assert_fuses_alike(
        Net(lambda net, x: net.last(function(net, net.first(x))), **layers), shape, backward=backward
    )


def kinds(problems):
    return [type(problem) for problem in problems]


NORMS = {
    "batch": (lambda: nn.BatchNorm2d(8), (3, 8, 9, 7)),
    "batch without parameters": (lambda: nn.BatchNorm1d(8, affine=False, track_running_stats=False), (3, 8, 300)),
    "batch, evaluating": (lambda: nn.BatchNorm2d(8).eval(), (2, 8, 5, 4)),
    "instance": (lambda: nn.InstanceNorm3d(8, affine=True), (2, 8, 3, 4, 5)),
    "group": (lambda: nn.GroupNorm(2, 8), (3, 8, 6, 5)),
    "one group": (lambda: nn.GroupNorm(1, 8, affine=False), (1, 8, 6, 5)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(compiled, name):
    make, shape = NORMS[name]
    model = between(lambda net, x: net.act(net.norm(x)), shape, norm=make(), act=nn.LeakyReLU(0.1, inplace=True))
    assert convolt.torch.fused(model) == [("first", "norm", "act")]
    assert len(compiled) == 1 and kinds(compiled[0].problems).count(Pass) == model.norm.training


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)


def snake(net, x):
    flat = x.reshape(x.shape[0], x.shape[1], -1)
    return (flat + (net.alpha + 1e-9).reciprocal() * torch.sin(net.alpha * flat).pow(2)).reshape(x.shape)


def squeeze_excite(net, x):
    return x * net.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()


def convnext(net, x):
    y = net.linear(net.norm(x.permute(0, 2, 3, 1)))
    return x + (F.gelu(y) * net.gamma).permute(0, 3, 1, 2)


def parameter(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


CASES = {
    "normalize": (lambda net, x: F.silu(F.normalize(x, dim=1) * net.gain), {"gain": parameter(8, 1, 1)}),
    "mean of squares": (lambda net, x: rms(x), {}),
    "snake": (snake, {"alpha": parameter(1, 8, 1), "shape": (2, 8, 37)}),
    "prelu": (lambda net, x: net.act(x), {"act": nn.PReLU(8)}),
    "one slope": (lambda net, x: net.act(x), {"act": nn.PReLU()}),
    "squeeze-excite": (squeeze_excite, {"gate": nn.Conv2d(8, 8, 1)}),
    "spatial gate": (lambda net, x: x * net.gate(x).sigmoid(), {"gate": nn.Conv2d(8, 1, 1)}),
    "positions": (lambda net, x: (x + net.table).tanh(), {"table": parameter(1, 8, 6, 5)}),
    "layer norm and linear": (convnext, {"norm": nn.LayerNorm(8), "linear": nn.Linear(8, 8), "gamma": parameter(8)}),
    "gated halves": (lambda net, x: torch.mul(*x.chunk(2, 1)), {"channels": 4}),
    "slices": (lambda net, x: x[:, :, 1:, ::2].relu(), {}),
    "cat": (lambda net, x: torch.cat([x, x.sigmoid(), x], 1), {"channels": 24}),
    "max pool": (lambda net, x: F.max_pool2d(x, 3, 2, 1), {}),
    "max pool of equals": (lambda net, x: F.max_pool3d(x.relu(), 2, ceil_mode=True), {"shape": (2, 8, 4, 5, 4)}),
    "average pool": (lambda net, x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), {}),
    "average of what is there": (lambda net, x: F.avg_pool1d(x, 3, 1, 1, False, False), {"shape": (2, 8, 9)}),
    "nearest": (lambda net, x: F.interpolate(x, scale_factor=(2, 3)), {}),
    "trilinear": (lambda net, x: F.interpolate(x, scale_factor=2, mode="trilinear"), {"shape": (1, 8, 3, 2, 4)}),
    "corners": (lambda net, x: F.interpolate(x, (11, 4), mode="bilinear", align_corners=True), {}),
    "any size": (lambda net, x: F.interpolate(x, 17, mode="linear"), {"shape": (2, 8, 7)}),
    "reflect": (lambda net, x: F.pad(x, (2, 1, 0, 3), "reflect").tanh(), {}),
    "replicate": (lambda net, x: F.pad(x, (2, 1, 1, 0), "replicate").tanh(), {}),
    "circular": (lambda net, x: F.pad(x, (2, 1, 1, 0), "circular").tanh(), {}),
    "fill and crop": (lambda net, x: F.pad(x, (2, -1), value=3.0), {}),
    "pixel shuffle": (lambda net, x: F.pixel_shuffle(x, 2), {"channels": 2}),
    "repeated channels": (lambda net, x: x.repeat_interleave(2, dim=1), {"channels": 16}),
    "stack": (lambda net, x: torch.stack([x[:, :4], x[:, 4:]], 3).flatten(2, 3), {"channels": 4}),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(compiled, name):
    function, settings = CASES[name]
    between(function, **settings)
    assert len(compiled) == 1 and len(compiled[0].differentiable) == 1


ACTIVATIONS = [
    nn.ReLU(), nn.ReLU6(inplace=True), nn.Hardswish(inplace=True), nn.Hardsigmoid(), nn.SiLU(inplace=True), nn.GELU(),
    nn.GELU("tanh"), nn.Mish(), nn.ELU(0.7, inplace=True), nn.SELU(), nn.CELU(), nn.Softplus(), nn.Softsign(),
    nn.Tanh(), nn.Sigmoid(), nn.Tanhshrink(), nn.Threshold(0.1, 2.0),
]  # fmt: skip


def test_activations_and_their_derivatives_come_from_pytorch(compiled):
    between(lambda net, x: torch.cat([act(x * 3) for act in net.acts], 2), acts=nn.ModuleList(ACTIVATIONS))
    assert len(compiled) == 1


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding_becomes_the_layers_own(compiled, mode):
    net = Net(lambda net, x: net.conv(F.pad(x, (0, 0, 2, 0), mode)), conv=nn.Conv2d(8, 8, 3, padding=(0, 1)))
    assert_fuses_alike(net, (2, 8, 5, 6))
    assert kinds(compiled[0].problems) == [Conv]


def test_taps_that_meet_only_padding_are_dropped(compiled):
    net = Net(lambda net, x: net.conv(F.pad(x, (1, 1, 1, 1, 2, 0))), conv=nn.Conv3d(8, 8, 3))
    assert_fuses_alike(net, (1, 8, 1, 5, 6), backward=False)
    assert [problem.taps for problem in compiled[0].problems] == [9]


@pytest.mark.parametrize(("taps", "padding", "factor"), [(3, 1, 2), (4, 0, 3), (1, 0, 2)])
def test_nearest_upsampling_folds_into_the_filter(compiled, taps, padding, factor):
    net = nn.Sequential(nn.Upsample(scale_factor=factor), nn.Conv2d(8, 4, taps, padding=padding))
    assert_fuses_alike(net, (2, 8, 5, 4), backward=False)
    assert kinds(compiled[0].problems) == [Gather, Conv] and compiled[0].problems[1].y.shape[-2:] == (5, 4)


def test_a_u_net_copies_no_skip_and_adds_its_gradients_in_an_epilogue(compiled):
    def block(c, k, stride=1):
        return nn.Sequential(
            nn.Conv2d(c, k, 3, stride, 1), nn.InstanceNorm2d(k, affine=True), nn.LeakyReLU(inplace=True)
        )

    def forward(net, x):
        skip = net.stem(x)
        return net.head(net.merge(torch.cat((net.up(net.down(skip)), skip), 1)))

    layers = {
        "stem": block(1, 8),
        "down": block(8, 16, 2),
        "up": nn.ConvTranspose2d(16, 8, 2, 2),
        "merge": block(16, 8),
    }
    assert_fuses_alike(Net(forward, **layers, head=nn.Conv2d(8, 2, 1)), (2, 1, 8, 8))
    (region,) = compiled
    assert kinds(region.problems) == [ConvPass, Pass, ConvPass, Pass, Conv, ConvPass, Pass, Conv]
    assert sum(bool(p.conv.epilogue.residual) for p in region.backward_problems if type(p) is ConvPass) == 1


def test_a_residual_block_takes_one_pass_for_each_activation(compiled):
    def forward(net, x):
        y = net.bn2(net.conv2(net.bn1(net.conv1(x)).relu_()))
        y += net.bn3(net.conv3(x))
        return net.last(y.relu_())

    layers = {
        f"{kind}{i}": make()
        for i in (1, 2, 3)
        for kind, make in (("conv", lambda: nn.Conv2d(8, 8, 1)), ("bn", lambda: nn.BatchNorm2d(8)))
    }
    assert_fuses_alike(Net(forward, **layers, last=nn.Conv2d(8, 4, 1)), (2, 8, 5, 4))
    assert kinds(compiled[0].problems).count(Pass) == 2
    assert kinds(compiled[0].backward_problems).count(Pass) == 3  # the last bias, and a dx for each activation


def test_a_pixel_shuffle_is_the_convolutions_store(compiled):
    net = nn.Sequential(nn.Conv2d(4, 128, 3, padding=1), nn.PixelShuffle(2), nn.Conv2d(32, 2, 1))
    assert_fuses_alike(net, (2, 4, 3, 5), backward=False)
    assert kinds(compiled[0].problems) == [Conv] * 5


def test_a_dense_block_copies_nothing(compiled):
    def forward(net, x):
        features = [net.stem(x)]
        for layer in net.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]

    layers = nn.ModuleList(
        nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), nn.Conv2d(c, 8, 1, bias=False)) for c in (8, 16, 24)
    )
    assert_fuses_alike(Net(forward, stem=nn.Conv2d(3, 8, 1, bias=False), layers=layers), (2, 3, 4, 5))
    assert Gather not in kinds(compiled[0].problems)


def test_costly_steps_of_a_channel_leave_the_epilogue(compiled, monkeypatch):
    monkeypatch.setattr(epilogue_plan, "MANY_ELEMENTS", 0)
    hoisted, original = [], epilogue_plan._hoisted
    monkeypatch.setattr(epilogue_plan, "_hoisted", lambda after: hoisted.append(original(after)) or hoisted[-1])
    between(snake, (1, 8, 41), backward=False, alpha=parameter(1, 8, 1))
    assert hoisted[0][0].shape == (1, 8, 1, 1, 1)


def test_frames_may_lie_outside_the_channels(compiled):
    net = Net(lambda net, x: net.conv(F.normalize(x.transpose(1, 2), dim=1)), conv=nn.Conv3d(8, 8, 1))
    assert_fuses_alike(net, (2, 3, 8, 2, 8))


@pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="sm_90's epilogues")
def test_a_mean_of_squares_over_channels_needs_no_pass(compiled, monkeypatch):
    def forward(net, x):
        y = net.first(x).float()
        y = (y * torch.rsqrt(y.square().mean(1, keepdim=True) + 1e-6)).to(x.dtype)
        return net.last(F.silu(y))

    kernels, target = [], region.target_for(torch.device("cuda", 0)) if GPU else simulated(90)

    def load(steps, slots):
        kernels.extend(step.kernel.__name__ for step in steps)
        return target.load(steps, slots)

    monkeypatch.setattr(region, "target_for", lambda device: target._replace(load=load))
    model, exact = pair(Net(forward, first=nn.Conv2d(16, 24, 3), last=nn.Conv2d(24, 16, 1)).half())
    x = torch.randn(1, 16, 12, 12).to(model.first.weight, memory_format=torch.channels_last)
    with convolt.options(algorithm="pipeline"):
        got = observed(convolt.torch.fuse(model), [x], backward=False)
    assert_same(got, observed(exact, [x.double()], backward=False), 4e-3)
    assert "pipeline" in kernels and not any(name.startswith("pass") for name in kernels)
