"""Trains a 3-D U-Net to find balls in noisy volumes, on convolt's kernels.

python examples/train_unet3d.py            # with enable() and fuse()
python examples/train_unet3d.py --torch    # the same steps on PyTorch's kernels
"""

import argparse
import time

import torch
import torch.nn.functional as F

import convolt.torch
from convolt.bench.models import UNet3d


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
