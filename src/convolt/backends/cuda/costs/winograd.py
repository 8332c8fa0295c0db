"""The rates of Winograd's transforms."""

from typing import NamedTuple

from ..device import Gpu


class WinogradRates(NamedTuple):
    """A transform's time over that of a copy of as many bytes, by the number of its axes; fitted on an H100."""

    one_axis: float = 1.0
    two_axes: float = 1.03
    three_axes: float = 1.9  # each plane is read from L2 several times
    channel_sums: float = 1.2  # on an output transform that also normalises over channels
    filter: float = 1.35  # which is read twice, by short blocks
    filter_latency: float = 9.0  # microseconds
    caution: float = 1.03  # on the whole: a near tie goes to the direct kernel, which is more exact


def transform_time(nbytes: float, axes: int, gpu: Gpu) -> float:
    rates = gpu.rates[WinogradRates]
    return (rates.one_axis, rates.two_axes, rates.three_axes)[axes - 1] * nbytes / gpu.bandwidth
