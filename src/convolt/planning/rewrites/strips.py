"""Reflect, replicate and circular padding as strips, each a view of x."""

from typing import NamedTuple

from ...problem import Axis, cdiv


class Strip(NamedTuple):
    """The padding at one end of an axis. Its i-th position is a copy of position `first + i * step` of x."""

    positions: range
    first: int
    step: int

    @property
    def lands(self) -> range:
        ends = self.first, self.first + (len(self.positions) - 1) * self.step
        return range(min(ends), max(ends) + 1)


def strips(a: Axis) -> list[Strip]:
    if a.mode == "zeros":
        return []
    low, high, step = {
        "reflect": (a.before, a.size - 2, -1),
        "replicate": (0, a.size - 1, 0),
        "circular": (a.size - a.before, 0, 1),
    }[a.mode]
    both = Strip(range(-a.before, 0), low, step), Strip(range(a.size, a.size + a.after), high, step)
    return [strip for strip in both if strip.positions]


def inner_outputs(a: Axis) -> range:
    """Those whose windows meet no strip."""
    if a.mode == "zeros":
        return range(a.out)
    return range(max(cdiv(a.before, a.stride), 0), min((a.size + a.before - a.span) // a.stride + 1, a.out))
