"""Draws layers over the ranges that public networks and signal processing use: the ones that nobody tuned for."""

from collections.abc import Callable, Sequence
from random import Random

from .cases import Layer

COUNT = 200
MOST_FLOPS, MOST_ELEMENTS = 4e11, 2e8  # about a millisecond a pass on an H100
WIDTHS = (16, 24, 32, 32, 40, 48, 64, 64, 80, 96, 128, 128, 144, 160, 192, 256, 256, 320, 384, 512, 640, 768, 1024)
ODD_WIDTHS = (12, 18, 20, 30, 36, 54, 58, 60, 100, 116, 150, 180, 232, 300)
SIDES = (7, 8, 14, 16, 17, 19, 20, 28, 32, 33, 35, 38, 40, 56, 64, 65, 75, 80, 96, 112, 128, 150, 160, 224, 256, 512)
BATCHES = (1, 1, 2, 4, 8, 16, 32, 64, 128, 256)


def _width(rng: Random, most: int = 1024) -> int:
    return rng.choice([width for width in (ODD_WIDTHS if rng.random() < 0.12 else WIDTHS) if width <= most])


def _widths(rng: Random, most: int = 1024) -> tuple[int, int]:
    """Input and output channels: mostly equal or a small factor apart, and now and then a stem's or a head's."""
    width, kind = _width(rng, most), rng.random()
    if kind < 0.16:
        few = rng.choice((1, 2, 3, 3, 4))
        return (few, min(width, 128)) if kind < 0.1 else (min(width, 256), few)
    if kind < 0.3:
        return width, _width(rng, most)
    return width, int(width * rng.choice((0.5, 1, 1, 1, 2)))


