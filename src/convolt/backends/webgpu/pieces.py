"""Ways to turn one nest into several: to fit the adapter's limits, to share out a sum, and to pack a factor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...errors import ArgumentTypeError
from ...planning import NoFit, Planner, Schedule, chain
from ...problem import Epilogue, round_up, temporary
from .code import TYPES, window
from .device import Adapter
from .nest import Access, Nest

MOST_STEPS = 8192  # of one thread's loops: drivers end a shader that runs long, some of them silently

Solver = Callable[[Nest, Planner[Adapter]], list[Schedule]]


class TooLong(NoFit):
    """A sum is too long for one thread, and the workspace has no room for partial sums."""


def _check_types(nest: Nest, adapter: Adapter) -> None:
    served = list(TYPES) if adapter.float16 else ["float32"]
    for access in nest.accesses[::-1]:
        if access.view.dtype not in served:
            raise ArgumentTypeError(
                f"{access.view.buffer.name} has type {access.view.dtype}, but this WebGPU adapter serves only "
                f'{" and ".join(served)}; cast with .astype("float32") or .to(torch.float32)'
            )


def _halves(nest: Nest, loop: int, planner: Planner[Adapter], solve: Solver) -> Schedule:
    size = nest.sizes[loop]
    half = round_up(size // 2, 4 if size > 8 else 1)
    first, second = nest.narrow(loop, 0, half), nest.narrow(loop, half, size - half)
    if loop in nest.summed:  # the second half adds to the first, which waits in float32
        sums = nest.result
        if sums.view.dtype != "float32":
            sums, planner = _like_result(nest, planner)
        opening = nest.epilogue._replace(activation=None)
        first = first._replace(result=sums, epilogue=opening)
        second = second._replace(epilogue=nest.epilogue._replace(bias=None, residual=sums.view, beta=1.0))
    parts = [fitted(part, planner, solve)[0] for part in (first, second)]
    return replace(chain(*parts, main=parts[0]), why=parts[0].why)


def _like_result(nest: Nest, planner: Planner[Adapter]) -> tuple[Access, Planner[Adapter]]:
    """A float32 temporary that takes the result's indices and holds only the part that the nest writes."""
    view, ranges = nest.result.view, nest.result.ranges(nest.sizes)
    order = sorted(range(len(ranges)), key=lambda axis: -abs(view.strides[axis]))
    part = temporary("sums", [high - low + 1 for low, high in ranges], "float32", order)
    whole = part.restrided(view.shape, part.strides, -sum(low * s for (low, _), s in zip(ranges, part.strides)))
    return nest.beside_result(whole), planner.beside(part)


def fitted(nest: Nest, planner: Planner[Adapter], solve: Solver) -> list[Schedule]:
    """What `solve` proposes, once the nest is halved until each array fits a binding and each sum a thread."""
    _check_types(nest, planner.device)
    loops = [loop for loop, n in enumerate(nest.sizes) if n > 1]
    widest = max(nest.accesses, key=lambda access: window(access, nest)[1])
    if window(widest, nest)[1] > planner.device.binding_bytes:
        loop = max(loops, key=lambda loop: abs(widest.stride(loop)) * (nest.sizes[loop] - 1))
    else:
        try:
            if nest.count(nest.depth) < 2**30:
                return solve(nest, planner)
        except TooLong:
            pass
        loop = max(nest.depth, key=nest.sizes.__getitem__)
    return [_halves(nest, loop, replace(planner, exhaustive=False), solve)]


def partial_sums(nest: Nest, order: Sequence[int]) -> tuple[Nest, Nest]:
    """A nest that writes partial sums, laid out in `order`, and one that adds them up in a fixed order.

    `nest` has new loops, which nothing follows yet, that number the parts.
    """
    partials = nest.temporary("partial sums", order)
    parts = frozenset(loop for loop in nest.free if not any(index.steps[loop] for index in nest.result.indices))
    sizes = tuple(1 if loop in nest.summed else n for loop, n in enumerate(nest.sizes))
    adding = Nest(sizes, parts, (partials,), nest.result, nest.epilogue)
    return nest._replace(result=partials, epilogue=Epilogue()), adding


def packed(nest: Nest, order: Sequence[int]) -> tuple[Nest, Nest]:
    """A nest that copies the second factor into `order`, in rows of whole vectors, and `nest` reading that copy."""
    first, second = nest.factors
    sizes = [n if loop in order else 1 for loop, n in enumerate(nest.sizes)]
    sizes[order[-1]] = round_up(sizes[order[-1]], 4)
    packing = Nest(tuple(sizes), frozenset(), (second,), second)
    copy = packing.temporary(f"packed {second.view.buffer.name}", order, second.view.dtype)
    return packing._replace(result=copy), nest._replace(factors=(first, copy))
