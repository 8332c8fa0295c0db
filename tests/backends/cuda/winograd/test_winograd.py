"""Winograd on tensor cores, at precision="fastest"."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import SITES, random
from support.checking import operands, run
from support.expressions import expression_of
from support.fusing import Net, assert_fuses_alike

import convolt
from convolt import reference
from convolt.arrays import numpy as host
from convolt.backends.cuda.jit import compiler
from convolt.graph.executable import Executable
from convolt.planning import Planner, sizes
from convolt.planning.memory import hoist
from convolt.plans import request
from convolt.problem import ConvCall, Prologue, Spec, View
from convolt.problem.winograd import FilterTransform
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import fused, guarded, spot_check
from convolt.verification.fused_tasks import FusedCall

FORM_AXES = (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)
FORCED = Options("fastest", "winograd")


def forms(site, function, *args, options=FORCED, **arguments):
    """The program, its arrays, and its schedules by their transformed axes."""
    call, specs, arrays = operands(function, *args, **arguments)
    program = SITES[site].program(call, specs, options)
    program.device = program.device._replace(multiprocessors=4)  # so that small layers are planned as large ones are
    return program, arrays, {schedule.tiles["axes"]: schedule for schedule in program.candidates(exhaustive=True)}


def result(axes, function, *args, site="portable", **arguments):
    """What the form along these axes gives, and the exact result."""
    program, arrays, schedules = forms(site, function, *args, **arguments)
    program.adopt(schedules[axes])
    return run(site, program, arrays)[0], reference.evaluate(program.call, arrays)[0]


def layer(x, k=16, dtype="bfloat16", layout="last", taps=3):
    """An input, and a filter that keeps its size."""
    w = random((k, x[1], *np.broadcast_to(taps, len(x) - 2).tolist()), "float32", layout)
    return random(x, dtype, layout), (w / w[0].size ** 0.5).astype(dtype)


def convolution(x):
    return getattr(convolt, f"conv{len(x) - 2}d")


def assert_near(got, exact, axes):
    """Within the manual's figure as a whole, and with no element far off."""
    rounding = {"bfloat16": 1.7e-3, "float16": 2.1e-4, "float32": 0}[got.dtype.name]
    bound = math.hypot(rounding, (1.1e-3, 2.4e-3, 4.15e-3)[len(axes) - 1])
    assert reference.relative_error(got, exact) < bound
    assert abs(got.astype(np.float64) - exact).max() < 16 * bound * np.sqrt(np.mean(exact**2))


FORMS = {
    "1-D": ("w", (3, 24, 37), {}, {"padding": 1}),
    "a strided axis stays direct": ("h", (2, 16, 9, 12), {"taps": (3, 5)}, {"padding": (2, 1), "stride": (1, 2)}),
    "ragged tiles": ("hw", (2, 24, 10, 15), {"dtype": "float16"}, {"padding": (1, 0)}),
    "channels-first": ("hw", (1, 16, 9, 8), {"dtype": "float32", "layout": "first"}, {"padding": 1}),
    "unaligned": ("w", (1, 16, 3, 9), {"layout": "offset"}, {"padding": 1}),
    "time": ("d", (1, 16, 6, 5, 6), {"k": 24}, {"padding": (0, 1, 1)}),
    "time and width": ("dw", (1, 16, 7, 3, 10), {}, {"padding": (0, 1, 1)}),
    "a dilated axis stays direct": ("hw", (1, 16, 5, 6, 9), {}, {"dilation": (2, 1, 1)}),
    "all three": ("dhw", (1, 16, 9, 6, 6), {}, {}),
}


@pytest.mark.parametrize(("axes", "shape", "kind", "arguments"), FORMS.values(), ids=FORMS)
def test_each_form_is_within_its_error(axes, shape, kind, arguments):
    assert_near(*result(axes, convolution(shape), *layer(shape, **kind), **arguments), axes)


@pytest.mark.parametrize("shape", [(1, 64, 8, 12), (1, 64, 6, 4, 8)], ids=["gemm", "grouped"])
def test_the_products_run_on_hopper(shape):
    axes = "hw" if len(shape) == 4 else "d"
    assert_near(*result(axes, convolution(shape), *layer(shape), padding=1, site="hopper"), axes)