def _space(rng: Random, rank: int) -> tuple[int, ...]:
    if rank == 1:
        return (round(2 ** rng.uniform(7, 17.5)),)
    side = rng.choice(SIDES if rank == 2 else SIDES[:-3])
    image = side, rng.choice((side, side, side, side * 4 // 3, side * 16 // 9))
    return image if rank == 2 else (rng.choice((side, side, 4, 8, 16, 32)), *image)


def _layer(
    rng: Random,
    channels: tuple[int, int],
    taps: Sequence[int],
    stride: Sequence[int] | int = 1,
    dilation: int = 1,
    groups: int = 1,
    transposed: bool = False,
    padded: bool = True,
) -> Layer:
    """A layer of a drawn size, padded so that it divides that size by the stride, or multiplies it if transposed."""
    (inputs, outputs), rank = channels, len(taps)
    stride = (stride,) * rank if isinstance(stride, int) else tuple(stride)
    spans = [dilation * (t - 1) + 1 for t in taps]
    padding = tuple(max(span - s + 1, 0) // 2 * padded for span, s in zip(spans, stride))
    extra = tuple((span - s) % 2 if transposed and p and s > 1 else 0 for span, s, p in zip(spans, stride, padding))
    space = tuple(max(size, 2 * span) for size, span in zip(_space(rng, rank), spans))
    if transposed:
        space = tuple(-(-size // s) for size, s in zip(space, stride))
    weight = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    input = rng.choice(BATCHES), inputs, *space
    return Layer("", "", input, (*weight, *taps), stride, padding, (dilation,) * rank, extra, groups, transposed)


def _image(rng: Random) -> Layer:
    taps = rng.choice([(3, 3)] * 8 + [(1, 1)] * 4 + [(5, 5), (7, 7), (4, 4), (1, 7), (7, 1), (1, 3)])
    stride = 2 if taps == (4, 4) else rng.choice((1, 1, 2))
    dilation = rng.choice((1, 1, 1, 1, 1, 2, 4, 6)) if taps == (3, 3) and stride == 1 else 1
    return _layer(rng, _widths(rng), taps, stride, dilation, padded=rng.random() < 0.9)


def _volume(rng: Random) -> Layer:
    taps = rng.choice([(3, 3, 3)] * 6 + [(1, 1, 1), (1, 3, 3), (3, 1, 1), (5, 5, 5)])
    stride = rng.choice([(1, 1, 1)] * 3 + [(2, 2, 2), (2, 2, 2), (1, 2, 2)])
    return _layer(rng, _widths(rng, 384), taps, stride)


def _audio(rng: Random) -> Layer:
    if rng.random() < 0.35:
        stride = rng.choice((2, 2, 3, 4, 5, 8))
        return _layer(rng, _widths(rng), (rng.choice((2 * stride, 2 * stride + 1, stride + 1)),), stride)
    taps = rng.choice((1, 3, 3, 5, 7, 7, 9, 11, 15))
    return _layer(rng, _widths(rng), (taps,), dilation=rng.choice((1, 1, 1, 3, 5, 9, 64)) if taps > 1 else 1)


def _signal(rng: Random) -> Layer:
    """A short-time Fourier transform, a bank of filters or a polyphase resampler, or the transpose of one."""
    frame, bands = rng.choice((256, 400, 512, 1024, 2048)), rng.choice((1, 2, 4, 16, 80, 128))
    stride = rng.choice((1, 2, 4, 8, 10, 16))
    filters, taps, hop = rng.choice(
        [(frame + 2, frame, frame // 4), (bands, rng.choice((16, 31, 63, 129, 251)), stride), (160, 475, 441)]
    )
    transposed = rng.random() < 0.35
    channels = (filters, 1) if transposed else (1, filters)
    return _layer(rng, channels, (taps,), hop, transposed=transposed, padded=False)


def _patch(rng: Random) -> Layer:
    side = rng.choice((2, 2, 4, 8, 14, 16, 32))
    taps = rng.choice([(side, side)] * 3 + [(2, side, side)])
    inputs = _width(rng, 384) if side == 2 else rng.choice((1, 3, 3, 4))
    return _layer(rng, (inputs, rng.choice((96, 128, 192, 384, 768, 1024))), taps, taps)


def _depthwise(rng: Random) -> Layer:
    rank, width = rng.choice((1, 2, 2, 2, 3)), _width(rng)
    taps = rng.choice(((3, 4, 7, 15, 31), (3, 3, 3, 5, 7, 7, 9, 13), (3, 3, 5, 7))[rank - 1])
    stride, dilation = rng.choice(((1, 1), (1, 1), (1, 1), (2, 1), (1, 2)))
    return _layer(rng, (width, width), (taps,) * rank, stride, dilation, width)


def _grouped(rng: Random) -> Layer:
    groups, each = rng.choice((2, 3, 4, 8, 16, 32)), rng.choice((4, 8, 16, 24, 32, 48, 64))
    taps = rng.choice([(3, 3)] * 4 + [(1, 1), (3, 3, 3), (41,), (5,)])
    channels = groups * each, groups * each * rng.choice((1, 1, 2))
    return _layer(rng, channels, taps, rng.choice((1, 1, 2)), groups=groups)


def _transposed(rng: Random) -> Layer:
    rank = rng.choice((1, 2, 2, 3))
    stride = rng.choice((2, 2, 3, 4, 5, 8)) if rank == 1 else rng.choice((2, 2, 2, 2, 4)) if rank == 2 else 2
    taps = rng.choice((stride, stride + 1, 2 * stride, 2 * stride))
    outputs, inputs = _widths(rng, 256 if rank == 3 else 512)
    return _layer(rng, (inputs, outputs), (taps,) * rank, stride, transposed=True)


FAMILIES: dict[Callable[[Random], Layer], int] = {
    _image: 28,
    _volume: 14,
    _audio: 14,
    _signal: 7,
    _patch: 4,
    _depthwise: 11,
    _grouped: 7,
    _transposed: 15,
}


def drawn(seed: int = 0, count: int = COUNT) -> list[Layer]:
    """The first `count` layers of a seed. `Layer.for_cpu` gives each at a size that suits a CPU."""
    rng, layers = Random(seed), []
    for number, draw in enumerate(rng.choices(list(FAMILIES), list(FAMILIES.values()), k=count)):
        family = draw.__name__.lstrip("_")
        layer = draw(Random(f"{seed}.{number}")).within(MOST_FLOPS, MOST_ELEMENTS)
        layers.append(layer._replace(family=family, name=f"{family}.{seed}.{number}"))
    return layers
