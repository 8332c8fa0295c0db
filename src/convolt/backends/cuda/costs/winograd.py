"""The rates of Winograd's transforms."""

from typing import NamedTuple

from ..device import Gpu
from .overlap import blended


class WinogradRates(NamedTuple):
    """A transform's time over that of a copy of as many bytes, by the number of its axes; fitted on an H100."""

    one_axis: float = 1.0
    two_axes: float = 1.03
    three_axes: float = 1.9  # each plane is read from L2 several times
    channel_sums: float = 1.0  # on an output transform that also normalises over channels
    issue: float = 120e3  # an expression's instructions for one element each, in a multiprocessor's microsecond
    blend: float = 2.5  # the power by which their time and the memory's add up
    filter: float = 1.35  # which is read twice, by short blocks
    filter_latency: float = 9.0  # microseconds
    caution: float = 1.07  # for both models' errors: a near tie goes to the direct kernel, which is more exact


def transform_time(nbytes: float, axes: int, gpu: Gpu, instructions: float = 0) -> float:
    """`instructions` are an expression's, for all the elements."""
    rates = gpu.rates[WinogradRates]
    moving = (rates.one_axis, rates.two_axes, rates.three_axes)[axes - 1] * nbytes / gpu.bandwidth
    return blended(rates.blend, moving, instructions / (rates.issue * gpu.multiprocessors)) if instructions else moving
