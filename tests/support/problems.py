"""Seeded random problems. CONVOLT_TEST_EXAMPLES sets how many the main property test draws for each site."""

import contextlib
import math
import os
from functools import partial
from random import Random

import pytest

from convolt import ArgumentError
from convolt.autodiff import apply
from convolt.problem import ConvCall
from convolt.problem.arguments import ACTIVATIONS, PADDING_MODES

from .checking import check_chosen, random
from .sites import GPU, SITES

# Without a GPU, each new CUDA kernel takes a second or more to compile or interpret.
USUAL_EXAMPLES = {"cpu": 64, "portable": 40 if GPU else 8, "hopper": 40 if GPU else 4, "webgpu": 8}
DTYPES = ("float16", "bfloat16", "float32", "float64")
LAYOUTS = ("first", "first", "last", "last", "offset", "gaps")
PASSES = (("output",), ("output",), ("input",), ("weight",), ("input", "weight", "bias"))


def each_seed(share=1.0):
    """Parametrise a test by `site` and `seed`, with this share of the examples."""
    wanted = os.environ.get("CONVOLT_TEST_EXAMPLES")
    counts = {site: int(share * int(wanted or USUAL_EXAMPLES[name])) for name, site in SITES.items()}
    cases = [(site, seed) for site, count in counts.items() for seed in range(count)]
    return pytest.mark.parametrize(("site", "seed"), cases, ids=str)


def check_any_algorithm(site, seed, function, *args, **arguments):
    """Force one of the algorithms that serve the problem, as the planner passes most over for one so small.

    Hopper draws from its own kernels where it can: the portable site runs the others.
    """

    def choose(program):
        options, found = program.options, []
        for name in sorted({a.name for a in program.backend.ALGORITHMS if not a.wraps} - {"im2col", "col2im"}):
            program.options = options._replace(algorithm=name)
            with contextlib.suppress(ArgumentError):
                found += [schedule for schedule in program.candidates()[:1] if schedule.algorithm == name]
        if site.name == "hopper":
            found = [s for s in found if any(step.kernel.is_gluon() for step in s.steps)] or found
        return [Random(seed).choice(found or [program.schedule])]

    return check_chosen(site, choose, function, *args, **arguments)[0]


def dtypes(site):
    return {"webgpu": ("float16", "float32"), "hopper": DTYPES[:3]}.get(site.name, DTYPES)


def passes(call, *arrays):
    """Any pass of any convolution, some of which only autodiff asks for."""
    return apply(call, arrays)


def _padding(rng, rank):
    return rng.choice(
        [
            rng.choice(["same", "same", "valid", "causal"]),
            rng.randint(0, 2),
            [rng.randint(0, 3) for _ in range(rank)],
            [(rng.randint(0, 3), rng.randint(0, 3)) for _ in range(rank)],
        ]
    )


def _geometry(rng, large, fixed):
    """A valid call, and the shapes of its input, weight and output."""
    while True:
        rank, transposed = rng.randint(1, 3), rng.random() < 0.3 and "padding_mode" not in fixed
        widths = [1, 2, 3, 5, 8, 16, 24, 32] + [32, 40, 64, 64, 96, 128, 136] * large
        groups, c, k = rng.choice(
            [
                *[(1, rng.choice(widths), rng.choice(widths))] * 3,
                (rng.randint(2, 4), rng.choice(widths[:6]), rng.choice(widths[:6])),
                (rng.choice(widths[1:]), 1, rng.choice([1, 1, 2])),
            ]
        )
        taps = [rng.choice([1, 2, 3, 3, 3, 4, 5, 7][: 10 - 2 * rank]) for _ in range(rank)]
        stride, dilation = ([rng.choice([1, 1, 1, 2, 2, 3][:n]) for _ in range(rank)] for n in (6, 4))
        arguments = {"stride": stride, "padding": _padding(rng, rank), "dilation": dilation, "groups": groups}
        kind = rng.choice(["any", "any", "plain", "patch"])
        if kind == "plain":
            arguments |= {"stride": 1, "padding": "same", "dilation": 1}
        elif kind == "patch" and "padding_mode" not in fixed:
            arguments |= {"stride": taps, "padding": 0, "dilation": 1}
        if transposed:
            arguments["output_padding"] = [rng.randrange(max(s, d)) for s, d in zip(stride, dilation)]
        else:
            arguments["padding_mode"] = rng.choice(["zeros"] * 8 + [*PADDING_MODES])
        longest = ([40, 12, 6], [400, 40, 16])[large][rank - 1]
        sizes = [rng.choice([rng.randint(1, longest), 8 * rng.randint(1, -(-longest // 8))]) for _ in range(rank)]
        batch = rng.choice([[], [1], [2], [2], [3]])
        input, weight = (*batch, groups * c, *sizes), (groups * c, k, *taps) if transposed else (groups * k, c, *taps)
        call = ConvCall.parse("conv", rank, transposed, **arguments | fixed)
        try:
            output = call.geometry(input, weight)[2]
        except ArgumentError:
            continue
        if math.prod(input if transposed else output) * math.prod(weight[1:]) < (3e8 if large else 3e5):
            return call, input, weight, output


def convolution(site, seed, wanted=None, dtype=None, **fixed):
    """A function and its arrays (input, weight, grad_output, bias, residual). `fixed` pins arguments."""
    rng = Random(f"{site} {seed} {wanted} {fixed}")
    large = GPU and site.backend == "cuda" and seed % 2
    call, input, weight, output = _geometry(rng, large, fixed)
    wanted, dtype = wanted or rng.choice(PASSES), dtype or rng.choice(dtypes(site))
    usual = rng.choice(LAYOUTS[:4])

    def array(shape, needed=True):
        layout = usual if rng.random() < 0.7 else rng.choice(LAYOUTS)
        return random(shape, dtype, layout, rng.getrandbits(32)) if needed else None

    if wanted == ("output",):
        if "activation" not in fixed and rng.random() < 0.4:
            activation = rng.choice([*ACTIVATIONS, ("leaky_relu", -1.5)])
            call = call._replace(activation=ConvCall.parse("conv", 1, False, activation=activation).activation)
        residual = [n if rng.random() < 0.9 else 1 for n in output]
        extras = None, array((output[-call.rank - 1],), rng.random() < 0.6), array(residual, rng.random() < 0.3)
    else:
        extras = array(output), None, None
    arrays = array(input, wanted != ("input",)), array(weight, wanted != ("weight",)), *extras
    return partial(passes, call._replace(wanted=wanted, input_shape=input, weight_shape=weight)), *arrays
