"""On an unmeasured GPU, PyTorch's kernel serves the layers of a fused region that it runs faster."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.fusing import DEVICE, Net, assert_fuses_alike, assert_same, block, observed, randomised
from support.tensors import GPU, needs_gpu
from torch import nn

import convolt
from convolt.backends import backend
from convolt.graph import races
from convolt.graph.executable import Executable
from convolt.runtime import choices, tuning
from convolt.torch.graph import region
from convolt.torch.graph.rival import Rival


@pytest.fixture
def clock(compiled, monkeypatch, tmp_path):
    """Every layer is raced, and both sides do run, but the `winner` is ours to say."""
    clock = SimpleNamespace(winner=choices.THEIRS, races=0)

    def fastest(backend, device, stream, runs, extra):
        for run in runs.values():
            run()
        clock.races += 1
        return clock.winner

    monkeypatch.setattr(tuning, "fastest", fastest)
    monkeypatch.setattr(races, "SHORTEST", 0)
    monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path)
    monkeypatch.setenv("CONVOLT_MEASURED", "0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not GPU:
        target = region.target_for(None)._replace(backend=backend("cuda"), rival=Rival(torch.device("cpu")))
        monkeypatch.setattr(target.backend, "unmeasured", lambda gpu: True)
        monkeypatch.setattr(region, "target_for", lambda device: target)
    return clock


def encoder_decoder(net, x):
    y = net.first(x).relu()
    z = net.up(F.silu(net.norm(net.down(y))))
    return net.last(torch.cat([y, (net.grouped(z) + y).relu()], 1))


def network(rank):
    conv, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    return Net(
        encoder_decoder,
        first=conv(3, 8, 3, padding=1),
        down=conv(8, 4, 3, stride=2, padding=1, bias=False),
        norm=nn.GroupNorm(2, 4),
        up=transposed(4, 8, 2, stride=2),
        grouped=conv(8, 8, 3, padding=2, dilation=2, groups=2),
        last=conv(16, 2, 1),
    )


@pytest.mark.parametrize("space", [(10,), (4, 6), (2, 4, 2)])
def test_borrowed_layers_compute_the_same_network(clock, compiled, space):
    assert_fuses_alike(network(len(space)), (2, 3, *space), precision="fast")
    assert sorted(conv.role for conv in compiled[0].borrowed) == ["dgrad"] * 5 + ["forward"] * 5 + ["wgrad"] * 5


@pytest.mark.parametrize("frozen", [False, True])
def test_borrowed_layers_read_cast_weights(clock, compiled, frozen):
    model = randomised(block(lambda net, x: net.last(F.silu(net.first(x))), norm=nn.Identity()))
    x = torch.randn(2, 4, 5, 6, device=DEVICE)
    exact = observed(copy.deepcopy(model).double(), [x.double()], not frozen)
    with torch.autocast(DEVICE, torch.float16), torch.inference_mode(frozen):
        assert_same(observed(convolt.torch.fuse(model, frozen=frozen), [x], not frozen), exact, 2**-8)
    assert len(compiled[0].borrowed) == (2 if frozen else 6)


@pytest.mark.parametrize("winner", choices.SIDES)
def test_the_choice_is_saved_for_the_class_and_reported(clock, compiled, winner):
    def handed_back(*shape):
        model, seen = convolt.torch.fuse(block().to(DEVICE), precision="fast"), []
        with convolt.torch.observe(seen.append):
            observed(model, [torch.randn(shape, device=DEVICE)], True)
        return [call.handed_back for call in seen]

    clock.winner, expected = winner, ["faster" * (winner == choices.THEIRS)] * 4
    assert handed_back(2, 4, 5, 6) == expected and clock.races == 6
    clock.winner = None
    assert handed_back(2, 4, 7, 8) == expected and clock.races == 6
    assert handed_back(2, 4, 9, 8) == [""] * 4 and clock.races == 12


@pytest.mark.parametrize("options", [{"precision": "full"}, {"precision": "fast", "workspace_limit": 2**20}])
def test_nothing_is_borrowed_that_might_break_an_option(clock, compiled, options):
    assert_fuses_alike(block(), (2, 4, 5, 6), backward=False, tolerance=3e-3, **options)
    assert not clock.races and not compiled[0].borrowed


def test_padding_that_pytorch_lacks_stays_ours(clock, compiled):
    def padded(net, x):
        return net.last(F.pad(net.first(F.pad(x, (2, 0, 1, 1))), (1, 1, 1, 1), "reflect"))

    model = Net(padded, first=nn.Conv2d(4, 8, 3), last=nn.Conv2d(8, 4, 3))
    assert_fuses_alike(model, (2, 4, 5, 6), backward=False, tolerance=3e-3, precision="fast")
    assert not clock.races and not compiled[0].borrowed


def test_a_race_leaves_the_models_statistics_and_random_numbers_alone(clock):
    model, x = convolt.torch.fuse(block().to(DEVICE), precision="fast"), torch.randn(2, 4, 5, 6, device=DEVICE)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        model(x)
        draws.append(torch.rand(4, device=DEVICE))
    assert clock.races and torch.equal(*draws) and model.norm.num_batches_tracked == 2


def test_without_room_for_a_race_our_kernels_serve(clock, compiled, monkeypatch):
    def fail(self, runs, extents):
        assert all(isinstance(run, Executable) for run in runs.values())
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Rival, "on_noise", fail)
    assert_fuses_alike(block(), (2, 4, 5, 6), backward=False, tolerance=3e-3, precision="fast")
    assert not compiled[0].borrowed


@needs_gpu
@pytest.mark.parametrize("winner", [None, choices.THEIRS])
def test_a_race_by_the_clock_under_autocast(compiled, monkeypatch, tmp_path, winner):
    monkeypatch.setattr(races, "SHORTEST", 0)
    monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path)
    monkeypatch.setenv("CONVOLT_MEASURED", "0")
    fastest = tuning.fastest
    monkeypatch.setattr(tuning, "fastest", lambda *race: fastest(*race) and (winner or fastest(*race)))
    model = block(lambda net, x: net.last(F.silu(net.norm(net.first(x)))), last=nn.Conv2d(8, 16, 3, padding=1))
    with torch.autocast("cuda", torch.float16):
        assert_fuses_alike(model, (4, 4, 32, 32), tolerance=2**-7)
    saved = [path.read_text() for path in tmp_path.glob("choices/*/*")]
    assert len(saved) == 6 and saved.count(choices.THEIRS) == len(compiled[0].borrowed) >= 6 * bool(winner)
