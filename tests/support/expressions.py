"""A convolution with an expression in its epilogue, planned for given mechanisms and compared with float64."""

from typing import NamedTuple

import numpy as np

from convolt import reference
from convolt.arrays import numpy as host
from convolt.problem import ConvCall, Spec, View
from convolt.problem.calls import lift
from convolt.problem.expression import Expression, Op
from convolt.settings import Options
from convolt.verification import guarded

from . import SITES, random
from .hopper import MULTIPROCESSORS, launches, mechanisms


def expression_of(operands, *steps, results=(-1,)):
    """The operands come first, then steps of (name, inputs...), or numbers."""
    ops = [Op("operand", (), i) for i in range(operands)]
    ops += [Op(step[0], step[1:]) if isinstance(step, tuple) else Op("constant", (), repr(step)) for step in steps]
    return Expression(tuple(ops), tuple(i % len(ops) for i in results))


class Formula(NamedTuple):
    """`varies` has, for each operand, the axes that it varies along: n, c and p for the pixels."""

    expression: Expression
    numpy: object
    varies: tuple


class ExpressionCall(NamedTuple):
    """A convolution's five operands and then the expression's. It gives the result, and the skip if it `keeps` that."""

    conv: ConvCall
    expression: Expression
    keeps: bool = True
    wrap: object = None
    name: str = "conv"

    def resolve(self, specs, precision, out):
        problem, buffers, (result,) = self.conv.resolve(specs[:5], precision, out)
        operands = [lift(View.of("operand", spec), self.conv.rank) for spec in specs[5:]]
        gapped = Spec(result.shape, result.dtype, [s if s == 1 else 2 * s for s in result.strides])
        skips = [lift(View.of("skip", gapped), self.conv.rank)] * self.keeps
        epilogue = problem.epilogue._replace(
            expression=self.expression,
            operands=tuple(view.broadcast(problem.result.shape) for view in operands),
            skip=skips[0] if skips else None,
        )
        problem = problem._replace(epilogue=epilogue)
        buffers = (*buffers[:-1], *(view.buffer for view in operands), buffers[-1], *(view.buffer for view in skips))
        return self.wrap(problem) if self.wrap else problem, buffers, (result, gapped)[: 1 + self.keeps]


def prepare(site, wanted, formula, x, w, dtype="float16", keeps=True, wrap=None, fused=False, **arguments):
    conv = ConvCall.parse("conv", len(x) - 2, arguments.pop("transposed", False), **arguments)
    conv, y = conv._replace(channels_last=True), conv.geometry(x, w)[2]
    arrays = [random(x, dtype, "last"), random(w, dtype, "last"), None]
    arrays += [random(y[1:2], dtype), random(y, dtype, "last")] if fused else [None, None]
    for seed, varies in enumerate(formula.varies):
        shape = [n if axis in varies else 1 for n, axis in zip(y, "ncppp")]
        arrays.append(random(shape, dtype if "p" in varies else "float32", "last", seed + 1))
    call = ExpressionCall(conv, formula.expression, keeps, wrap)
    program = SITES[site].program(call, [a if a is None else host.spec(a) for a in arrays], Options())
    if wanted is None:
        return program, arrays
    program.device = program.device._replace(multiprocessors=MULTIPROCESSORS)
    offered = program.candidates(exhaustive=True)
    if site == "hopper":
        program.adopt(next(s for s in offered if launches(s) and wanted.items() <= mechanisms(s).items()))
    else:
        program.adopt(next(s for s in offered if s.algorithm == wanted))
    return program, arrays


def check(program, formula, arrays, result, skip):
    """The skip is the plain convolution, and the result is the formula of the skip as stored. Gives all its results."""
    conv, dtype = program.call.conv, program.results[0].dtype
    guarded.compare([skip], reference.evaluate(conv, arrays[:5]), reference.tolerances(conv, arrays[:5], dtype, "full"))
    with np.errstate(invalid="ignore"):
        values = [array.astype("float64") for array in (skip, *arrays[5:])]
        expected = formula.numpy(*values)
    # One rounding, and float32 steps whose errors grow with the argument of a sine.
    slack = 4e-6 * (1 + abs(np.nan_to_num(values[0], posinf=0, neginf=0)))
    guarded.compare([result], expected[:1], [reference.unit(dtype) * abs(np.nan_to_num(expected[0])) + slack])
    return expected
