"""The sampled check of a PyTorch result that is there already, on the tensors' own device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays import torch as tensors
from ..problem import Call, View
from . import elements

FEWEST_SAMPLES = 24
PRODUCTS = {"cuda": 2**27, "cpu": 2**20}  # how many a check may gather, if that leaves enough samples


def _disputed(got: Tensor, other: Tensor, count: int) -> Tensor:
    """The flat indices at which two results differ most."""
    other = other.to(torch.promote_types(got.dtype, torch.float32))
    size = other.abs()
    difference = (got - other).abs_().div_(size.add_(size.mean())).nan_to_num_(nan=math.inf).flatten()
    return difference.topk(min(count, got.numel())).indices


def fault(
    call: Call, operands: Sequence[Tensor | None], got: Tensor, precision: str = "full", other: Tensor | None = None
) -> str:
    """What is wrong with `got`, the one result of a call on random operands; nothing if it is right.

    `other` is another library's result. It only steers samples to where the two differ most; float64 decides.
    """
    specs = [None if t is None else tensors.spec(t) for t in operands]
    resolved = call.resolve(specs, out=tensors.spec(got))
    part: Any = resolved.problem
    if not all(math.isfinite(end) for end in torch.aminmax(got)):
        return f"{int((~got.isfinite()).sum())} of {got.numel()} elements are not finite"
    widened = (t.bfloat16() if t.itemsize == 1 else t for t in operands if t is not None)  # float8 has no indexing
    held = dict(zip(resolved.buffers, [*widened, got]))

    def fetch(view: View, offsets: Tensor) -> Tensor:
        return held[view.buffer].as_strided((view.offset + view.reach[1] + 1,), (1,))[offsets].double()

    picked = elements.affordable(part, PRODUCTS[got.device.type], FEWEST_SAMPLES)
    flat = torch.from_numpy(picked).to(got.device)
    disputed = flat[:0] if other is None else _disputed(got, other, len(flat) // 2)
    flat[len(flat) - len(disputed) :] = disputed
    values = elements.read(torch, fetch, part.result, elements.unravel(flat, part.result.shape)).to(got.dtype)
    return elements.fault(torch, fetch, part, flat, tensors.to_numpy(values), precision, got.shape, None, len(disputed))
