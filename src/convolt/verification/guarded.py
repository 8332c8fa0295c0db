"""Runs a program in poisoned, guarded memory and compares every element with the float64 reference."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from ..backends import Runner
from ..problem import Spec, parts_of
from ..runtime import Program
from . import elements
from .buffers import Filled, GuardedBuffer, WrongResult, run_guarded
from .tasks import Task


class Oracle(NamedTuple):
    arrays: list[Any]
    expected: list[np.ndarray]
    tolerances: list[np.ndarray]


def run(
    program: Program,
    arrays: Sequence[Any],
    runner: Runner | None = None,
    updated: Collection[str] = (),
    workspace: GuardedBuffer | None = None,
) -> list[np.ndarray]:
    """The program's results, and then the `updated` operands. Nothing but they and the stated workspace may change."""
    given = [array for array in arrays if array is not None]
    buffers = [Filled(program, view, array) for view, array in zip_longest(program.views, given)]
    workspace = workspace or GuardedBuffer.workspace(program, program.workspace_bytes)
    run_guarded(runner or program.load(program.schedule.steps), buffers, workspace)
    operands, results = buffers[: len(given)], buffers[len(given) :]
    results += [buffer for buffer in operands if buffer.view.buffer.name in updated]
    for buffer in operands:
        buffer.inspect(written=buffer in results)
    return [buffer.read() for buffer in results]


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
    for part in parts_of(program.problem):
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
