"""How the times of activities that run at once add up, for the cost models."""

from ....problem import total


def blended(power: float, *times: float) -> float:
    """The longest, and a little more where others come close; the less so, the higher the `power`."""
    return total([time**power for time in times]) ** (1 / power)
