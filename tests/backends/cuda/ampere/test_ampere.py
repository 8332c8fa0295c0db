"""The mma.sync kernels, each mechanism by name, within 99 KiB and on few multiprocessors."""

import subprocess

import numpy as np
import pytest
from support import SITES, random, statistics
from support.checking import check_chosen
from support.hopper import MULTIPROCESSORS, on_a_gpu, run_with_pieces
from triton import knobs

import convolt
from convolt import ArgumentError, Spec, grad, reference
from convolt.arrays import numpy as host
from convolt.backends.cuda.common import accumulation
from convolt.backends.cuda.device import described, restricted, restriction
from convolt.backends.cuda.jit.compiler import compiled
from convolt.plans import request
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import guarded

SMALL = described("sm_86")


def main_launch(schedule):
    return next(step for step in schedule.steps if step.kernel.__name__.startswith("mma_"))


def mechanisms(schedule):
    store, names = main_launch(schedule).arguments["C"].store, [step.kernel.__name__ for step in schedule.steps]
    return schedule.tiles | {
        "store": ("staged" if store.staged else "direct") + " m-major" * store.m_major,
        "split": schedule.tiles["splits"] > 1,
        "repaired": "recompute" in names,
        "folded": "phases become channels" in schedule.why,
        "unfolded": "along w become channels" in schedule.why,
        "phases": "side by side" in schedule.why,
    }


def using(wanted, program):
    """The cheapest schedule whose `mechanisms` include those `wanted`."""
    program.device = program.device._replace(multiprocessors=MULTIPROCESSORS, shared_bytes=SMALL.shared_bytes)
    offered = (s for s in program.candidates(exhaustive=True) if s.algorithm == "mma_sync")
    return next(s for s in offered if wanted.items() <= mechanisms(s).items())


def check_using(wanted, function, *args, **arguments):
    with convolt.options(algorithm="mma_sync"):
        check_chosen(SITES["portable"], lambda program: [using(wanted, program)], function, *args, **arguments)


def last(*shape, dtype="bfloat16"):
    return random(shape, dtype, "last")


def convolve(x, w, transposed=False, **arguments):
    function = getattr(convolt, f"conv{'_transpose' * transposed}{len(x.shape) - 2}d")
    return function(x, w, **arguments)


FORWARD = {
    "several tiles a block": ({"warps": "2x2", "depth": 32, "split": False}, (3, 40, 9, 43), (72, 40, 3, 3), {}),
    "shared padding": ({"warps": "4x1", "depth": 16}, (5, 16, 7, 7), (24, 16, 3, 3), {"padding": 1}),
    "skipped planes": ({"march": "h", "split": False}, (1, 16, 1, 5, 70), (16, 16, 3, 3, 1), {"padding": (2, 1, 0)}),
    "strided halo": ({"halo": True}, (2, 32, 11, 21), (16, 32, 3, 3), {"stride": 2, "padding": 1}),
    "dilated, no halo": ({"halo": False}, (1, 16, 19, 13), (16, 16, 3, 2), {"dilation": (3, 4), "padding": 2}),
    "one axis": ({"march": "w"}, (2, 24, 300), (16, 24, 7), {"dilation": 3, "padding": 9}),
    "few channels": ({"depth": 8, "store": "direct"}, (2, 3, 9, 20), (3, 3, 3, 3), {}),
    "unfolded": ({"unfolded": True}, (2, 3, 9, 20), (24, 3, 2, 3), {"padding": 2, "stride": (1, 2), "dilation": 2}),
    "1x1": ({"depth": 64, "warps": "2x4", "split": False}, (2, 136, 9, 20), (136, 136, 1, 1), {}),
    "groups": ({}, (2, 36, 6, 9), (48, 12, 3, 3), {"groups": 3}),
    "split": ({"split": True}, (1, 200, 4, 6), (16, 200, 2, 2), {}),
    "phases": ({"phases": True}, (2, 16, 5, 9), (16, 24, 4, 4), {"transposed": True, "stride": 2, "padding": 1}),
}


@pytest.mark.parametrize(("wanted", "x", "w", "arguments"), FORWARD.values(), ids=FORWARD)
def test_forward(wanted, x, w, arguments):
    check_using(wanted, convolve, last(*x), last(*w), **arguments)


