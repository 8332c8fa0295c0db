"""The time that an Ampere kernel takes, from counts of what it does."""

from typing import NamedTuple

from ....problem import cdiv
from ....problem.symbols import least
from ..costs.ampere import AmpereRates
from ..costs.overlap import blended
from ..device import Gpu


class Counts(NamedTuple):
    """Those from `flops` to `filter_bytes` are for one stage of one block."""

    tiles: int
    stages: float  # of a tile
    warps: int
    resident: int
    flops: int
    fragment_bytes: int
    slots: int  # in all lines
    copied_bytes: int
    filter_bytes: int
    store_clocks: float  # of a tile
    nbytes: int
    partial_bytes: int

    def _wave(self, gpu: Gpu, blocks: float) -> float:
        """The clocks in which this many blocks on one multiprocessor finish a tile each."""
        r = gpu.rates[AmpereRates]
        tensor = r.tensor * r.clock * self.flops / gpu.sm_flops
        shared = r.fragment * self.fragment_bytes / 128 + r.request * self.slots
        cache = (self.copied_bytes + r.narrow * self.slots + r.filter_miss * self.filter_bytes) / r.cache
        storing = r.storing * self.store_clocks
        busy = blocks * (self.stages * blended(r.softness, tensor, shared, cache) + self.store_clocks)
        # What a block does by itself, one thing after another, is hidden only by the other blocks.
        issuing = r.stage + r.copy * self.copied_bytes / (512 * self.warps)
        stage = issuing + blended(r.softness, r.alone * tensor, shared, r.latency)
        return blended(r.softness, busy, self.stages * stage + r.tile + storing)

    def time(self, gpu: Gpu) -> float:
        r, turns = gpu.rates[AmpereRates], cdiv(self.tiles, gpu.multiprocessors)
        waves, rest = divmod(turns, self.resident)
        clocks = waves * self._wave(gpu, self.resident) + least(rest, 1) * self._wave(gpu, rest)
        time = r.start + blended(r.blend, clocks / r.clock, self.nbytes / (r.memory * gpu.bandwidth))
        return time + (r.summing + r.partials * self.partial_bytes / 1e6 if self.partial_bytes else 0)
