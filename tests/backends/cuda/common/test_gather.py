"""The CUDA gather kernel against NumPy: copies, padding, packing and sums, in every tile."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SITES, check_every_schedule, random, run

import convolt
from convolt import settings
from convolt.arrays import numpy as host
from convolt.problem import Gather, Index, Resolved, View

PORTABLE = SITES["portable"]
FOLDS = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def gathered(source, like, build, every=True):
    """The result, laid out as `like`, of the gather that `build` makes of two views, under each schedule."""
    specs = host.spec(source), host.spec(like)
    views = View.of("source", specs[0]), View.of("output", specs[1])
    resolved = Resolved(build(*views), tuple(view.buffer for view in views), specs[1:])
    call = SimpleNamespace(name="gather", resolve=lambda *_: resolved)
    program = PORTABLE.program(call, specs[:1], settings.current())
    for schedule in program.candidates(exhaustive=every):
        program.adopt(schedule)
        yield run(PORTABLE, program, [source])[0]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 64, 8, 8), "bfloat16"),
        ((3, 72, 7, 7), "float16"),
        ((2, 40, 14, 14), "float32"),
        ((2, 3, 501), "bfloat16"),
        ((16, 24, 3, 3), "float64"),
        ((1, 32, 4, 8), "float8_e4m3fn"),
    ],
)
@pytest.mark.parametrize("layouts", [("first", "last"), ("last", "first"), ("offset", "gaps")])
def test_copies_change_layout_and_keep_every_bit(shape, dtype, layouts):
    source = random(shape, dtype, layouts[0])
    for result in gathered(source, random(shape, dtype, layouts[1]), Gather.copy):
        assert result.tobytes() == source.tobytes()


@pytest.mark.parametrize("mode", FOLDS)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_padding(mode, layout):
    source, pads = random((2, 16, 5, 16), "float16"), ((0, 0), (0, 8), (2, 1), (8, 0))
    expected = np.pad(source, pads, FOLDS[mode])
    indices = tuple(
        Index(tuple(row), -before, 1, mode) for row, (before, _) in zip(np.eye(4, dtype=int).tolist(), pads)
    )
    like = random(expected.shape, "float16", layout)
    for result in gathered(source, like, lambda a, b: Gather(a, b, indices)):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("shape", "order", "summed"),
    [
        ((5, 24, 9, 32), (1, 3, 2, 0), 1),  # a few partial sums, into another layout
        ((140, 20, 16), (1, 2, 0), 1),  # many partial sums of few elements
        ((6, 3, 4000), (1, 0, 2), 2),  # a bias gradient, channels first
        ((9000, 8), (1, 0), 1),  # and last
    ],
)
def test_sums(shape, order, summed):
    source = random(shape).transpose(order)
    expected = source.astype(np.float64).sum(tuple(range(-summed, 0)))
    for result in gathered(source, np.empty(expected.shape, np.float32), Gather.copy):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6 * source.size / expected.size)


def test_a_long_sum_of_rows_that_alternate_in_the_source():
    source = random((320, 4, 3, 3, 2, 2)).transpose(1, 2, 3, 4, 5, 0)
    like = np.empty((4, 2, 2, 3, 3), np.float32).transpose(0, 3, 4, 1, 2)
    for result in gathered(source, like, Gather.copy):
        np.testing.assert_allclose(result, source.sum(-1, np.float64), rtol=0, atol=1e-4)


@given(st.data())
def test_any_gather(data):
    sizes = data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=4))
    kept = data.draw(st.integers(1, len(sizes)))
    steps = st.tuples(*[st.sampled_from([0, 0, 1, 1, 2, -1, 8])] * len(sizes))
    index = st.builds(Index, steps, st.integers(-2, 8), st.integers(1, 2), st.just("zeros"))
    indices = tuple(data.draw(st.lists(index, min_size=1, max_size=3)))
    layouts = st.sampled_from(["first", "gaps"])
    source = random([data.draw(st.sampled_from([1, 5, 16])) for _ in indices], "float32", data.draw(layouts))
    source = source[:: data.draw(st.sampled_from([1, -1]))]
    expected = np.zeros(sizes[:kept])
    for at in itertools.product(*map(range, sizes)):
        found = [divmod(i.start + np.dot(i.steps, at), i.divisor) for i in indices]
        if all(0 <= q < n and r == 0 for (q, r), n in zip(found, source.shape)):
            expected[at[:kept]] += source[tuple(q for q, _ in found)]
    like = random(expected.shape, "float64", data.draw(layouts))
    for result in gathered(source, like, lambda a, b: Gather(a, b, indices, tuple(sizes[kept:])), every=False):
        np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_columns(layout):
    image = random((2, 3, 16, 16), "bfloat16", layout)
    check_every_schedule(PORTABLE, convolt.im2col, image, 8, stride=8)
    check_every_schedule(PORTABLE, convolt.im2col, image, 3, dilation=2, padding=1)
    check_every_schedule(PORTABLE, convolt.col2im, random((2, 27, 16)), (8, 7), 3, padding=1, stride=2)
