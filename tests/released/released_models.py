"""What the stored files hold. Run under release 0.1.0 and PyTorch 2.11, this wrote the PyTorch files in `files`."""

import copy
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import convolt
import convolt.torch
from convolt.bench import models

FILES = Path(__file__).parent / "files"


class Stage(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 6, 3, stride=2), nn.GroupNorm(2, 6), nn.SiLU())
        self.label = "stage"


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), Stage())


class Calls(nn.Module):
    """Every kind of call, under options that are not the default."""

    def forward(self, x, w, b):
        with convolt.options(precision="full", workspace_limit=2**20, threads=2):
            y = convolt.conv2d(x, w, b, padding=1, padding_mode="reflect", activation=("leaky_relu", 0.2), residual=x)
            columns = convolt.im2col(y, 2, stride=2)
            return (
                convolt.conv_transpose2d(y, w, b, stride=2, padding=1, output_padding=1),
                convolt.conv1d(x[:, :, 0], w[:, :, 0], padding="causal", dilation=2),
                convolt.gemm(columns, columns, trans_b=True, alpha=0.5),
                convolt.col2im(columns, (6, 6), 2, stride=2),
                convolt.grad.conv2d_weight(x, w.shape, y, padding=1),
            )


def save_unet():
    """A fused network of a class of convolt's own, with an input and its result."""
    model, volume = convolt.torch.fuse(models.UNet3d(classes=2, features=(2, 3))), torch.randn(1, 1, 4, 4, 4)
    torch.save((model, volume, model(volume).detach()), FILES / "unet.pt")


def save_networks():
    """The other networks that `convolt.bench.models` built in that release, each with an input and its result."""
    networks = [
        (models.resnet18(classes=2, width=1), (2, 3, 32, 32)),
        (models.convnext_tiny(classes=2, width=2, depths=(1, 1)), (1, 3, 8, 8)),
        (models.vocoder(mels=2, width=4, rates=(2,)), (1, 2, 9)),
        *((models.VideoDecoder(2, 2, 1, streaming), (1, 2, 2, 1, 1)) for streaming in (False, True)),
    ]
    stored = [(network.eval(), torch.randn(shape)) for network, shape in networks]
    with torch.no_grad():
        torch.save([(network, x, copy.deepcopy(network)(x)) for network, x in stored], FILES / "networks.pt")


def gradients(x, w, b):
    """Its graph holds the operators of two and of three results."""
    y = convolt.conv2d(convolt.conv2d(x, w, b, padding="same"), w)
    return torch.autograd.grad(y, (x, w, b), y)


if __name__ == "__main__":
    import released_models  # pickles must name this module, not __main__

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    operands = tuple(torch.randn(shape, dtype=torch.float64) for shape in ((2, 3, 6, 6), (3, 3, 3, 3), (3,)))
    leaves = [tensor.clone().requires_grad_() for tensor in operands]
    for name, module in ("calls", Calls()), ("gradients", make_fx(gradients)(*leaves)):
        sizes = ({0: torch.export.Dim.DYNAMIC}, None, None) if name == "calls" else None
        exported = torch.export.export(module, operands, dynamic_shapes=sizes)
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds the writer's paths
        torch.export.save(exported, FILES / f"{name}.pt2")
    model, image = convolt.torch.fuse(released_models.network()), torch.randn(2, 3, 8, 8)
    model(image)  # moves the running statistics
    torch.save(model.eval(), FILES / "fused.pt")
    with torch.no_grad():
        values = {"operands": operands, "calls": Calls()(*operands), "image": image, "features": model(image)}
    torch.save(values | {"gradients": gradients(*leaves), "blocks": convolt.torch.fused(model)}, FILES / "values.pt")
    save_unet()
    save_networks()
