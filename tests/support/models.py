"""A U-Net and a ResNet whose width a test can choose."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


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


def resnet50(classes: int = 1000, width: int = 64) -> nn.Sequential:
    return _resnet((3, 4, 6, 3), True, classes, width)
