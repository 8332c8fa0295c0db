"""Ways to turn one iteration space into several: to fit the adapter's limits, to share out a sum, to pack a factor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...errors import ArgumentTypeError
from ...planning import NoFit, Planner, Schedule, chain
from ...problem import Epilogue, round_up, temporary
from ...problem.iteration_space import Access, IterationSpace
from .code import TYPES, window
from .device import Adapter

MOST_STEPS = 8192  # of one thread's loops: drivers end a shader that runs long, some of them silently

Solver = Callable[[IterationSpace, Planner[Adapter]], list[Schedule]]


class TooLong(NoFit):
    """A sum is too long for one thread, and the workspace has no room for partial sums."""


def _check_types(space: IterationSpace, adapter: Adapter) -> None:
    served = list(TYPES) if adapter.float16 else ["float32"]
    for access in space.accesses[::-1]:
        if access.view.dtype not in served:
            raise ArgumentTypeError(
                f"{access.view.buffer.name} has type {access.view.dtype}, but this WebGPU adapter serves only "
                f'{" and ".join(served)}; cast with .astype("float32") or .to(torch.float32)'
            )


def _halves(space: IterationSpace, loop: int, planner: Planner[Adapter], solve: Solver) -> Schedule:
    size = space.sizes[loop]
    half = round_up(size // 2, 4 if size > 8 else 1)
    first, second = space.narrow(loop, 0, half), space.narrow(loop, half, size - half)
    if loop in space.summed:  # the second half adds to the first, which waits in float32
        sums = space.result
        if sums.view.dtype != "float32":
            sums, planner = _like_result(space, planner)
        opening = space.epilogue._replace(activation=None)
        first = first._replace(result=sums, epilogue=opening)
        second = second._replace(epilogue=space.epilogue._replace(bias=None, residual=sums.view, beta=1.0))
    parts = [fitted(part, planner, solve)[0] for part in (first, second)]
    return replace(chain(*parts, main=parts[0]), why=parts[0].why)


def _like_result(space: IterationSpace, planner: Planner[Adapter]) -> tuple[Access, Planner[Adapter]]:
    """A float32 temporary that takes the result's indices and holds only the part that the space writes."""
    view, ranges = space.result.view, space.result.ranges(space.sizes)
    order = sorted(range(len(ranges)), key=lambda axis: -abs(view.strides[axis]))
    part = temporary("sums", [high - low + 1 for low, high in ranges], "float32", order)
    whole = part.restrided(view.shape, part.strides, -sum(low * s for (low, _), s in zip(ranges, part.strides)))
    return space.beside_result(whole), planner.beside(part)


def fitted(space: IterationSpace, planner: Planner[Adapter], solve: Solver) -> list[Schedule]:
    """What `solve` proposes, once the space is halved until each array fits a binding and each sum a thread."""
    _check_types(space, planner.device)
    loops = [loop for loop, n in enumerate(space.sizes) if n > 1]
    widest = max(space.accesses, key=lambda access: window(access, space)[1])
    if window(widest, space)[1] > planner.device.binding_bytes:
        loop = max(loops, key=lambda loop: abs(widest.stride(loop)) * (space.sizes[loop] - 1))
    else:
        try:
            if space.count(space.depth) < 2**30:  # terms are counted in 32 bits
                return solve(space, planner)
        except TooLong:
            pass
        loop = max(space.depth, key=space.sizes.__getitem__)
    return [_halves(space, loop, replace(planner, exhaustive=False), solve)]


def partial_sums(space: IterationSpace, order: Sequence[int]) -> tuple[IterationSpace, IterationSpace]:
    """A space that writes partial sums, laid out in `order`, and one that adds them up in a fixed order.

    `space` has new loops, which nothing follows yet, that number the parts.
    """
    partials = space.temporary("partial sums", order)
    parts = frozenset(loop for loop in space.free if not any(index.steps[loop] for index in space.result.indices))
    sizes = tuple(1 if loop in space.summed else n for loop, n in enumerate(space.sizes))
    adding = IterationSpace(sizes, parts, (partials,), space.result, space.epilogue)
    return space._replace(result=partials, epilogue=Epilogue()), adding


def packed(space: IterationSpace, order: Sequence[int]) -> tuple[IterationSpace, IterationSpace]:
    """A space that copies the second factor into `order`, in rows of whole vectors, and `space` reading that copy."""
    first, second = space.factors
    sizes = [n if loop in order else 1 for loop, n in enumerate(space.sizes)]
    sizes[order[-1]] = round_up(sizes[order[-1]], 4)
    packing = IterationSpace(tuple(sizes), frozenset(), (second,), second)
    copy = packing.temporary(f"packed {second.view.buffer.name}", order, second.view.dtype)
    return packing._replace(result=copy), space._replace(factors=(first, copy))
