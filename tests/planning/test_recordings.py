"""A replay gives exactly what the function that was recorded would give, or nothing."""

import builtins
import gc
import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pytest

from convolt import ArgumentError, Spec, runtime
from convolt.backends.cuda.jit import compiler
from convolt.planning import Planner, recordings, sizes
from convolt.planning.recordings import Recordings
from convolt.problem import ConvCall, cdiv, distinct, gcd, symbols, total
from convolt.settings import Options


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class Box:
    size: int

    @cached_property
    def twice(self):
        return 2 * self.size


def boxed(n):
    box = Box(n)
    return {"box": box, n % 2: [Pair(box.twice, vars(box)), frozenset({n // 50})]}


FUNCTIONS = {
    "arithmetic": lambda n: (n + 0, 0 - n, n * 0, n * 0.0, n // 1, n / 1, -(n**2) % 7, (-2) ** n, 1 << n, n | 16),
    "decisions": lambda n: ("long" if n > 70 else min(n, 20), not n % 3, sorted([n, 50, 100 - n]), 40 in (n, 2 * n)),
    "fixing": lambda n: ("abc"[n % 3], [0] * (n // 60), {n // 40: 1}.get(1), f"{n // 30:02}", math.gcd(n % 4, 4)),
    "helpers": lambda n: (gcd(n, 8), distinct([cdiv(n, 40), 2]), total([0.1, n / 7, 0.3]), divmod(900, n + 1)),
    "rounding": lambda n: (math.ceil(n / 9), round(n / 4), abs(n - 50), n.bit_length(), isinstance(n, int)),
    "structures": boxed,
}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(sizes, "_recordings", Recordings())


def replayed(function, numbers):
    """The results that came from a recording, by number."""
    kept, found = Recordings(), {}
    for n in numbers:
        result, place = kept.replay("key", [n])
        if result is not None:
            found[n] = result
        elif kept.count(place) == sizes.WORTH_RECORDING:
            kept.record(place, [n], function)
    return found


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_is_the_function(name):
    found = replayed(FUNCTIONS[name], [n * 37 % 120 for n in range(240)])
    assert len(found) >= 20
    assert repr(found) == repr({n: FUNCTIONS[name](n) for n in found})


@pytest.mark.parametrize("function", [lambda n: (n.to_bytes(2, "little"),), lambda n: [n + i for i in range(99)]])
def test_what_cannot_be_recorded_is_left_to_the_caller(function, monkeypatch):
    monkeypatch.setattr(symbols, "MOST_LINES", 50)
    assert not replayed(function, range(10))


def test_code_that_tells_a_symbol_from_a_number_is_not_replayed():
    def function(n):
        return (n + (type(n) is int),)

    kept = Recordings()
    kept.record("key", [5], function, expected=function(5))
    assert kept.replay("key", [6])[0] is None


def test_recordings_are_bounded(monkeypatch):
    monkeypatch.setattr(recordings, "MOST_RECORDINGS", 4)
    kept = Recordings()
    for key in [key for key in range(50) for _ in range(3)] + [*range(50, 200)]:
        if kept.count(key) == 2:
            kept.record(key, [key], lambda n: (n,))
        assert len(kept._made) <= 4
        assert len(kept._misses) <= 32


LAYERS = {  # channels, weight, transposed, stride, padding, dilation, groups, output padding, mode
    "dense": (128, (128, 128, 7), False, 1, 3),
    "thin": (32, (32, 32, 11), False, 1, "causal", 3),
    "stem": (1, (64, 1, 4), False, 2, 0),
    "strided": (256, (256, 256, 3), False, 2, 0),
    "pointwise": (256, (512, 256, 1), False, 1, 0),
    "depthwise": (256, (256, 1, 7), False, 1, 3, 1, 256),
    "grouped": (128, (128, 32, 9), False, 2, 4, 1, 4),
    "reflect": (64, (64, 64, 7), False, 1, 3, 1, 1, 0, "reflect"),
    "transposed": (128, (128, 64, 16), True, 8, 4),
}


def call_of(name, length, last=False, backward=False, dtype="bfloat16", align=16):
    channels, weight, *arguments = LAYERS[name]
    call, x = ConvCall.parse(name, 1, *arguments), Spec((2, channels, length), dtype, channels_last=last, align=align)
    w, y = Spec(weight, dtype), Spec(call.geometry(x.shape, weight)[2], dtype, channels_last=last)
    if not backward:
        return call, [x, w, None, Spec(y.shape[1:2], dtype), y]
    gradients = call._replace(wanted=("input", "weight", "bias"), input_shape=x.shape, weight_shape=weight)
    return gradients, [x, w, y, None, None]


def planned_anew(call, specs, options, target):
    """From the problem itself, not from its outline, and with no recording."""
    program = runtime.Program(call, specs, options, target)
    limit = runtime.program.workspace_limit(options, program.device)
    planner = Planner(program.device, program.backend.ALGORITHMS, program.workspace_limit, options.algorithm)
    program.adopt(replace(planner, guide=sizes.guide(program.problem, planner, limit)).best(program.problem))
    return program


def everything(program):
    """All that a launch is made from. A buffer is told by its place, since it equals only itself."""
    schedule, places = program.schedule, [*program.buffers, *program.schedule.layout.offsets]
    launches = [
        (step, step.flat, compiler.variant(step, 90), [*map(places.index, step.reads + step.writes)])
        for step in schedule.steps
    ]
    facts = program.call, program.specs, program.options, program.device, program.problem, program.results
    return repr((facts, program.workspace_bytes, schedule.cost, schedule.why, schedule.layout, launches))


@pytest.fixture
def searches(monkeypatch):
    """Counts the planner's searches. It also refuses sums of floats that Python 3.12 would round otherwise."""
    count, search, add = [], Planner._search, sum

    def checked(terms, start=0):
        terms = list(terms)
        kinds = {(type(term), term.__class__) for term in terms}
        assert len(terms) < 3 or (symbols.Symbol, float) not in kinds, "use `total`"
        return add(terms, start)

    monkeypatch.setattr(builtins, "sum", checked)
    monkeypatch.setattr(Planner, "_search", lambda *arguments: count.append(1) or search(*arguments))
    return count


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_new_length_gets_the_planner_s_program_without_planning(name, backward, searches, monkeypatch):
    monkeypatch.setattr(sizes, "WORTH_RECORDING", 1)
    for last, dtype, target in (False, "bfloat16", "sm_90"), (True, "float32", "sm_90" if backward else "sm_80"):
        replays = 0
        for length in 9001, 9009, 9017, 9017, 9321:
            call, specs = call_of(name, length, last, backward, dtype)
            searches.clear()
            program = runtime.Program(call, specs, Options(), target)
            replays += not searches
            assert everything(program) == everything(planned_anew(call, specs, Options(), target))
        assert replays


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("wanted", [("output",), ("input", "weight", "bias")])
@pytest.mark.parametrize(("depth", "stride"), [((), 1), ((), 2), ((4,), 1)])
def test_images_and_videos_are_replayed_too(depth, stride, wanted, last, searches, monkeypatch):
    monkeypatch.setattr(sizes, "WORTH_RECORDING", 1)
    rank, replays = 2 + len(depth), 0
    call, w = ConvCall.parse("conv", rank, False, stride, 1), Spec((64, 64, *[3] * rank), "bfloat16")
    for size in ((400 + 32 * (i % 2), 528 + 16 * (i // 2)) for i in range(8)):
        x = Spec((2, 64, *depth, *size), "bfloat16", channels_last=last)
        dy = Spec(call.geometry(x.shape, w.shape)[2], "bfloat16", channels_last=last) if wanted[1:] else None
        request = call._replace(wanted=wanted), [x, w, dy, None, None], Options(), "sm_90"
        searches.clear()
        program = runtime.Program(*request)
        replays += not searches
        assert everything(program) == everything(planned_anew(*request))
    assert replays


@pytest.mark.parametrize("pitch", [lambda n: n, lambda n: n + 6, lambda n: 16000], ids=["dense", "cropped", "slice"])
def test_most_of_many_lengths_are_replayed(pitch, searches):
    planned = 0
    for i in range(400):
        call, specs = call_of("dense", length := 8000 + i * 1237 % 3000)
        specs[0] = Spec(specs[0].shape, "bfloat16", (128 * pitch(length), pitch(length), 1))
        searches.clear()
        program = runtime.Program(call, specs, Options(), "sm_90")
        planned += bool(searches)
        if i % 7 == 0:
            assert everything(program) == everything(planned_anew(call, specs, Options(), "sm_90"))
    assert planned < 100


def test_a_recording_serves_only_its_own_options_target_and_arrays():
    for length in range(9001, 9041, 8):
        runtime.Program(*call_of("dense", length), Options(), "sm_90")
    call, (x, *others) = usual = call_of("dense", 9041)
    for operands, options, target in (
        (usual, Options(workspace_limit=0), "sm_90"),
        (usual, Options(algorithm="implicit_gemm"), "sm_90"),
        (usual, Options(), "sm_80"),
        (call_of("dense", 9041, align=2), Options(), "sm_90"),
        (call_of("dense", 9041, last=True), Options(), "sm_90"),
        (call_of("dense", 2**24 + 1), Options(), "sm_90"),
        ((call, [Spec(x.shape, x.dtype, (128 * 9048, 9048, 1)), *others]), Options(), "sm_90"),
    ):
        got, expected = (plan(*operands, options, target) for plan in (runtime.Program, planned_anew))
        assert everything(got) == everything(expected)
    with pytest.raises(ArgumentError, match="residual has shape"):
        runtime.Program(call, [x, *call_of("dense", 9049)[1][1:]], Options(), "sm_90")


def test_no_symbol_outlives_its_recording(monkeypatch):
    """One that a cache kept would reach the next call that is planned."""

    def alive():
        gc.collect()
        return [thing for thing in gc.get_objects() if type(thing) is symbols.Symbol]

    monkeypatch.setattr(sizes, "WORTH_RECORDING", 1)
    before = alive()  # another test's traceback may hold some
    for name, backward, length in itertools.product(LAYERS, (False, True), (5001, 5009, 5017)):
        runtime.Program(*call_of(name, length, backward=backward), Options(), "sm_90")
    assert sizes._recordings._made
    assert set(map(id, alive())) <= set(map(id, before))