def test_other_padding_modes_take_it_for_the_bulk():
    x, w = layer((1, 16, 5, 22), taps=(1, 3))
    call, specs, arrays = operands(convolt.conv2d, x, w.transpose(0, 1, 3, 2), padding=(0, 1), padding_mode="reflect")
    program = SITES["portable"].program(call, specs, FORCED)
    assert_near(run("portable", program, arrays)[0], reference.evaluate(call, arrays)[0], "h")


def test_the_data_gradient_is_a_forward_pass():
    dy, w = layer((1, 16, 7, 9))
    assert_near(*result("hw", convolt.conv_transpose2d, dy, w), "hw")


@pytest.mark.parametrize("layout", ["last", "first"])
def test_the_epilogue_follows_the_output_transform(layout):
    x, w = layer((2, 16, 6, 7), layout=layout)
    arguments = {"bias": random((16,), "bfloat16"), "residual": random(x.shape, "bfloat16", layout, seed=1)}
    assert_near(*result("w", convolt.conv2d, x, w, padding=1, activation="silu", **arguments), "w")


def test_pieces_keep_to_the_workspace_limit():
    x, w = layer((1, 16, 34, 12))
    program, arrays, schedules = forms(
        "portable", convolt.conv2d, x, w, options=FORCED._replace(workspace_limit=36_000)
    )
    program.adopt(schedules["hw"])
    assert "chunks" in program.schedule.why and program.workspace_bytes <= 36_000
    assert_near(run("portable", program, arrays)[0], reference.evaluate(program.call, arrays)[0], "hw")


@pytest.mark.parametrize(("dtype", "filter_scale"), [("bfloat16", 1), ("float32", 2.0**-35), ("float32", 2.0**35)])
def test_each_sample_and_output_channel_has_a_range_of_its_own(dtype, filter_scale):
    x, w = layer((3, 16, 16), dtype=dtype)
    samples, channels = 2.0 ** np.array([-67, 0, 67])[:, None, None], 4.0 ** np.arange(-8, 8)[:, None] * filter_scale
    got, exact = result("w", convolt.conv1d, (x * samples).astype(dtype), (w * channels[..., None]).astype(dtype))
    assert_near((got.astype(np.float64) / samples / channels).astype(dtype), exact / samples / channels, "w")


EXTREMES = {
    "float16": ("float16", 6e4, 1e-3),
    "large input": ("float32", 3e38, 1e-30),
    "large filter": ("float32", 1e-37, 3e38),
}


@pytest.mark.parametrize(("dtype", "pixel", "tap"), EXTREMES.values(), ids=EXTREMES)
def test_the_worst_signs_overflow_nothing(dtype, pixel, tap):
    """The signs are those of B's largest row, and all channels agree. The first tile is what the guess sees."""
    signs = np.array([1, -1, -1, 1, 1, 1])
    x = np.broadcast_to(np.outer(signs, signs) * pixel, (1, 16, 6, 6)).astype(dtype)
    got, exact = result("hw", convolt.conv2d, x, np.full((16, 16, 3, 3), tap, dtype))
    assert abs(got - exact).max() < 0.01 * abs(exact).max()


@pytest.mark.parametrize("background", [0, 1e-3])
def test_a_value_that_the_guess_missed_is_transformed_again(background):
    x, w = layer((2, 16, 802), dtype="float32")
    x *= background
    x[1, 5, 333] = 30
    got, exact = result("w", convolt.conv1d, x, w)
    assert abs(got - exact).max() < 0.01 * abs(exact).max()
    if background:
        assert_near(got[..., 400:], exact[..., 400:], "w")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_stays_within_its_tiles(bad):
    x, w = layer((1, 16, 14, 14))
    x[0, 3, 5, 6] = bad  # in the first two tiles down, and the second across
    got, exact = result("hw", convolt.conv2d, x, w)
    assert not np.isfinite(got[~np.isfinite(exact)].astype(np.float32)).any()
    clean = np.ones((12, 12), bool)
    clean[:8, 4:8] = False
    assert_near(got[..., clean], exact[..., clean], "hw")


def planned(shape, k, precision, target="sm_90", dtype="bfloat16"):
    x, w = (Spec(s, dtype, channels_last=True) for s in (shape, (k, shape[1], *[3] * (len(shape) - 2))))
    return Program(*request(convolution(shape), x, w, padding=1), Options(precision), target)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_only_fastest_takes_it_and_only_where_it_pays(target):
    wide = (1, 512, 8, 96, 96)
    assert planned(wide, 512, "fastest", target).schedule.algorithm == "winograd"
    assert planned((8, 16, 128, 128), 16, "fastest", target).schedule.algorithm != "winograd"
    for precision in None, "fast":
        assert planned(wide, 512, precision, target).schedule.algorithm != "winograd"


