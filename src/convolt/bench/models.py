"""The classes that models pickled with version 0.1.0 may name. The benchmarks' own networks are in `networks.zoo`.

A pickle holds a module's layers and attributes and calls no constructor, so only `UNet3d`, which that version's example
builds, has one. The names of the classes and of their attributes must stay.
"""

# The layers come from the pickle, so their types are unknown:
# mypy: disable-error-code="operator, union-attr, arg-type"

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import convolt


def _unet_stage(channels: int, features: int, stride: int = 1) -> nn.Sequential:
    def block(channels: int, stride: int) -> nn.Sequential:
        conv = nn.Conv3d(channels, features, 3, stride, 1)
        return nn.Sequential(conv, nn.InstanceNorm3d(features, affine=True), nn.LeakyReLU(inplace=True))

    return nn.Sequential(block(channels, stride), block(features, 1))


class UNet3d(nn.Module):
    """nnU-Net's full-resolution network. Each side of the input must be a multiple of 2^(stages - 1)."""

    def __init__(self, channels: int = 1, classes: int = 4, features: Sequence[int] = (32, 64, 128, 256, 320, 320)):
        super().__init__()
        steps = list(pairwise(features))
        self.encoder = nn.ModuleList([_unet_stage(channels, features[0]), *(_unet_stage(a, b, 2) for a, b in steps)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(steps))
        self.decoder = nn.ModuleList(_unet_stage(2 * a, a) for a, _ in reversed(steps))
        self.head = nn.Conv3d(features[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.encoder:
            skips.append(x := stage(x))
        for up, stage, skip in zip(self.up, self.decoder, skips[-2::-1]):
            x = stage(torch.cat([up(x), skip], 1))
        return self.head(x)


class _ResNetBlock(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class _ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _ConvNeXtBlock(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x


class _CausalConv3d(nn.Module):
    """A 3x3x3 convolution that sees the two frames before each chunk.

    It keeps them and concatenates, as video decoders do; or, `streaming`, leaves that to `convolt.stream`.
    """

    history: Any

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.streaming:
            self.history = self.history or convolt.stream(
                convolt.conv3d, self.conv.weight, self.conv.bias, padding="causal"
            )
            return self.history(x, residual=residual)
        x = F.pad(x, (0, 0, 0, 0, 2, 0)) if self.history is None else torch.cat([self.history, x], 2)
        self.history = x[:, :, -2:].clone()
        return self.conv(x) if residual is None else self.conv(x) + residual

    def reset(self) -> None:
        if self.streaming and self.history:
            self.history.reset()
        else:
            self.history = None


class _NormSilu(nn.Module):
    """RMS norm over each pixel's channels, then SiLU."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.normalize(x, dim=1) * self.gain.view(-1, 1, 1, 1))


class _VideoBlock(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x))


class VideoDecoder(nn.Module):
    """A causal decoder after Wan's, for inference. Each latent frame, in turn, gives 4 frames 8 times as large."""

    def forward(self, latents: Tensor) -> Tensor:
        frames = [self.layers(frame) for frame in latents.split(1, 2)]
        for module in self.modules():
            if isinstance(module, _CausalConv3d):
                module.reset()
        return torch.cat(frames, 2)


class _VocoderStage(nn.Module):
    """Upsamples, then averages three stacks of dilated residual convolutions."""

    def forward(self, x: Tensor) -> Tensor:
        results = [self.up(x)] * 3
        for i, stack in enumerate(self.stacks):
            for block in stack:
                results[i] = results[i] + block(results[i])
        return (results[0] + results[1] + results[2]) / 3
