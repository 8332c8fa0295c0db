"""Networks in the shapes of their public versions, with random weights and a width to choose. They need only PyTorch.

Models that users have pickled name these classes and hold their attributes, so those names must stay.
"""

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


def _conv_norm(channels: int, features: int, size: int, stride: int = 1, relu: bool = True) -> nn.Sequential:
    conv = nn.Conv2d(channels, features, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(features), *[nn.ReLU(inplace=True)] * relu)


class _ResNetBlock(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.features = out = 4 * width if bottleneck else width
        if bottleneck:
            body = [_conv_norm(channels, width, 1), _conv_norm(width, width, 3, stride)]
        else:
            body = [_conv_norm(channels, width, 3, stride)]
        self.body = nn.Sequential(*body, _conv_norm(width, out, 1 if bottleneck else 3, relu=False))
        same = stride == 1 and channels == out
        self.shortcut = nn.Identity() if same else _conv_norm(channels, out, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def _resnet(depths: Sequence[int], bottleneck: bool, classes: int, width: int) -> nn.Sequential:
    layers, channels = [_conv_norm(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for i in range(depth):
            layers.append(block := _ResNetBlock(channels, width << stage, 2 if stage and not i else 1, bottleneck))
            channels = block.features
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def resnet18(classes: int = 1000, width: int = 64) -> nn.Sequential:
    return _resnet((2, 2, 2, 2), False, classes, width)


def resnet50(classes: int = 1000, width: int = 64) -> nn.Sequential:
    return _resnet((3, 4, 6, 3), True, classes, width)


class _ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.scale = nn.Parameter(torch.full((width, 1, 1), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x


def convnext_tiny(classes: int = 1000, width: int = 96, depths: Sequence[int] = (3, 3, 9, 3)) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(3, width, 4, 4), _ChannelNorm(width, 1e-6)]
    for stage, depth in enumerate(depths):
        if stage:
            layers += _ChannelNorm(width, 1e-6), nn.Conv2d(width, width := 2 * width, 2, 2)
        layers += (_ConvNeXtBlock(width) for _ in range(depth))
    head = nn.AdaptiveAvgPool2d(1), _ChannelNorm(width, 1e-6), nn.Flatten(), nn.Linear(width, classes)
    return nn.Sequential(*layers, *head)


class _CausalConv3d(nn.Module):
    """A 3x3x3 convolution that sees the two frames before each chunk.

    It keeps them and concatenates, as video decoders do; or, `streaming`, leaves that to `convolt.stream`.
    """

    def __init__(self, channels: int, features: int, streaming: bool) -> None:
        super().__init__()
        self.conv, self.streaming = nn.Conv3d(channels, features, 3, padding=(0, 1, 1)), streaming
        self.history: Any = None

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

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((width,), width**0.5))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.normalize(x, dim=1) * self.gain.view(-1, 1, 1, 1))


class _VideoBlock(nn.Module):
    def __init__(self, channels: int, width: int, streaming: bool) -> None:
        super().__init__()
        self.first = nn.Sequential(_NormSilu(channels), _CausalConv3d(channels, width, streaming), _NormSilu(width))
        self.second = _CausalConv3d(width, width, streaming)
        self.shortcut = nn.Identity() if channels == width else nn.Conv3d(channels, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x))


class VideoDecoder(nn.Module):
    """A causal decoder after Wan's, for inference. Each latent frame, in turn, gives 4 frames 8 times as large."""

    def __init__(self, latents: int = 16, width: int = 96, blocks: int = 3, streaming: bool = False) -> None:
        super().__init__()
        layers: list[nn.Module] = [_CausalConv3d(latents, channels := 4 * width, streaming)]
        for features, frames in (4 * width, 2), (4 * width, 2), (2 * width, 1), (width, 0):
            for _ in range(blocks):
                layers.append(_VideoBlock(channels, channels := features, streaming))
            if frames:
                layers.append(nn.Upsample(scale_factor=(frames, 2, 2)))
                layers.append(nn.Conv3d(channels, channels := features // 2, (1, 3, 3), padding=(0, 1, 1)))
        self.layers = nn.Sequential(*layers, _NormSilu(width), _CausalConv3d(width, 3, streaming))

    def forward(self, latents: Tensor) -> Tensor:
        frames = [self.layers(frame) for frame in latents.split(1, 2)]
        for module in self.modules():
            if isinstance(module, _CausalConv3d):
                module.reset()
        return torch.cat(frames, 2)


class _VocoderStage(nn.Module):
    """Upsamples, then averages three stacks of dilated residual convolutions."""

    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        width = channels // 2

        def conv(size: int, dilation: int) -> tuple[nn.Module, nn.Module]:
            return nn.LeakyReLU(0.1), nn.Conv1d(width, width, size, 1, dilation * (size // 2), dilation)

        self.up = nn.Sequential(nn.LeakyReLU(0.1), nn.ConvTranspose1d(channels, width, 2 * rate, rate, rate // 2))
        self.stacks: Any = nn.ModuleList(
            nn.ModuleList(nn.Sequential(*conv(size, dilation), *conv(size, 1)) for dilation in (1, 3, 5))
            for size in (3, 7, 11)
        )

    def forward(self, x: Tensor) -> Tensor:
        results = [self.up(x)] * 3
        for i, stack in enumerate(self.stacks):
            for block in stack:
                results[i] = results[i] + block(results[i])
        return (results[0] + results[1] + results[2]) / 3


def vocoder(mels: int = 80, width: int = 512, rates: Sequence[int] = (8, 8, 2, 2)) -> nn.Sequential:
    """HiFi-GAN's V1 generator: 256 samples from each frame of a mel spectrogram."""
    stages = (_VocoderStage(width >> i, rate) for i, rate in enumerate(rates))
    last = nn.Conv1d(width >> len(rates), 1, 7, padding=3)
    return nn.Sequential(nn.Conv1d(mels, width, 7, padding=3), *stages, nn.LeakyReLU(), last, nn.Tanh())
