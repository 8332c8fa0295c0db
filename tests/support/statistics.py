"""A convolution whose epilogue takes statistics, and their comparison with those of the stored values."""

from typing import NamedTuple

import numpy as np

from convolt.problem import ConvCall, WithStatistics


class StatisticsCall(NamedTuple):
    conv: ConvCall
    pooled: bool
    name: str = "conv"

    def resolve(self, specs, precision, out):
        resolved = self.conv.resolve(specs, precision, out)
        return resolved._replace(problem=WithStatistics(resolved.problem, self.pooled))


def call_of(rank, pooled, transposed=False, **arguments):
    return StatisticsCall(ConvCall.parse("conv", rank, transposed, **arguments)._replace(channels_last=True), pooled)


def merged(pieces):
    """Each channel's and set's count, mean and standard deviation."""
    counts, means, squares, _ = np.moveaxis(pieces, 3, 0)
    count = counts.sum(2)
    mean = (counts * means).sum(2) / count
    return count, mean, np.sqrt((squares + counts * (means - mean[..., None]) ** 2).sum(2) / count)


def check(y, pieces, pooled):
    values = y.astype("float64").swapaxes(0, 1).reshape(y.shape[1], 1 if pooled else len(y), -1)
    count, mean, deviation = merged(pieces)
    assert (count == values.shape[2]).all()
    assert (abs(mean - values.mean(2)) <= 2e-7 * abs(mean) + 1e-6 * values.std(2)).all()
    np.testing.assert_allclose(deviation, values.std(2), rtol=2e-5)
