"""Runs a program in poisoned, guarded memory and compares every element with the float64 reference."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from ..arrays import numpy as host
from ..errors import Error
from ..problem import Spec, Together, View
from ..runtime import Program
from . import elements
from .tasks import Task

GUARD = 512  # bytes on each side of every array
POISON = 0xFF  # a NaN in every floating-point type
BINDING = 256  # what the address of an array on a device must be a multiple of, apart from its own misalignment

Execute = Callable[[Program, Sequence[np.ndarray], Sequence[int]], None]
"""Runs a program whose operands, results and workspace lie at these byte offsets of these blocks."""


class WrongResult(Error, AssertionError):
    """A kernel gave a wrong value, or wrote where it must not."""


class Oracle(NamedTuple):
    arrays: list[Any]
    expected: list[np.ndarray]
    tolerances: list[np.ndarray]


def _guarded(spec: Spec) -> tuple[np.ndarray, int, np.ndarray]:
    """A poisoned block, the offset of the first element, and the array of `spec` inside the block."""
    view = View.of("", spec)
    low, high = (end * view.itemsize for end in view.reach) if view.size else (0, 0)
    start = GUARD + -(low // 16) * 16 + spec.align % 16
    block, _ = host.scratch(start + high + view.itemsize + GUARD, None)
    block[:] = POISON
    return block, start, np.ndarray(spec.shape, spec.dtype, block, start, [s * view.itemsize for s in spec.strides])


def execute(program: Program, blocks: Sequence[np.ndarray], starts: Sequence[int]) -> None:
    """On a device with memory of its own, whole blocks travel there and back, guards included."""
    runner, backend = program.load(program.schedule.steps), program.backend
    if not hasattr(backend, "allocate"):
        return runner([block.ctypes.data + start for block, start in zip(blocks, starts)], 0)
    pads = [-(start - start % 16) % BINDING for start in starts]
    copies = [backend.allocate(program.device, pad + block.size) for pad, block in zip(pads, blocks)]
    for copy, pad, block in zip(copies, pads, blocks):
        copy.write(pad, block)
    runner([copy.address + pad + start for copy, pad, start in zip(copies, pads, starts)], copies[0].stream)
    for copy, pad, block in zip(copies, pads, blocks):
        np.copyto(block, copy.read(pad, block.size))


def run(
    program: Program, arrays: Sequence[Any], how: Execute = execute, updated: Collection[str] = ()
) -> list[np.ndarray]:
    """The program's results, and then the `updated` operands. Nothing but they and the stated workspace may change."""
    given = [array for array in arrays if array is not None]
    workspace = Spec((program.workspace_bytes // 2,), "float16")
    blocks, starts, inside = zip(*map(_guarded, [*filter(None, program.specs), *program.results, workspace]))
    for place, array in zip(inside, given):
        place[...] = array
    before = [block.copy() for block in blocks]
    how(program, blocks, starts)
    changed = [i for i, buffer in enumerate(program.buffers[: len(given)]) if buffer.name in updated]
    results = [place.copy() for place in (*inside[len(given) : -1], *(inside[i] for i in changed))]
    for place in inside[len(given) :]:
        place.view(f"i{place.itemsize}")[...] = -1
    for i in changed:
        inside[i][...] = given[i]
    for name, block, old in zip([b.name for b in program.buffers] + ["workspace"], blocks, before):
        if not np.array_equal(block, old):
            raise WrongResult(f"wrote to or beside {name}")
    return results


def compare(results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerances: Sequence[np.ndarray]) -> None:
    for got, want, tolerance in zip(results, expected, tolerances, strict=True):
        if got.shape != want.shape:
            raise WrongResult(f"got shape {got.shape}, expected {want.shape}")
        misfit = reference.misfit(got, want, tolerance)
        if misfit.size and misfit.max() > 1:
            at = np.unravel_index(misfit.argmax(), misfit.shape)
            raise WrongResult(
                f"{np.count_nonzero(misfit > 1)} of {misfit.size} elements are wrong; at {tuple(map(int, at))} "
                f"got {got[at]}, expected {want[at]}"
            )


def compare_norms(program: Program, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    """Long sums of random terms are also held to a normwise error and to a bias."""
    pairs = dict(zip(program.buffers[-len(results) :], zip(results, expected)))
    problem: Any = program.problem
    for part in problem.parts if isinstance(problem, Together) else [problem]:
        pair = pairs.get(part.result.buffer) if isinstance(part, elements.Part) else None
        if pair and (fault := elements.drift(part, *pair, program.options.precision or "full")):
            raise WrongResult(fault)


@lru_cache(maxsize=1)
def oracle(task: Task) -> Oracle:
    """Seeded random operands, and what must come of them. An operand that repeats its elements holds one value."""
    rng = np.random.default_rng(0)

    def drawn(spec: Spec) -> np.ndarray:
        shape = [n if stride else min(n, 1) for n, stride in zip(spec.shape, spec.strides)]
        return np.broadcast_to(np.asarray(rng.standard_normal(shape)).astype(spec.dtype), spec.shape)

    arrays = [spec and drawn(spec) for spec in task.specs]
    dtype = task.call.resolve(task.specs).results[0].dtype
    expected = reference.evaluate(task.call, arrays)
    return Oracle(arrays, expected, reference.tolerances(task.call, arrays, dtype, task.precision))


def verify(task: Task, program: Program) -> None:
    """Raises `WrongResult` unless the schedule that `program` holds for `task` is right."""
    arrays, expected, tolerances = oracle(task)
    compare(results := run(program, arrays), expected, tolerances)
    compare_norms(program, results, expected)
