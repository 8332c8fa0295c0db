"""Many gathers in one launch, against NumPy: each pattern that packs a weight or sums a gradient."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SITES, random, run

import convolt.settings
from convolt.arrays import numpy as host
from convolt.backends.cuda.jit.compiler import variant
from convolt.backends.cuda.multi_tensor import gathers_plan
from convolt.problem import Gather, Index, Resolved, View
from convolt.problem.passes import Gathers

SITE = SITES["hopper"]


def copy(source, like):
    return source, like, Gather.copy


def indexed(source, like, *indices, over=()):
    return source, like, lambda a, b: Gather(a, b, indices, over)


def zeros(like):
    return np.ones(1, np.float32), like, lambda _, b: Gather(None, b)


def expected(gather, source):
    sizes = gather.result.shape + gather.over
    if not gather.source:
        return np.zeros(sizes)
    at = [index.start + np.tensordot(index.steps, np.indices(sizes), 1) for index in gather.indices]
    inside = np.all([(i >= 0) & (i < n) for i, n in zip(at, source.shape)], 0)
    terms = source.astype(np.float64)[tuple(np.clip(i, 0, n - 1) for i, n in zip(at, source.shape))]
    return np.where(inside, terms, 0).sum(tuple(range(len(gather.result.shape), len(sizes))))


def check(*jobs):
    """Returns the launches."""
    sources, likes, builds = zip(*jobs)
    specs = tuple(map(host.spec, (*sources, *likes)))
    views = [View.of(f"array {i}", spec) for i, spec in enumerate(specs)]
    parts = tuple(build(*pair) for build, *pair in zip(builds, views, views[len(jobs) :]))
    resolved = Resolved(Gathers(parts), tuple(view.buffer for view in views), specs[len(jobs) :])
    call = SimpleNamespace(name="gathers", resolve=lambda *_: resolved)
    program = SITE.program(call, specs[: len(jobs)], convolt.settings.current())
    program.adopt(program.candidates()[0])
    for part, source, result in zip(parts, sources, run(SITE, program, list(sources)), strict=True):
        exact = expected(part, source)
        if part.over:
            np.testing.assert_allclose(result, exact, rtol=0, atol=1e-6 * np.prod(part.over))
        else:
            np.testing.assert_array_equal(result, exact.astype(result.dtype))
    return program.schedule.steps


def names(launches):
    return [launch.kernel.__name__ for launch in launches]


@pytest.mark.parametrize(("source", "result"), [("float32", "bfloat16"), ("float16", "float16")])
def test_weights_are_cast_and_packed_in_one_launch(source, result):
    tiles = Index.of(5, {3: 1}), Index.of(5, {2: 8, 4: 1}), Index.of(5, {0: -1}, 2), Index.of(5, {1: 1})
    folded = Index.of(6, {0: 1}), Index.of(6, {5: 1}), Index.of(6, {1: 2, 3: 1}, -1), Index.of(6, {2: 2, 4: 1})
    launches = check(
        copy(random((64, 147), source), random((64, 147), result)),
        copy(random((8, 64, 3, 3), source), random((8, 64, 3, 3), result, "last")),
        copy(random((64, 96), source).T, random((96, 64), result)),
        copy(random((5, 7, 3), source, "gaps"), random((5, 7, 3), result, "offset")),
        indexed(random((20, 27, 3, 3), source), random((3, 3, 4, 24, 8), result), *tiles),
        indexed(random((8, 3, 7, 7), source), random((8, 4, 4, 2, 2, 4), result), *folded),
    )
    assert names(launches) == ["gathers"]


def test_gradients_are_summed_copied_and_zeroed_in_one_launch():
    sums = [
        copy(random((parts, k, 9, c)).transpose(1, 3, 2, 0), random((k, c, 9)))
        for parts, k, c in [(2, 8, 64), (7, 3, 40), (23, 2, 32), (132, 1, 16)]
    ]
    others = copy(random((320,)), random((320,))), copy(random((1,)), random((1,))), zeros(random((3, 1000)))
    assert names(check(*sums, *others)) == ["gathers"]


def test_a_block_takes_several_tiles(monkeypatch):
    monkeypatch.setattr(gathers_plan, "_rounds", lambda jobs, gpu: 4)
    (launch,) = check(
        copy(random((11, 256, 9)), random((11, 256, 9), "bfloat16", "last")), zeros(random((8,), "bfloat16"))
    )
    assert launch.grid[0] == 3 + 1


def test_a_full_table_spills_into_another_launch_of_the_same_kernel():
    launches = check(*(copy(random((n, 3)).T, random((3, n))) for n in range(2, 40)))
    assert names(launches) == ["gathers"] * 2
    assert len({variant(launch, 90) for launch in launches}) == 1


def test_other_gathers_keep_their_own_launch():
    wide, two_sums = copy(random((9,), "float64"), random((9,), "float64")), copy(random((4, 3, 5)), random((4,)))
    assert sorted(names(check(wide, two_sums, zeros(random((5,)))))) == ["gather", "gather", "gathers"]


@settings(max_examples=25)
@given(st.data())
def test_any_gather(data):
    sizes = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 11]), min_size=1, max_size=4))
    kept = data.draw(st.integers(max(len(sizes) - 1, 1), len(sizes)))
    steps = st.tuples(*[st.sampled_from([0, 0, 1, 1, 2, -1, 8])] * len(sizes))
    index = st.builds(Index, steps, st.integers(-2, 8), st.just(1), st.just("zeros"))
    indices = data.draw(st.lists(index, min_size=1, max_size=3))
    layouts = st.sampled_from(["first", "gaps"])
    source = random([data.draw(st.sampled_from([1, 5, 16])) for _ in indices], "float32", data.draw(layouts))
    like = random(sizes[:kept], "float32", data.draw(layouts))
    check(indexed(source[:: data.draw(st.sampled_from([1, -1]))], like, *indices, over=tuple(sizes[kept:])))
