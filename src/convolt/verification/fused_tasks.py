"""Seeded passes to check, alone and after a convolution, of the kinds that fused networks have."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from random import Random
from typing import Any, NamedTuple

from ..problem import ConvCall, Operands, Spec, View
from ..problem.calls import Resolved
from ..problem.expression import Expression, Op
from ..problem.passes import ConvPass, Moments, Pass, Running, Sums
from .tasks import Task, convolution

SHARE = 6  # one of these for this many other tasks
TYPES = ("float16", "bfloat16", "float32")

# A formula is a step's name and its inputs. Its leaves are constants, ready-made steps and these operands.
X, SCALE, SHIFT, OTHER = "x", "scale", "shift", "other"
AFFINE = "add", ("mul", X, SCALE), SHIFT
MASKED = "where", ("gt", OTHER, 0.0), X, ("mul", X, 0.125)
NORMALISED = "mul", AFFINE, ("rsqrt", ("channel_sum", ("mul", X, X)))
ROW, COLUMN = Op("coordinate", (), -2), Op("coordinate", (), -1)


def _taken(down: int, across: int) -> tuple:
    return Op("take", (), (X, (-2, -1), "0.0")), ("add", ROW, down), ("add", COLUMN, across)


class Recipe(NamedTuple):
    """What a pass stores, and what it takes the moments or the sums of; "stored" stands for the first, as rounded."""

    stored: Any = None
    moments: Any = None
    sums: tuple[Any, ...] = ()
    wanted: str = "output"
    alone: bool = False


RECIPES = {
    "statistics": Recipe(moments=X),
    "activation": Recipe(("add", ("mul", AFFINE, ("sigmoid", AFFINE)), OTHER)),
    "norm gradient": Recipe(MASKED, sums=("stored", ("mul", "stored", OTHER)), wanted="input"),
    "snake and statistics": Recipe(("add", X, ("div", ("sin", ("mul", X, SCALE)), SCALE)), moments="stored"),
    "sums": Recipe(sums=(MASKED, ("mul", MASKED, ("tanh", OTHER))), wanted="input"),
    "rms norm": Recipe(NORMALISED, alone=True),
    "rms norm and silu": Recipe(("mul", NORMALISED, ("sigmoid", NORMALISED))),
    "pooling": Recipe(("maximum", _taken(0, -1), ("maximum", _taken(1, 0), _taken(0, 1))), "stored", alone=True),
}


def _expression(recipe: Recipe, dtype: str) -> tuple[Expression, list[str]]:
    """And the names of its operands."""
    ops: dict[Op, int] = {}
    names: dict[str, int] = {}

    def step(formula: Any) -> int:
        match formula:
            case "stored":
                return step((Op("round", (), dtype), recipe.stored))
            case str():
                op = Op("operand", (), names.setdefault(formula, len(names)))
            case int() | float():
                op = Op("constant", (), repr(formula))
            case Op():
                op = formula
            case (Op("take", _, (name, *rest)), *inputs):
                op = Op("take", tuple(map(step, inputs)), (names.setdefault(name, len(names)), *rest))
            case (head, *inputs):
                op = (head if isinstance(head, Op) else Op(head))._replace(inputs=tuple(map(step, inputs)))
        return ops.setdefault(op, len(ops))

    results = tuple(map(step, filter(None, (recipe.stored and "stored", recipe.moments, *recipe.sums))))
    return Expression(tuple(ops), results), list(names)


class FusedCall(NamedTuple):
    """A recipe's pass over the result of `conv`. Its tables are `pooled` over the batch, or of groups in a sample."""

    name: str
    conv: ConvCall
    pooled: bool
    kept: bool

    @property
    def operands(self) -> tuple[str, ...]:
        return self.conv.operands

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        resolved, recipe = self.conv.resolve(specs, precision), RECIPES[self.name]
        conv: Any = resolved.problem
        x, (batch, channels) = conv.result, conv.result.shape[:2]
        rows, width = (1, 1) if self.pooled else (batch, math.gcd(channels, 4))

        def array(name: str, *shape: int) -> View:
            return View.of(name, Spec(shape) if shape else Spec(x.shape, x.dtype, x.strides))

        operands = {X: x, OTHER: array(OTHER)} | {name: array(name, 1, channels, 1, 1, 1) for name in (SCALE, SHIFT)}
        outputs: list[Any] = [array("stored")] if recipe.stored else []
        if recipe.moments:
            running = Running(array("running mean", channels), array("running variance", channels), 0.25)
            tables = array("mean", rows, channels), array("rstd", rows, channels)
            outputs.append(Moments(*tables, width, 1e-5, running if self.pooled else None))
        weight = None if self.pooled else array("weight of sums", 1, channels)
        outputs += (Sums(array(f"sums {i}", rows, channels), width, weight) for i in range(len(recipe.sums)))
        expression, names = _expression(recipe, x.dtype)
        after = Pass(x.shape, expression, tuple(map(operands.__getitem__, names)), tuple(outputs))
        kept = self.kept or not (recipe.stored or recipe.sums)
        return resolved._replace(problem=after if recipe.alone else ConvPass(conv, after, kept))


def seeded(count: int, dtypes: Sequence[str], seed: int = 0) -> Iterator[Task]:
    """Every recipe in turn, to go with `count` other tasks, after layers drawn at random."""
    rng, served = Random(seed), [dtype for dtype in dtypes if dtype in TYPES]
    for name in islice(cycle(RECIPES), count // SHARE if served else 0):
        dtype = rng.choice(served + [dtype for dtype in served if dtype == "bfloat16"])
        call: Any = None
        while not (call and call.wanted == (RECIPES[name].wanted,) and call.channels_last):
            call, specs = convolution(rng.choice(("dense", "narrow", "narrow", "pointwise")), rng, dtype)
        yield Task(FusedCall(name, call, rng.random() < 0.5, rng.random() < 0.5), tuple(specs))