def test_on_a_cpu_it_means_fast():
    fast, fastest = (planned((1, 64, 56, 56), 64, p, "cpu", "float32").schedule for p in ("fast", "fastest"))
    assert (fastest.algorithm, fastest.tiles, fastest.cost) == ("winograd", fast.tiles, fast.cost)


def test_a_form_whose_error_would_pass_the_bound_is_not_offered():
    offered = forms("portable", convolt.conv3d, *layer((1, 16, 4, 8, 8)), padding=1)[2]
    assert "dhw" not in offered and "hw" in offered


def test_the_filter_is_transformed_once_when_bound():
    program = planned((1, 512, 8, 96, 96), 512, "fastest")
    once, _ = hoist(program.schedule.steps, [program.problem.w.buffer])
    assert [step.kernel.__name__ for step in once] == ["winograd_filter_norm", "winograd_filter"]


def test_binding_may_tip_the_choice():
    """With few pixels, the filter's transform costs more than it saves in one call."""
    x, w = Spec((1, 1280, 64, 64), "float16", channels_last=True), np.zeros((1280, 3, 3, 1280), "float16")
    with convolt.options(precision="fastest"):
        plan = convolt.plan(convolt.conv2d, x, host.spec(w := w.transpose(0, 3, 1, 2)), padding=1, target="sm_90")
    assert (plan.algorithm, plan.bind(w).algorithm) == ("pipeline", "winograd")


@pytest.mark.parametrize("outer", [(), (90,), (8, 90)], ids=["1-D", "2-D", "3-D"])
def test_a_new_size_gets_the_plan_of_a_fresh_search(outer, monkeypatch):
    def launches(width):
        schedule = planned((2, 2048, *outer, width + 20_000 * (not outer)), 2048, "fastest").schedule
        assert schedule.algorithm == "winograd"
        return [(str(step), [n for n in step.flat.passed if isinstance(n, int)]) for step in schedule.steps]

    widths = range(201, 211)
    replayed = list(map(launches, widths))
    monkeypatch.setattr(sizes._recordings, "replay", lambda *_: (None, None))
    monkeypatch.setattr(sizes._recordings, "record", lambda *_: None)
    assert replayed == list(map(launches, widths))


def test_the_kernels_compile_with_vector_accesses():
    """The interpreter accepts more than the compiler does."""
    schedules = forms("portable", convolt.conv3d, *layer((1, 16, 6, 10, 14)))[2]
    for step in (*schedules["w"].steps, schedules["dhw"].steps[1]):
        if step.kernel.__name__ in ("winograd_input", "winograd_output"):
            assert (
                "st.global.v2.b32" in compiler.compiled(step, 80).ptx
                and "ld.global.b16" not in compiler.compiled(step, 80).ptx
            )
        elif step.kernel.__name__.startswith("winograd"):
            assert compiler.compiled(step, 80).cubin


def test_the_checks_pass_it_and_still_catch_a_wrong_tile():
    program, arrays, schedules = forms("portable", convolt.conv2d, *layer((1, 16, 10, 10), dtype="float32"), padding=1)
    program.adopt(schedules["w"])
    spot_check.verify(program)
    got, exact = run("portable", program, arrays), reference.evaluate(program.call, arrays)
    tolerances = reference.tolerances(program.call, arrays, "float32", "fastest")
    guarded.compare(got, exact, tolerances)
    got[0][0, 0, :4, :4] *= 0.8
    with pytest.raises(guarded.WrongResult):
        guarded.compare(got, exact, tolerances)


@pytest.mark.parametrize("frozen", [False, True])
def test_in_a_fused_graph(compiled, frozen):
    """The gate is an expression in the output transform, and the skip is kept."""
    net = Net(lambda net, x: (y := net.conv(x) + x, torch.sin(y) * y), conv=torch.nn.Conv1d(16, 16, 3, padding=1))
    options = {"precision": "fastest", "algorithm": "winograd", "frozen": frozen}
    assert_fuses_alike(net, (2, 16, 21), backward=not frozen, tolerance=5e-3, **options)
    assert [type(pack.gather) for pack in compiled[0]._packs] == [FilterTransform] * frozen