@pytest.mark.parametrize(("layout", "store"), [("first", "staged m-major"), ("last", "staged")])
def test_bias_residual_and_activation_in_either_layout(layout, store):
    x, w, residual = (random(s, "float16", layout) for s in ((2, 16, 6, 24), (40, 16, 3, 3), (2, 40, 6, 24)))
    wanted, bias = {"store": store, "warps": "2x2"}, random((40,), "float16")
    check_using(wanted, convolt.conv2d, x, w, bias, padding=1, residual=residual, activation="relu")


WGRAD = {
    "whole": (
        {"store": "staged", "rows": 64, "columns": 32},
        (2, 72, 4, 9),
        (72, 72, 3, 3),
        (2, 72, 4, 9),
        {"padding": 1},
    ),
    "strands by warp": ({"split": True, "rows": 16}, (2, 16, 3, 9, 21), (16, 16, 2, 3, 3), (2, 16, 2, 7, 19), {}),
    "strided": ({"halo": True}, (2, 32, 9, 21), (32, 32, 3, 3), (2, 32, 4, 10), {"stride": 2}),
    "dilated groups": (
        {"halo": False},
        (1, 32, 12, 9),
        (48, 16, 3, 2),
        (1, 48, 8, 6),
        {"dilation": (2, 3), "groups": 2},
    ),
    "two warpgroups": ({"rows": 64, "columns": 64, "warp": "32x16"}, (3, 64, 8, 9), (64, 64, 3, 3), (3, 64, 6, 7), {}),
    "unfolded": ({"unfolded": True}, (2, 1, 9, 20), (24, 1, 3, 3), (2, 24, 9, 20), {"padding": 1}),
    "stem": ({"folded": True}, (2, 3, 17, 17), (24, 3, 5, 5), (2, 24, 7, 7), {"stride": 2}),
}


@pytest.mark.parametrize(("wanted", "x", "w", "dy", "arguments"), WGRAD.values(), ids=WGRAD)
def test_weight_gradient(wanted, x, w, dy, arguments):
    check_using(wanted, getattr(grad, f"conv{len(x) - 2}d_weight"), last(*x), w, last(*dy), **arguments)


def test_an_infinity_stays_in_its_windows_where_a_stem_has_taps_of_zero():
    x = last(1, 3, 14, 15)
    x[0, 1, 5, 7] = np.inf
    check_using({"folded": True, "repaired": True}, convolt.conv2d, x, last(16, 3, 3, 3), stride=2)


@pytest.mark.parametrize(("k", "rows"), [(16, 5), (3, 8)], ids=["ragged strands", "dy has the halo"])
def test_an_infinity_reaches_only_the_taps_that_meet_it(k, rows):
    x = last(1, 16, rows + 2, 12)
    x[0, 3, -1, -1] = np.inf
    check_using({"repaired": True}, grad.conv2d_weight, x, (k, 16, 3, 3), last(1, k, rows, 10))


STATISTICS = {
    "blocks keep their columns": ({"warps": "2x2", "columns": 32}, (3, 16, 9, 21), (56, 16, 3, 3), True, {}),
    "ragged samples": (
        {"warps": "4x1", "patch": "6x64", "columns": 32},
        *((3, 16, 11, 43), (24, 16, 3, 3), False, {"padding": 1}),
    ),
    "two warpgroups": ({"warps": "2x4"}, (2, 16, 5, 9), (128, 16, 1, 3), False, {}),
    "phases": ({"phases": True}, (2, 16, 8, 8), (16, 24, 2, 2), False, {"transposed": True, "stride": 2}),
}


def taking_statistics(wanted, x, w, pooled, arguments):
    call, arrays = statistics.call_of(2, pooled, **arguments), [last(*x), last(*w), None, None, None]
    program = SITES["portable"].program(call, [a if a is None else host.spec(a) for a in arrays], Options())
    program.adopt(using(wanted, program))
    return call, arrays, program


@pytest.mark.parametrize(("wanted", "x", "w", "pooled", "arguments"), STATISTICS.values(), ids=STATISTICS)
def test_statistics_are_those_of_the_stored_values(wanted, x, w, pooled, arguments):
    call, arrays, program = taking_statistics(wanted, x, w, pooled, arguments)
    results, pieces = run_with_pieces(program, arrays)
    tolerances = reference.tolerances(call.conv, arrays, "bfloat16", "full")
    guarded.compare(results, reference.evaluate(call.conv, arrays), tolerances)
    statistics.check(*results, pieces, pooled)


