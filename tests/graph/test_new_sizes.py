"""A fused graph at a new size replays what the planner did at others, and still gives the right results."""

import copy

import torch
import torch.nn.functional as F
from support.fusing import DEVICE, assert_same, observed, randomised
from torch import nn

import convolt
from convolt.planning import recordings, sizes
from convolt.torch.graph import lowerer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return F.avg_pool2d(x + self.last(F.silu(self.norm(self.first(x)))), 2)


def test_replayed_plans_compute_the_same_network(compiled, monkeypatch):
    monkeypatch.setattr(sizes, "WORTH_RECORDING", 1)
    monkeypatch.setattr(sizes, "_recordings", kept := recordings.Recordings())
    found, replay = [], kept.replay
    monkeypatch.setattr(kept, "replay", lambda *arguments: found.append(replay(*arguments)) or found[-1])
    plain = randomised(Block())
    exact, fused = copy.deepcopy(plain).double(), convolt.torch.fuse(plain)
    for size in (18, 22), (22, 18), (18, 26):
        found.clear()
        x = torch.randn(1, 4, *size, device=DEVICE)
        assert_same(observed(fused, [x], True), observed(exact, [x.double()], True), 2e-5)
    assert len(compiled) == 3
    assert 2 * sum(schedule is not None for schedule, _ in found) >= len(found) > 0


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv1d(4, 8, 3), nn.GroupNorm(2, 8), nn.Conv1d(8, 4, 3, stride=2)

    def forward(self, x):
        y = F.interpolate(F.silu(self.norm(self.first(F.pad(x, (2, 0), "reflect")))), scale_factor=2.0)
        y = torch.cat([y[..., 3:-1], y[..., -40:].mean(2, keepdim=True)], 2)
        return self.last(y), y[..., 1::3] * 2


def test_a_recording_lowers_other_sizes_unless_they_lead_elsewhere(compiled, monkeypatch):
    monkeypatch.setattr(lowerer, "WORTH_RECORDING", 1)
    lowered, original = [], lowerer.Lowered
    monkeypatch.setattr(lowerer, "Lowered", lambda *arguments: lowered.append(1) or original(*arguments))
    plain = randomised(Decoder())
    exact, fused, replayed = copy.deepcopy(plain).double(), convolt.torch.fuse(plain), []
    for batch, length in (1, 23), (2, 29), (3, 37), (2, 41), (2, 9), (3, 13):
        lowered.clear()
        x = torch.randn(batch, 4, length, device=DEVICE)
        assert_same(observed(fused, [x], False), observed(exact, [x.double()], False), 2e-5)
        replayed.append(not lowered)
    assert replayed == [False, False, True, True, False, True]
