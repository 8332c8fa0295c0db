"""PyTorch's deterministic kernels inside a fused region, for the layers that they run faster on an unmeasured GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...arrays import torch as tensors
from ...backends import Runner, Slots
from ...problem import Conv, View
from .. import dropin, fallback

LIBRARY: Any = tensors


def _alias(view: View, address: int, device: torch.device) -> Tensor:
    """A tensor over memory that the region owns."""
    nbytes = (view.offset + view.reach[1] + 1) * view.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    tensor = torch.empty(0, dtype=tensors.DTYPES[view.dtype], device=device)
    return tensor.set_(storage, view.offset, view.shape, view.strides)


def _convolved(conv: Conv, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    """The result, in a tensor of PyTorch's. cuDNN has more kernels for a 2-D layer than for one of depth 1."""
    flat = int(x.shape[2] == w.shape[3] == 1 and not conv.before[0])
    x, w, y = (t.squeeze(2) if flat else t for t in (x, w.flatten(0, 1), y))
    geometry = conv.stride[flat:], conv.before[flat:], conv.dilation[flat:], False, (0,) * (3 - flat), conv.groups
    if conv.role == "forward":
        switches = torch.backends.cudnn.enabled, tensors.float32_precision() == "fast"
        return fallback.repeatable_forward(dropin.native("_convolution", x), (x, w, None, *geometry), *switches)
    mask = conv.role == "dgrad", conv.role == "wgrad", False
    w = w if w.dtype == y.dtype else torch.empty_like(w, dtype=y.dtype)  # a float32 gradient, under autocast
    arguments = y, x, w, None, *geometry, mask
    return fallback.repeatable_backward(dropin.native("convolution_backward", x), arguments)[mask.index(True)]


class Rival:
    """What `graph.races` times a layer against, on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def versions(self) -> tuple[Any, ...]:
        """Of all that a saved choice depends on."""
        return fallback.versions()

    def serves(self, conv: Conv) -> bool:
        """PyTorch pads both sides alike, with zeros. Whether it uses TF32 is up to a switch that may change."""
        even = all(a.before >= 0 and a.out == (a.size + 2 * a.before - a.span) // a.stride + 1 for a in conv.axes)
        return even and conv.padding_mode == "zeros" and (conv.dtype != "float32" or conv.precision == "fast")

    def load(self, conv: Conv, slots: Slots) -> Runner:
        """A graph's epilogue is a bias, a residual and ReLU."""
        bias, residual, activation = conv.epilogue[:3]

        def run(addresses: Sequence[int], stream: int) -> None:
            def tensor(view: View) -> Tensor:
                slot, offset = slots[view.buffer]
                return _alias(view, addresses[slot] + offset, self._device)

            with torch._C._DisableAutocast():
                result = tensor(conv.result)
                made = _convolved(conv, *map(tensor, (conv.x, conv.w, conv.y))).view(result.shape)
                terms = [tensor(view) for view in (bias, residual) if view]
                for term in terms:
                    made = torch.add(made, term, out=result)
                if activation:
                    torch.clamp(made, min=0, out=result)
                elif not terms:
                    result.copy_(made)

        return run

    def on_noise(self, runs: Mapping[str, Callable[..., Any]], extents: Sequence[View]) -> dict[str, Callable[[], Any]]:
        """Each run, on random arrays like these; none while nothing can be timed."""
        if tensors.capturing(like := torch.empty(0, device=self._device)):
            return {}
        generator = torch.Generator(self._device)  # the program's own numbers stay as they would be
        arrays = [like.new_empty(view.shape, dtype=tensors.DTYPES[view.dtype]) for view in extents]
        addresses = [array.normal_(generator=generator).data_ptr() for array in arrays]

        def call(run: Callable[..., Any]) -> None:
            run(LIBRARY, like, arrays.copy(), addresses.copy())

        return {side: partial(call, run) for side, run in runs.items()}

    def stream(self) -> int:
        return tensors.stream(torch.empty(0, device=self._device))
