"""The stride phases, against the definition of a convolution's axis."""

import itertools

from convolt.problem import Axis
from convolt.problem.phases import phases, phases_reached


def test_the_phases_hold_each_product_of_a_data_gradient_once():
    for size, taps, stride, dilation, before in itertools.product((1, 5, 12), *[range(1, 6)] * 3, (-2, 0, 3)):
        axis = Axis(size, 1, taps, stride, dilation, before)
        products = [(y * stride + t * dilation - before, t, y) for y in range(-25, 25) for t in range(taps)]
        found = [term for phase in phases(axis) for term in phase.terms(stride)]
        assert sorted(found) == sorted(term for term in products if 0 <= term[0] < size)
        assert phases_reached(axis) == len({x % stride for x, *_ in products})
