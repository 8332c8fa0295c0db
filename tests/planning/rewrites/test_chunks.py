"""Keeping to a workspace limit by cutting the problem."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
from support import SITES, random
from support.checking import check_chosen
from support.problems import convolution, each_seed, passes

import convolt
from convolt import Spec
from convolt.planning import Algorithm, Planner, chain
from convolt.planning.rewrites.chunks import CHUNKS
from convolt.planning.rewrites.pieces import MOST_STEPS, count, halvings, joined, pieces
from convolt.problem import Conv, ConvCall, Gather, Gemm, temporary

VIDEO = Spec((1, 256, 67, 258, 258), "bfloat16"), Spec((256, 256, 3, 3, 3), "bfloat16")


def check_schedule(site, make, function, *args, **arguments):
    """Check the schedule `make(problem, planner)`."""

    def choose(program):
        return [make(program.problem, Planner(program.device, program.backend.ALGORITHMS, 2**30))]

    return check_chosen(site, choose, function, *args, **arguments)[0]


@each_seed(1 / 4)
def test_the_pieces_of_a_convolution_make_the_whole(site, seed):
    def in_pieces(problem, planner):
        most = 24 if site.name == "cpu" else 3
        shapes = [shape for shape in halvings(problem) if count(problem, shape) <= most]
        shape = Random(seed).choice(shapes[1:] or shapes)
        return joined(pieces(problem, shape), planner, lambda part, room: room.best(part))

    wanted = ["output", "input", "weight"][seed % 3]
    check_schedule(site, in_pieces, *convolution(site, seed, (wanted,), padding_mode="zeros"))


def within_limit(limit, problem, planner):
    """Solve with one algorithm only, which copies the larger operand first."""

    def copying(part, room):
        name = "a" if isinstance(part, Gemm) else "y" if part.role == "dgrad" else "x"
        copy = temporary("copy", getattr(part, name).shape, part.dtype)
        rest = replace(room.beside(copy), algorithms=planner.algorithms).without("chunks")
        main = rest.best(part._replace(**{name: copy}))
        yield chain(rest.best(Gather.copy(getattr(part, name), copy)), main, main=main)

    gathers = [a for a in planner.algorithms if issubclass(Gather, a.serves)]
    return Planner(planner.device, [*gathers, Algorithm("copying", (Conv, Gemm), copying), CHUNKS], limit).best(problem)


@pytest.mark.parametrize("wanted", ["output", "input", "weight"])
def test_a_convolution_is_cut_until_its_temporaries_fit(wanted):
    x, w, dy = random((2, 4, 30, 20), "bfloat16"), random((4, 4, 3, 3), "bfloat16"), random((2, 4, 30, 20), "bfloat16")
    call = ConvCall.parse("conv2d", 2, False, padding=1)._replace(wanted=(wanted,))
    arrays = x, w, None if wanted == "output" else dy, None, None
    schedule = check_schedule(SITES["cpu"], partial(within_limit, 4000), partial(passes, call), *arrays)
    assert schedule.algorithm == "copying" and "chunks" in schedule.why and schedule.workspace <= 4000


@pytest.mark.parametrize("shape", [(4, 20, 30), (100, 30), (3, 2000)])
def test_a_gemm_is_cut_along_its_batch_rows_or_sum(shape):
    a, b, bias = random(shape), random((shape[-1], 5)), random((5,))
    schedule = check_schedule(
        SITES["cpu"], partial(within_limit, 4000), convolt.gemm, a, b, bias=bias, activation="gelu"
    )
    assert "chunks" in schedule.why and schedule.workspace <= 4000


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize("limit", [0, 64 << 20])
def test_a_video_tile_keeps_to_the_limit(target, limit):
    with convolt.options(workspace_limit=limit):
        plan = convolt.plan(convolt.conv3d, *VIDEO, padding=1, target=target)
    assert plan.workspace_bytes <= limit and len(plan.program.schedule.steps) <= MOST_STEPS


def test_im2col_never_holds_the_whole_column_matrix():
    with convolt.options(algorithm="im2col", workspace_limit=2**50):
        assert convolt.plan(convolt.conv3d, *VIDEO, padding=1).workspace_bytes < VIDEO[0].nbytes // 2


def test_chunks_bring_a_faster_kernel_within_the_limit():
    roomy = convolt.plan(convolt.conv3d, *VIDEO, padding=1, target="sm_90")
    with convolt.options(workspace_limit=64 << 20):
        cramped = convolt.plan(convolt.conv3d, *VIDEO, padding=1, target="sm_90")
    assert cramped.workspace_bytes <= 64 << 20 < roomy.workspace_bytes and cramped.algorithm == roomy.algorithm


def test_the_workspace_that_a_plan_states_is_enough_to_get_it_again():
    def planned(**options):
        with convolt.options(algorithm="im2col", **options):
            return convolt.plan(convolt.conv1d, Spec((1, 16, 66)), Spec((8, 16, 3)))

    assert str(planned(workspace_limit=planned().workspace_bytes)) == str(planned())


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize("wanted", ["output", "input", "weight"])
def test_padding_modes_need_no_padded_copy(target, wanted):
    x, w = (Spec(shape, "bfloat16", channels_last=True) for shape in [(2, 64, 512, 512), (64, 64, 3, 3)])
    call = ConvCall.parse("conv2d", 2, False, padding=1, padding_mode="reflect")._replace(wanted=(wanted,))
    plan = convolt.plan(partial(passes, call), x, w, None if wanted == "output" else x, None, None, target=target)
    assert plan.workspace_bytes < x.nbytes // 2
