"""Seeded layers with negative padding and a padding mode for each axis."""

from functools import partial
from random import Random

import convolt
from convolt.problem import ConvCall
from convolt.problem.arguments import PADDING_MODES

from .checking import random
from .problems import passes


def layer(seed, transposed=False, modes=PADDING_MODES, least=-4):
    """Arguments, their call, and the shapes of the input, the weight and the output."""
    rng = Random(seed)
    rank = rng.randint(1, 3)
    while True:
        arguments = {
            "stride": [rng.choice([1, 1, 2, 3]) for _ in range(rank)],
            "dilation": [rng.choice([1, 1, 2]) for _ in range(rank)],
            "padding": [(rng.randint(least, 5 - rank), rng.randint(least, 5 - rank)) for _ in range(rank)],
            "groups": rng.choice([1, 2, 8]),
        }
        if not transposed:
            arguments["padding_mode"] = [rng.choice(modes) for _ in range(rank)]
        input = (2, 8, *(rng.randint(1, 9) for _ in range(rank)))
        weight = (8, 8 // arguments["groups"], *(rng.randint(1, 3) for _ in range(rank)))
        try:
            call = ConvCall.parse("conv", rank, transposed, **arguments)
            return arguments, call, input, weight, call.geometry(input, weight)[2]
        except convolt.ArgumentError:
            continue


def one_pass(call, input, weight, output, wanted, dtype, layout):
    x, w, dy = (random(shape, dtype, layout) for shape in (input, weight, output))
    call = call._replace(wanted=wanted, input_shape=input, weight_shape=weight)
    if wanted == ("output",):
        relu = ConvCall.parse("conv", 1, False, activation="relu").activation
        return partial(passes, call._replace(activation=relu)), x, w, None, random(output[1:2], dtype), dy
    return partial(passes, call), x, w, dy, None, None
