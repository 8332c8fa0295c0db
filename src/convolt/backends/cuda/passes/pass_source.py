"""Writes the Triton source of a pass. Sizes and strides are arguments: the text depends only on a `Form`."""

from functools import lru_cache
from typing import Any, NamedTuple

from ....problem.expression import Expression
from ..common import expression as steps
from ..common import integers
from ..jit.generated import kernel_from_source
from . import pass_kernel

SPACE = {-3: "d", -2: "h", -1: "w"}
_HEADER = f"""{steps.IMPORTS}from {integers.__name__} import divide
from {pass_kernel.__name__} import locate, store_moments, store_sums, welford


@triton.jit
"""


class Access(NamedTuple):
    """How a view is addressed. Its argument is the pointer, its strides in `vector`s, and the sizes of the axes that
    are taken by index. Coordinates are n, c, and either the flat pixel p or its d, h and w."""

    strided: str  # the coordinates that have a stride among the arguments
    contiguous: str  # the coordinate whose stride is 1, if any
    vector: int
    wide: bool  # offsets within a sample need 64 bits
    bounded: str = ""

    @property
    def coordinates(self) -> str:
        return self.strided + self.contiguous


class Form(NamedTuple):
    """All that a pass's source depends on. Operands that are numbers are None."""

    expression: Expression
    operands: tuple[Access | None, ...]
    outputs: tuple[Access | str, ...]  # or "sums" or "moments"
    block_p: int
    block_c: int
    vector_p: int
    vector_c: int
    wide: bool  # pixels are counted in 64 bits
    stages: int


def _address(name: str, access: Access, at: dict[str, str], vector_p: int) -> str:
    def coordinate(axis: str) -> str:
        return at.get(axis, axis) + (".to(tl.int64)" if access.wide and axis != "n" else "")

    terms = {axis: f"{coordinate(axis)} * ({name}[{i}] * {access.vector})" for i, axis in enumerate(access.strided, 1)}
    terms |= {axis: coordinate(axis) for axis in access.contiguous}
    start, within = terms.pop("n", "0"), " + ".join(terms.values()) or "tl.zeros((1, 1), tl.int32)"
    if access.contiguous == "w":  # rows are whole vectors, which the compiler cannot see through the divisions
        run = min(access.vector, vector_p), 1
        within = f"tl.max_contiguous(tl.multiple_of({within}, {run}), {run})"
    return f"{name}[0] + {start} + ({within})"


def _mask(access: Access) -> list[str]:
    return ["live"] * bool(set(access.coordinates) & set("pdhw")) + ["real"] * ("c" in access.coordinates)


