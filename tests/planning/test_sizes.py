"""A new size of a convolution repeats the choices made for its class: no search, few kernels, the same sums."""

from dataclasses import replace

import numpy as np
import pytest
from support.checking import check_chosen
from support.sites import Cuda

import convolt
from convolt import Spec, runtime
from convolt.backends.cuda.common.gather_kernel import gather
from convolt.backends.cuda.jit import compiler
from convolt.backends.cuda.jit.launch import Const, Launch, TensorMap, Wide
from convolt.planning import Planner, sizes
from convolt.plans import request
from convolt.settings import Options

LAYERS = {
    "dilated": (convolt.conv1d, 128, (128, 128, 7), {"padding": 9, "dilation": 3}),
    "thin": (convolt.conv1d, 32, (32, 32, 11), {"padding": "causal"}),
    "strided": (convolt.conv1d, 1, (64, 1, 4), {"stride": 2}),
    "depthwise": (convolt.conv1d, 256, (256, 1, 7), {"padding": 3, "groups": 256}),
    "transposed": (convolt.conv_transpose1d, 128, (128, 64, 16), {"stride": 8, "padding": 4}),
}
every_layer = pytest.mark.parametrize(("name", "last"), [(name, last) for name in LAYERS for last in (False, True)])


def program(name, length, last):
    function, channels, weight, arguments = LAYERS[name]
    x = Spec((2, channels, length), "bfloat16", channels_last=last)
    return runtime.Program(*request(function, x, Spec(weight, "bfloat16"), **arguments), Options(), "sm_90")


def guide(planned):
    limit = runtime.program.workspace_limit(planned.options, planned.device)
    return sizes.guide(planned.problem, Planner(planned.device, planned.backend.ALGORITHMS, 0), limit)


def kernels(schedule):
    return [compiler.variant(step, 90) for step in schedule.steps]


@every_layer
def test_many_lengths_take_few_searches_and_kernels(name, last, monkeypatch):
    unguided, search = [], Planner._search

    def counted(planner, problem):
        unguided.append(planner.guide is None)
        return search(planner, problem)

    monkeypatch.setattr(Planner, "_search", counted)
    found, searched = set(), 0
    for length in range(9000, 11000, 21):
        unguided.clear()
        found.update(kernels(program(name, length, last).schedule))
        searched += any(unguided)
    assert searched <= 16  # one for each alignment of the input and the output
    assert len(found) <= 10


@every_layer
def test_a_repeated_choice_is_nearly_the_best(name, last):
    for length in 700, 5001, 70002:
        planned = program(name, length, last)
        assert planned.schedule.cost <= 1.35 * planned.candidates()[0].cost


@pytest.mark.parametrize("name", ["dilated", "thin", "depthwise", "transposed"])
def test_a_representative_gets_what_a_full_search_finds(name):
    planned = program(name, 3585, False)
    best = planned.candidates()[0]
    assert (planned.schedule.cost, kernels(planned.schedule)) == (best.cost, kernels(best))


@pytest.mark.parametrize("name", LAYERS)
def test_a_slice_s_repeated_choice_is_nearly_the_best(name):
    function, channels, weight, arguments = LAYERS[name]
    for length, pitch in (5001, 8000), (5000, 5003), (5000, 5008):
        x = Spec((2, channels, length), "bfloat16", (channels * pitch, pitch, 1))
        planned = runtime.Program(*request(function, x, Spec(weight, "bfloat16"), **arguments), Options(), "sm_90")
        assert guide(planned)
        assert planned.schedule.cost <= 1.35 * planned.candidates()[0].cost


def test_a_plan_does_not_depend_on_earlier_calls():
    plans = []
    for lengths in (2100, 2500, 2900), (2900, 2500, 2100):
        sizes._route.cache_clear()
        schedules = {length: program("dilated", length, False).schedule for length in lengths}
        plans.append({length: (s.cost, s.tiles, kernels(s)) for length, s in schedules.items()})
    assert plans[0] == plans[1]


def test_a_guide_that_does_not_apply_gives_way_to_a_search():
    planned, route = program("dilated", 4096, False), program("depthwise", 4096, False).schedule.route
    planner = Planner(planned.device, planned.backend.ALGORITHMS, 2**30)
    assert kernels(replace(planner, guide=route).best(planned.problem)) == kernels(planner.best(planned.problem))


def test_short_round_and_square_inputs_have_no_representative():
    for function, x, w in (
        (convolt.conv1d, Spec((2, 8, 20)), Spec((8, 8, 3))),
        (convolt.conv1d, Spec((2, 8, 512)), Spec((8, 8, 3))),
        (convolt.conv2d, Spec((2, 8, 9, 13)), Spec((8, 8, 3, 3))),
        (convolt.conv2d, Spec((2, 8, 96, 128)), Spec((8, 8, 3, 3))),
        (convolt.conv3d, Spec((2, 8, 20, 56, 56)), Spec((8, 8, 3, 3, 3))),
    ):
        assert guide(runtime.Program(*request(function, x, w), Options(), "sm_90")) is None


@pytest.mark.parametrize(
    ("function", "depth", "weight", "arguments"),
    [
        (convolt.conv2d, (), (128, 128, 3, 3), {"padding": 1}),
        (convolt.conv_transpose2d, (), (128, 64, 4, 4), {"stride": 2, "padding": 1}),
        (convolt.conv3d, (5,), (32, 128, 3, 3, 3), {"padding": 1}),
    ],
)
def test_images_and_videos_of_many_sizes_take_few_searches(function, depth, weight, arguments):
    sizes._route.cache_clear()
    for i in range(40):
        x = Spec((1, 128, *depth, 131 + i * 37 % 100, 232 + i * 53 % 100), "bfloat16", channels_last=True)
        planned = runtime.Program(*request(function, x, Spec(weight, "bfloat16"), **arguments), Options(), "sm_90")
        assert guide(planned)
        if i % 10 == 0:
            assert planned.schedule.cost <= 1.2 * planned.candidates()[0].cost
    assert sizes._route.cache_info().misses <= 4


def test_remembered_variants_tell_apart_what_the_compiler_does():
    def variant(value):
        return compiler.variant(Launch(gather, (1,), dict.fromkeys(gather.arg_names) | {"walks": value}), 90)

    view = program("thin", 100, True).problem.x
    values = [1, Wide(1), 1.0, Const(1), Const(True), Const(1.0), None, (1, (1,)), ((1,), 1), ((1, 1),), view]
    values += [view._replace(offset=1), view._replace(dtype="float32"), TensorMap(view, (8,))]
    assert len(set(map(variant, values))) == len(values)
    assert variant(1) == variant(2**31 - 1) != variant(2**31) == variant(Wide(1))


@pytest.mark.parametrize("length", [67, 140])
@pytest.mark.parametrize("transposed", [False, True])
def test_repeated_choices_give_the_right_sums(length, transposed):
    x, w, bias = (
        np.random.default_rng(i).standard_normal(shape).astype("float16")
        for i, shape in enumerate([(1, 16, length), (16, 16, 4), (16,)])
    )
    function, stride = (convolt.conv_transpose1d, 2) if transposed else (convolt.conv1d, 1)
    check_chosen(
        Cuda("sm_90", 90),
        lambda planned: [
            Planner(planned.device, planned.backend.ALGORITHMS, 2**30, guide=guide(planned)).best(planned.problem)
        ],
        function,
        x,
        w,
        bias,
        stride,
        1,
    )
