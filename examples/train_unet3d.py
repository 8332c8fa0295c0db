"""Trains a 3-D U-Net to find balls in noisy volumes, on convolt's kernels.

python examples/train_unet3d.py            # with enable() and fuse()
python examples/train_unet3d.py --torch    # the same steps on PyTorch's kernels
"""

import argparse
import time
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import convolt.torch


def stage(channels, features, stride=1):
    return nn.Sequential(
        nn.Conv3d(channels, features, 3, stride, 1),
        nn.InstanceNorm3d(features, affine=True),
        nn.LeakyReLU(),
        nn.Conv3d(features, features, 3, 1, 1),
        nn.InstanceNorm3d(features, affine=True),
        nn.LeakyReLU(),
    )


class UNet3d(nn.Module):
    def __init__(self, classes, features):
        super().__init__()
        steps = list(pairwise(features))
        self.encoder = nn.ModuleList([stage(1, features[0]), *(stage(a, b, 2) for a, b in steps)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(steps))
        self.decoder = nn.ModuleList(stage(2 * a, a) for a, _ in reversed(steps))
        self.head = nn.Conv3d(features[0], classes, 1)

    def forward(self, x):
        skips = []
        for down in self.encoder:
            skips.append(x := down(x))
        for up, merge, skip in zip(self.up, self.decoder, skips[-2::-1]):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


def volumes(count, side, device):
    """Noisy volumes that each hold a faint ball, and the balls' masks."""
    grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, side, device=device)] * 3, indexing="ij"))
    centres = 0.25 + torch.rand(count, 3, 1, 1, 1, device=device) / 2
    masks = (grid - centres).square().sum(1) < 0.3**2
    return masks[:, None] + torch.randn(count, 1, side, side, side, device=device), masks.long()


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--side", type=int, default=128 if gpu else 32, help="of a volume: 16, 32, 64 or 128")
    parser.add_argument("--torch", action="store_true", help="leave PyTorch's kernels in place")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if gpu else "cpu"
    features = (32, 64, 128, 256, 320, 320)[: args.side.bit_length() - 2] if gpu else (8, 16, 32)
    model = UNet3d(classes=2, features=features).to(device, memory_format=torch.channels_last_3d)
    if not args.torch:
        convolt.torch.enable()
        model = convolt.torch.fuse(model)

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        images, masks = volumes(2, args.side, device)
        with torch.autocast(device, torch.bfloat16, enabled=gpu):
            loss = F.cross_entropy(model(images), masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:3}  loss {loss.item():.4f}  {(time.perf_counter() - start) * 1e3:8.1f} ms")


if __name__ == "__main__":
    main()
