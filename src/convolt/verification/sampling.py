"""Checks results too large for the reference: chosen elements, summed in float64 on the tensors' own device.

The operands must be random with mean zero, because a long sum is also held to a fraction of its typical size.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .. import reference
from ..arrays import torch as tensors
from ..problem import Call, Conv, Gemm, View

Tensor = torch.Tensor
MOST_SAMPLES, FEWEST_SAMPLES = 4096, 24
PRODUCTS = {"cuda": 2**27, "cpu": 2**20}  # how many a check may gather, if that leaves enough samples
CHUNK = 2**23
TYPICAL_SHARE = 2.0**-7  # of the root of the sum of the squared products


def _unravel(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _picks(shape: Sequence[int], count: int) -> Tensor:
    """Flat indices: the first and the last, then some at corners, on borders and anywhere."""
    rng = np.random.default_rng(0)
    on_border = rng.choice([1, 0.4, 0], count)
    flat = np.zeros(count, np.int64)
    for size in shape:
        flat = flat * size + np.where(
            rng.random(count) < on_border, rng.choice([0, size - 1], count), rng.integers(0, size, count)
        )
    flat[:2] = 0, math.prod(shape) - 1
    return torch.from_numpy(flat)


def _disputed(got: Tensor, other: Tensor, count: int) -> Tensor:
    """The flat indices at which two results differ most."""
    other = other.to(torch.promote_types(got.dtype, torch.float32))
    size = other.abs()
    difference = (got - other).abs_().div_(size.add_(size.mean())).nan_to_num_(nan=math.inf).flatten()
    return difference.topk(min(count, got.numel())).indices


def _terms(conv: Conv) -> tuple[int, ...]:
    """The axes over which one element of the result is summed."""
    if conv.role == "weight":
        return conv.batch, *conv.y.shape[2:]
    return conv.c if conv.role == "forward" else conv.k, *conv.w.shape[3:]


def _factors(conv: Conv, at: list[Tensor], term: list[Tensor]) -> list[tuple[View, list[Tensor]]]:
    """Where the two factors of each term of each element lie. A coordinate out of range stands for zero."""
    if conv.role == "weight":
        (group, k, c, *taps), (n, *outs) = at, term
    elif conv.role == "forward":
        (n, channel, *outs), (c, *taps) = at, term
        group, k = channel // conv.k, channel % conv.k
    else:
        (n, channel, *ins), (k, *taps) = at, term
        group, c = channel // conv.c, channel % conv.c
        reached = [i + a.before - t * a.dilation for a, i, t in zip(conv.axes, ins, taps)]
        outs = [torch.where(r % a.stride == 0, r // a.stride, -1) for a, r in zip(conv.axes, reached)]
    ins = [o * a.stride + t * a.dilation - a.before for a, o, t in zip(conv.axes, outs, taps)]
    places = {"x": [n, group * conv.c + c, *ins], "w": [group, k, c, *taps], "y": [n, group * conv.k + k, *outs]}
    return [(getattr(conv, name), place) for name, place in places.items() if name != conv.written]


def _read(tensor: Tensor, view: View, place: list[Tensor]) -> Tensor:
    offset, inside = torch.zeros_like(place[0]), torch.ones_like(place[0], dtype=torch.bool)
    for index, size, stride in zip(place, view.shape, view.strides):
        offset, inside = offset + index * stride, inside & (index >= 0) & (index < size)
    memory = tensor.as_strided((view.reach[1] + 1,), (1,))
    return torch.where(inside, memory[offset * inside].double(), 0)


def _as_convolution(gemm: Gemm) -> Conv:
    x, y = (view.insert(0, 1).insert(2, 1, 1) for view in (gemm.b, gemm.result))
    return Conv("forward", x, gemm.a.insert(0, 1).insert(3, 1, 1, 1), y)


def fault(
    call: Call, operands: Sequence[Tensor | None], got: Tensor, precision: str = "full", other: Tensor | None = None
) -> str:
    """What is wrong with `got`, the result of one pass or one product with no epilogue; nothing if it is right.

    `other` is another library's result. It only steers samples to where the two differ most; float64 decides.
    """
    specs = [None if t is None else tensors.spec(t) for t in operands]
    problem, buffers, _ = call.resolve(specs, out=tensors.spec(got))
    conv = _as_convolution(problem) if isinstance(problem, Gemm) else problem
    assert isinstance(conv, Conv)
    if not all(math.isfinite(end) for end in torch.aminmax(got)):
        return f"{int((~got.isfinite()).sum())} of {got.numel()} elements are not finite"
    held = dict(zip(buffers, [*(t.bfloat16() if t.itemsize == 1 else t for t in operands if t is not None), got]))

    terms = math.prod(_terms(conv))
    count = min(max(PRODUCTS[got.device.type] // terms, FEWEST_SAMPLES), MOST_SAMPLES)
    flat = _picks(got.shape, count).to(got.device)
    if other is not None:
        disputed = _disputed(got, other, count // 2)
        flat[-len(disputed) :] = disputed
    at = _unravel(flat[:, None], conv.result.shape)
    sums = torch.zeros(3, count, dtype=torch.float64, device=got.device)
    for start in range(0, terms, step := CHUNK // count):
        term = _unravel(torch.arange(start, min(start + step, terms), device=got.device)[None], _terms(conv))
        first, second = (_read(held[view.buffer], view, place) for view, place in _factors(conv, at, term))
        products = first * second
        sums += torch.stack([products.sum(1), products.abs().sum(1), products.square().sum(1)])

    exact, size, squares = sums.cpu().numpy()
    tolerance = np.minimum(reference.spread(conv.dtype, terms, precision) * size, TYPICAL_SHARE * np.sqrt(squares))
    values = tensors.to_numpy(_read(got, conv.result, at)[:, 0].to(got.dtype))
    finfo = torch.finfo(got.dtype)
    misfit = reference.misfit(values, exact, tolerance + finfo.smallest_normal * finfo.eps)
    if misfit[worst := misfit.argmax()] <= 1:
        return ""
    index = tuple(map(int, np.unravel_index(int(flat[worst]), got.shape)))
    return (
        f"{np.count_nonzero(misfit > 1)} of {count} sampled elements are wrong; "
        f"at {index} got {float(values[worst]):.7g}, expected {exact[worst]:.7g}"
    )