@pytest.fixture
def launched(monkeypatch):
    """Lists the launches of all graphs so far."""
    seen, load = [], Executable.__init__
    monkeypatch.setattr(
        Executable, "__init__", lambda self, tasks, *rest: seen.extend(tasks) or load(self, tasks, *rest)
    )
    return lambda: [step for task in seen for step in task.steps]


def test_a_norm_over_channels_rides_in_the_output_transform(launched, compiled):
    channels = 24  # of a chunk of 32
    layers = {"a": torch.nn.Conv2d(16, channels, 3, padding=1), "b": torch.nn.Conv2d(channels, 8, 1)}
    net = Net(lambda net, x: net.b(F.silu(F.normalize(y := net.a(x), dim=1) * 5)) + y[:, :8], **layers)
    assert_fuses_alike(net, (2, 16, 7, 9), backward=False, tolerance=1e-2, precision="fastest", algorithm="winograd")
    norms = [s.arguments["N"] for s in launched() if s.kernel.__name__ == "winograd_output"]
    assert [norm.channels for norm in norms] == [channels]


def activated(layers):
    """A group norm and SiLU between two layers."""
    return Net(lambda net, x: net.b(F.silu(net.norm(net.a(x)))), norm=torch.nn.GroupNorm(4, 16), **layers)


@pytest.mark.parametrize(("shape", "backward"), [((2, 8, 7, 10), False), ((2, 8, 23), False), ((2, 8, 23), True)])
def test_the_pass_before_a_layer_rides_in_the_input_transform(launched, compiled, shape, backward):
    """Unless the backward pass needs its result."""
    kind = getattr(torch.nn, f"Conv{len(shape) - 2}d")
    net = activated({"a": kind(8, 16, 1), "b": kind(16, 16, 3, padding=1)})
    assert_fuses_alike(net, shape, backward=backward, tolerance=1e-2, precision="fastest", algorithm="winograd")
    first = next(step for step in launched() if step.kernel.__name__ == "winograd_input")
    assert (first.arguments["prologue"] is None) == backward


def test_a_prologue_is_a_pass_where_the_layer_is_direct(launched, compiled):
    net = activated({"a": torch.nn.Conv1d(8, 16, 1), "b": torch.nn.Conv1d(16, 8, 3, padding=1)})
    assert_fuses_alike(net, (2, 8, 23), backward=False, tolerance=3e-3, precision="fastest")
    assert any(buffer.name == "activated" for step in launched() for buffer in step.writes)


def test_the_check_before_first_use_knows_a_prologue():
    program = forms("portable", convolt.conv1d, *layer((2, 16, 21)), padding=1)[0]
    gain = View.of("gain", Spec((2, 16, 1, 1, 1)))
    right, wrong = (
        program.problem._replace(prologue=Prologue(expression_of(2, ("mul", 0, 1), (name, 2)), (gain,)))
        for name in ("sigmoid", "tanh")
    )
    steps = Planner(program.device, program.backend.ALGORITHMS, 2**20, "winograd").best(right).steps
    assert "pass_store" not in [step.kernel.__name__ for step in steps]
    fused.verify(program, right, steps)
    with pytest.raises(guarded.WrongResult):
        fused.verify(program, wrong, steps)


@pytest.mark.parametrize(("axes", "channels", "kept"), [("w", 16, False), ("dw", 72, True), ("dhw", 64, False)])
def test_a_block_normalises_the_pixels_that_it_stored(axes, channels, kept):
    """Over several blocks, with ragged tiles, and chunks of channels that are not all full."""
    conv = ConvCall.parse("conv3d", 3, False)._replace(channels_last=True)
    shapes = (4 - len(axes), 16, 9, 9, 9), (channels, 16, 3, 3, 3)
    specs = *(Spec(shape, "float16", channels_last=True) for shape in shapes), *[None] * 3
    site = SITES["portable"].program(conv, specs, FORCED)
    problem = FusedCall("rms norm and silu", conv, True, kept).resolve(specs, "fastest").problem
    planner = Planner(site.device, site.backend.ALGORITHMS, 2**30, "winograd")
    route = next(s for s in planner.candidates(problem) if "epilogue" in s.why).route
    wanted = tuple(map("dhw".index, axes))
    guide = frozenset((subject, wanted if choice in FORM_AXES else choice) for subject, choice in route)
    schedule = replace(planner, guide=guide).best(problem)
    assert schedule.tiles["axes"] == axes and schedule.steps[-1].arguments["N"]
    fused.verify(site, problem, schedule.steps)
