"""Seeded random networks, written out as source: branches, views, steps in place, and shared tensors and modules."""

import copy
import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from .fusing import Net

UNARY = (
    *("F.relu({x})", "F.silu({x})", "F.gelu({x})", "F.hardswish({x})", "F.leaky_relu({x}, 0.2)", "F.elu({x})"),
    *("{x}.tanh()", "{x}.sigmoid()", "F.softplus({x})", "{x}.clamp(-0.7, 0.9)", "{x} * 0.5 + 1", "{x} / 1", "-{x}"),
    *("{x} + torch.sin({x}).pow(2)", "torch.where({x} > 0.1, {x}, 0.3 * {x})", "{x}.detach()", "{x}.clone()"),
    *("{x}.contiguous()", "F.dropout({x}, 0.5, False)", "F.normalize({x}, dim=1)", "{x} - {x}.mean(1, keepdim=True)"),
    "{x} * torch.rsqrt({x}.pow(2).mean(1, keepdim=True) + 0.1)",
    "{x} * {x}.mean({space}, keepdim=True).sigmoid()",
    "{x}.mean({space}, keepdim=True)",
    "{x}.sum({axis}, keepdim=True)",
    "{x}.norm(2, {space}, keepdim=True)",
    "torch.linalg.vector_norm({x}.relu(), dim={axis}, keepdim=True)",
    "{x}.mean((0, *{space}), keepdim=True)",
)
IN_PLACE = (
    *("{x}.relu_()", "F.silu({x}, inplace=True)", "F.leaky_relu_({x}, 0.1)", "{x}.mul_(0.7)", "{x}.add_({y})"),
    *("{x}.mul_({y})", "{x}[:, :1].neg_()", "{x}.clamp_(max=0.5)", "{x}.copy_({y})", "{x}.sub_({y}, alpha=2)"),
    *("{x}[..., 1:].zero_()", "{x}.masked_fill_({y} > 0.2, 0.5)", "{x}.detach().mul_(1.5)"),
)
BINARY = (
    *("{x} + {y}", "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {y}.sigmoid()", "{x} / ({y} * {y} + 1)"),
    *("torch.cat([{x}, {y}], 1)", "torch.cat([{x}, {y}, {x}], {axis})", "torch.stack([{x}, {y}], 2).flatten(1, 2)"),
    *("torch.cat([{x}[:, :, :1], {y}], 2)", "torch.maximum({x}, {y} + 0.1)", "{x}.expand_as({y})"),
)
VIEWS = (
    *("{x}[:, 1:]", "{x}[..., 1:]", "{x}[:, :, ::2]", "{x}[:1]", "{x}.chunk(2, {axis})[1]", "{x}.split(2, 1)[0]"),
    *("{x}.transpose(-1, 2)", "{x}.transpose(1, -1)", "{x}.flatten(2).view({x}.shape)", "{x}[:, 0][:, None]"),
    *("{x}.reshape({x}.shape[0], -1, *{x}.shape[2:-1], 2)", "{x}.repeat_interleave(2, {axis})", "{x}.flip({axis})"),
    *("{x}.narrow({axis}, 1, 2)", "{x}.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)", "{x}.view_as({y})"),
    *("{x}.movedim(1, -1).tanh().movedim(-1, 1)", "{x}.unsqueeze(2).expand(-1, -1, 2, *{x}.shape[2:]).flatten(1, 2)"),
)
RESAMPLING = (
    *("F.max_pool{d}({x}, 2)", "F.max_pool{d}({x}, 3, 2, 1, ceil_mode=True)", "F.avg_pool{d}({x}, 2, ceil_mode=True)"),
    *("F.avg_pool{d}({x}, 3, 1, 1, count_include_pad=False)", "F.adaptive_avg_pool{d}({x}, 1)"),
    *("F.interpolate({x}, scale_factor=2)", "F.interpolate({x}, {y}.shape[2:], mode={linear})"),
    *(
        "F.pad({x}, {pads}, {mode})",
        "F.pad({x}, {pads}, {mode})",
        "F.pad({x}, {pads}, value=0.5)",
        "F.pad({x}, (-1, 2))",
    ),
    *("F.pixel_shuffle({x}, 2)", "F.pixel_unshuffle({x}, 2)", "F.glu({x}, 1)", "F.adaptive_avg_pool{d}({x}, 2)"),
)
OUTSIDE = "{x}.cumsum({axis})", "{x}.softmax({axis})", "{x} * {y}.amax()", "{x}.roll(1, {axis})"
MOST_ELEMENTS = 1500