class _Writer:
    """Steps that depend on no pixel go `before` the loop, and the others in its `body`."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.before: list[str] = []
        self.body: list[str] = []
        self.after: list[str] = []
        self.varying: set[int] = set()
        for i, op in enumerate(form.expression.ops):
            self.step(i, op)
        results = form.expression.results
        for i, (result, output) in enumerate(zip(results, form.outputs)):
            self.output(f"out{i}", f"v{result}", output)

    def step(self, i: int, op: Any) -> None:
        inputs, varies = [f"v{j}" for j in op.inputs], not self.varying.isdisjoint(op.inputs)
        if op.name in ("operand", "take"):
            operand, axes, fill = op.detail if op.name == "take" else (op.detail, (), "0.0")
            access = self.form.operands[operand]
            text = self.load(f"in{operand}", access, dict(zip(map(SPACE.get, axes), inputs)), fill)
            varies |= bool(access and "live" in _mask(access))
        elif op.name == "coordinate":
            text, varies = SPACE[op.detail], True
        elif op.name == "channel_sum":
            text = f"tl.sum(tl.where(real, {inputs[0]}, 0.0), 1, keep_dims=True)"
        elif op.name == "channel_max":
            text = f'tl.max(tl.where(real, {inputs[0]}, float("-inf")), 1, keep_dims=True)'
        else:
            text = steps.source_of(op, inputs)
        if varies:
            self.varying.add(i)
        (self.body if varies else self.before).append(f"v{i} = {text}")

    def load(self, name: str, access: Access | None, indices: dict[Any, str], fill: str) -> str:
        if access is None:
            return name
        masks = _mask(access)
        for axis, index in indices.items():
            size = f"{name}[{1 + len(access.strided) + access.bounded.index(axis)}]"
            masks.append(f"({index} >= 0) & ({index} < {size})")
        masked = f", {' & '.join(masks)}, {steps.literal(fill)}" if masks else ""
        rows = f" + tl.zeros(({self.form.block_p}, 1), tl.int32)" if indices and "live" not in masks else ""
        pointer = _address(name, access, indices, self.form.vector_p) + rows
        return f"tl.load({pointer}{masked}).to(tl.float32)"

    def output(self, name: str, value: str, output: Access | str) -> None:
        tile = f"({self.form.block_p}, {self.form.block_c})"
        zeros = f"tl.zeros({tile}, tl.float32)"
        if output == "sums":
            self.before.append(f"{name}_acc = {zeros}")
            self.body.append(f"{name}_acc += tl.where(live, {value}, 0.0)")
            self.after.append(f"store_sums({name}, {name}_acc, grid, (n, c, part), real)")
        elif output == "moments":
            self.before.append(f"{name}_state = tl.zeros(({self.form.block_p}, 1), tl.float32), {zeros}, {zeros}")
            self.body.append(f"{name}_state = welford({name}_state, {value}, live)")
            self.after.append(f"store_moments({name}, {name}_state, grid, (n, c, part), real)")
        elif isinstance(output, Access):
            # Along an axis that the result lacks, the first lane stores it.
            masks = "live" if "live" in _mask(output) else "(p == 0)", "real" if "real" in _mask(output) else "(c == 0)"
            pointer = f"tl.broadcast_to({_address(name, output, {}, self.form.vector_p)}, {tile})"
            self.body.append(f"tl.store({pointer}, tl.broadcast_to({value}, {tile}), {' & '.join(masks)})")


def _needs_space(form: Form) -> bool:
    accesses = [access for access in (*form.operands, *form.outputs) if isinstance(access, Access)]
    counted = any(op.name == "coordinate" for op in form.expression.ops)
    return counted or any(set(access.coordinates) & set("dhw") for access in accesses)


def source_of(form: Form, name: str) -> str:
    written, reduces = _Writer(form), any(isinstance(output, str) for output in form.outputs)
    parameters = [f"in{i}" for i in range(len(form.operands))] + [f"out{i}" for i in range(len(form.outputs))]
    space = ["row, w = divide(p, extent[1])", "d, h = divide(row, extent[0])"] if _needs_space(form) else []
    lines = [
        f"n, c, part = locate(grid, {form.block_c}, {not reduces}, PDL)",
        f"real = c < grid.channels * {form.vector_c}",
        f"pixels = grid.pixels * {form.vector_p}",
        f"first = part{'.to(tl.int64)' * form.wide} * grid.steps",
        *written.before,
        f"last = tl.minimum(first + grid.steps, (pixels + {form.block_p - 1}) // {form.block_p})",
        f"for step in tl.range(first, last, num_stages={form.stages}):",
        f"    p = step * {form.block_p} + tl.arange(0, {form.block_p})[:, None]",
        "    live = p < pixels",
        *(f"    {line}" for line in (*space, *written.body)),
        *written.after,
    ]
    signature = f"def {name}(grid, extent, {', '.join(parameters)}, PDL: tl.constexpr):"
    return _HEADER + "\n    ".join([signature, *lines]) + "\n"


@lru_cache(4096)
def kernel_of(form: Form) -> Any:
    kinds = sorted({output if isinstance(output, str) else "store" for output in form.outputs})
    name = "_".join(["pass", *kinds])
    return kernel_from_source(source_of(form, name), name)