def test_statistics_give_ptxas_no_row_predicates_to_mix_up(tmp_path):
    """The emulator runs PTX, so it cannot see the fault that `statistics_kernel._if_present` describes."""
    *_, program = taking_statistics(*STATISTICS["ragged samples"])
    (cubin := tmp_path / "kernel.cubin").write_bytes(compiled(main_launch(program.schedule), 86).cubin)
    sass = subprocess.check_output([knobs.nvidia.nvdisasm.path, cubin], text=True)
    assert "HMMA" in sass and "R2P" not in sass


def planned(target, function, *args, **arguments):
    return Program(*request(function, *args, **arguments), Options(), target).schedule


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_dense_layers_get_these_kernels_by_default(target):
    x, w = (Spec(s, "bfloat16", channels_last=True) for s in ((2, 32, 64, 64, 64), (32, 32, 3, 3, 3)))
    gpu, passes = described(target), [(convolt.conv3d, x, w), (grad.conv3d_weight, x, w.shape, x)]
    for arguments in *passes, (grad.conv3d_input, x.shape, w, x):
        assert main_launch(planned(target, *arguments, padding=1)).shared <= gpu.shared_bytes
    if target == "sm_120":  # the others share sm_80's code, which the tests above run
        for arguments in passes:
            assert "ldmatrix" in compiled(main_launch(planned(target, *arguments, padding=1)), gpu.sm).ptx


def test_no_accumulator_takes_more_than_one_run():
    x, w = Spec((2**9, 64, 256, 256), "float16", channels_last=True), (64, 64, 3, 3)
    launch = main_launch(planned("sm_86", grad.conv2d_weight, x, w, x, padding=1))
    assert launch.arguments["scheduler"].split_k.k_blocks * launch.arguments["C"].x.length <= accumulation.LONGEST_RUN
    x, w = (Spec(s, "float16", channels_last=True) for s in ((1, 2**14, 128, 128), (64, 2**14, 3, 3)))
    with convolt.options(algorithm="mma_sync"):
        splits = convolt.plan(convolt.conv2d, x, w, target="sm_86").tiles["splits"]
    assert 9 * 2**14 / 16 / splits <= accumulation.LONGEST_RUN


def test_a_restricted_h100_assembles_older_ptx_under_names_of_its_own(monkeypatch):
    x, w = (Spec(s, "float16", channels_last=True) for s in ((8, 16, 64, 64), (16, 16, 3, 3)))
    launch = main_launch(planned("sm_86", convolt.conv2d, x, w))
    monkeypatch.delenv("CONVOLT_RESTRICT", raising=False)
    usual = compiled(launch, 86)
    monkeypatch.setenv("CONVOLT_RESTRICT", " SM_86")
    gpu = restricted(described("sm_90"), restriction())
    assert (gpu.sm, gpu.shared_bytes, gpu.multiprocessors) == (86, 99 * 1024, 132)
    binary = compiled(launch, 86)
    assert ".target sm_86" in binary.ptx and binary.ptx == usual.ptx and binary.cubin != usual.cubin
    with pytest.raises(ArgumentError, match="is for an sm_90 GPU"):
        restricted(described("sm_89"), SMALL)
    monkeypatch.setenv("CONVOLT_RESTRICT", "sm_120")
    with pytest.raises(ArgumentError, match="must be one of sm_80"):
        restriction()


@on_a_gpu
@pytest.mark.parametrize("weight", [False, True])
def test_tiles_across_the_whole_gpu(weight):
    x, w = last(4, 64, 56, 56), last(64, 64, 3, 3)

    def choose(program):
        program.device = program.device._replace(shared_bytes=SMALL.shared_bytes)
        return list({main_launch(s).arguments["C"]: s for s in program.candidates(exhaustive=True)}.values())[:40:4]

    with convolt.options(algorithm="mma_sync"):
        arguments = (grad.conv2d_weight, x, w.shape, x) if weight else (convolt.conv2d, x, w)
        check_chosen(SITES["portable"], choose, *arguments, padding=1)