def _convolution(pick, channels, rank):
    groups = pick([1, 1, 1, 2, channels])
    size, out = pick([1, 1, 2, 3]), pick([groups * 2, channels, channels])
    named = {"stride": pick([1, 1, 2]), "padding": pick([0, size // 2]), "groups": groups, "bias": pick([True, False])}
    if pick(range(5)):
        mode = pick(["zeros", "zeros", "reflect", "replicate", "circular"])
        return f"nn.Conv{rank}d({channels}, {out}, {size}, **{named | {'padding_mode': mode}})"
    return f"nn.ConvTranspose{rank}d({channels}, {out}, {size}, **{named})"


def _norm(pick, channels, rank):
    affine = pick([True, True, False])
    batch = f"nn.BatchNorm{rank}d({channels}, 0.01, affine={affine})"
    group = f"nn.GroupNorm({pick([1, 2, channels])}, {channels}, 0.01, {affine})"
    others = f"nn.InstanceNorm{rank}d({channels}, 0.01, affine={affine})", f"nn.PReLU({channels})"
    return pick([batch, f"{batch}.eval()", group, *others])


def built(layers, lines, results):
    source = "\n    ".join(["def function(net, x0):", *lines, f"return {', '.join(results)},"])
    exec(source, namespace := {"torch": torch, "F": F})
    model = Net(namespace["function"], **{name: eval(text, {"nn": nn}) for name, text in layers.items()})
    model.source = "\n".join([*(f"net.{name} = {text}" for name, text in layers.items()), source])
    return model


def _values(layers, lines, shape):
    """Every tensor that the lines make, or None if PyTorch refuses them in either direction."""
    names = [f"x{i}" for i in range(len(lines) + 1)]
    try:
        with warnings.catch_warnings(action="ignore"):
            values = built(layers, lines, names)(torch.randn(shape, requires_grad=True))
            sum(x.sum() for x in values).backward()
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None
    return values if values[-1].ndim == len(shape) and 0 < values[-1].numel() <= MOST_ELEMENTS else None


def random_network(seed):
    """The model, which has its `source`, and the shape of its input."""
    generator = random.Random(seed)
    pick, rank = generator.choice, generator.choice([1, 2, 2, 3])
    shape = pick([1, 2, 3]), pick([2, 4, 6]), *(generator.randint(3, [12, 6, 4][rank - 1]) for _ in range(rank))
    layers, lines, values, length = {}, [], [torch.empty(shape)], generator.randint(4, 12)
    while len(lines) < length:
        last = len(lines)
        x, y = pick([last, last, last, generator.randint(0, last)]), generator.randint(0, last)
        kinds = [_convolution, _norm, "again", UNARY, IN_PLACE, BINARY, VIEWS, RESAMPLING, OUTSIDE]
        kind = generator.choices(kinds, [5, 4, 1, 3, 4, 7, 3, 3, 0.7])[0] if lines else _convolution
        more = copy.copy(layers)
        if callable(kind):
            more[f"layer{last}"] = kind(pick, values[x].shape[1], rank)
        step = (
            pick(kind) if isinstance(kind, tuple) else f"net.{pick([*more]) if kind == 'again' else [*more][-1]}({{x}})"
        )
        line = f"x{last + 1} = " + step.format(
            x=f"x{x}",
            y=f"x{y}",
            d=f"{rank}d",
            axis=generator.randrange(len(shape)),
            space=tuple(range(2, len(shape))),
            pads=tuple(generator.randint(0, 2) for _ in range(2 * rank)),
            mode=repr(pick(["constant", "reflect", "replicate", "circular"])),
            linear=repr(["linear", "bilinear", "trilinear"][rank - 1]),
        )
        if found := _values(more, [*lines, line], shape):
            layers, lines, values = more, [*lines, line], found
    unused = [f"x{i}" for i in range(1, length + 1) if not any(f"x{i}" in line.partition("=")[2] for line in lines)]
    return built(layers, lines, [*unused, "x1" if pick([0, 1]) else f"x{generator.randint(1, length)}"]), shape
