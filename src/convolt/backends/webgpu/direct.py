"""Plans for the direct shader: the block that a thread owns, and how many threads share a sum."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from ...planning import Algorithm, NoFit, Planner, Schedule, chain
from ...problem import Conv, Gather, cdiv
from ...problem.iteration_space import CHANNEL, FILTER, GROUP, OUTS, TAPS, Access, IterationSpace, iteration_space
from .device import Adapter
from .direct_shader import THREADS, Block, write
from .dispatch import Dispatch
from .pieces import MOST_STEPS, TooLong, fitted, packed, partial_sums

MOST_SUMS = 56  # in one thread's registers
MOST_PRODUCTS = 800  # in one unrolled block
FINALISTS = 4  # blocks that are planned in full
# Instructions, counted roughly from the shader: of a loop's own step, and of finding a block's place along one loop.
STEP, LOCATING = 10, 30
FEWEST_THREADS, AMPLE_THREADS = 512, 1024  # on a compute unit: fewer take no less time, and more gain nothing
THIN = 8  # with more channels than this on both sides, tiles in workgroup memory do better


def _walk(space: IterationSpace, guide: Access) -> list[int]:
    """The loops in the order of the guide's memory, innermost first, and then those that it does not follow."""
    return sorted(space.free + space.depth, key=lambda loop: abs(guide.stride(loop)) or math.inf)


def _moves(space: IterationSpace, block: Block, access: Access) -> float:
    """The instructions that a block spends on an access, counting the cache lines that 32 neighbours spread over."""
    vector_axis, count = block.vector_axis(space, access), 1
    for axis, (index, stride) in enumerate(zip(access.indices, access.strides)):
        shifts = {index.start}
        for loop, n in block.unroll.items():
            if step := index.steps[loop]:
                shifts = {shift + i * step for shift in shifts for i in range(n)}
        count *= len({shift // 4 for shift in shifts} if axis == vector_axis else shifts) if stride else 1
    lane = next((loop for loop in block.order if block.steps(space, loop) > 1), None)
    lane = next((loop for loop, part in block.parts.items() if part == lane and not access.stride(part)), lane)
    apart = 0 if lane is None else abs(access.stride(lane)) * block.unroll.get(lane, 1)
    return count * (7 + 3 * min(max(apart, 1), 32))


def _each_step(space: IterationSpace, block: Block) -> float:
    return math.prod(block.unroll.values()) + sum(_moves(space, block, factor) for factor in space.factors) + STEP


def _work(space: IterationSpace, block: Block) -> float:
    """The instructions of all the blocks, however threads share them."""
    stores = math.prod(block.steps(space, loop) for loop in space.free) * 2 * _moves(space, block, space.result)
    return block.threads(space) * _each_step(space, block) + stores


def _single(space: IterationSpace, block: Block, adapter: Adapter) -> Schedule:
    stores, locating = 2 * _moves(space, block, space.result), LOCATING * len(block.order)
    each_thread = block.summed(space) * _each_step(space, block) + stores + locating
    threads = block.threads(space)
    cost = adapter.microseconds(each_thread * max(threads / adapter.units, FEWEST_THREADS), space.bytes)
    step = Dispatch("direct", space, cdiv(threads, THREADS), partial(write, space, block))
    return Schedule((step,), cost, tiles={"block": " x ".join(map(str, block.unroll.values())) or 1})


def _shares(space: IterationSpace, block: Block, walk: list[int], adapter: Adapter) -> dict[int, int]:
    """How many threads share each summed loop: enough to fill the adapter, and to keep each thread's part short."""
    steps = block.summed(space)
    wanted = min(adapter.units * AMPLE_THREADS // block.threads(space), steps // 8) if steps >= 64 else 1
    wanted, shares = max(wanted, cdiv(2 * steps, MOST_STEPS)), {}
    contiguous = [loop for loop in walk[:1] if loop in space.summed]
    if contiguous and steps >= 128:  # so that neighbouring threads read neighbouring addresses
        wanted = max(wanted, 16)
    for loop in contiguous + [loop for loop in walk[:0:-1] if loop in space.summed]:
        count = block.steps(space, loop)
        share = cdiv(count, cdiv(count, wanted))
        if share > 1:
            shares[loop], wanted = share, cdiv(wanted, share)
    return shares


def _schedule(space: IterationSpace, unroll: Mapping[int, int], walk: list[int], planner: Planner[Adapter]) -> Schedule:
    block = Block(unroll, [loop for loop in walk if loop not in space.summed], {})
    if shares := _shares(space, block, walk, planner.device):
        parts = dict(zip(shares, itertools.count(len(space.sizes))))
        order = [parts.get(loop, loop) for loop in walk if loop in parts or loop not in space.summed]
        layout = sorted(order, key=lambda loop: loop in unroll and loop != order[0])[::-1]
        first, adding = partial_sums(space.extended(*shares.values()), layout)
        with contextlib.suppress(NoFit):
            main = _single(first, Block(unroll, order, parts), planner.device)
            if first.result.view.nbytes < planner.device.binding_bytes:
                return chain(main, gathered(adding, planner.beside(first.result.view)), main=main)
    if block.summed(space) > MOST_STEPS:
        raise TooLong(over_workspace=True)
    return _single(space, block, planner.device)


def _gather(space: IterationSpace, planner: Planner[Adapter]) -> list[Schedule]:
    guide = space.factors[0] if space.depth and space.factors else space.result
    return [replace(_schedule(space, {}, _walk(space, guide), planner), tiles={}, why="one thread for each element")]


def gathered(space: IterationSpace, planner: Planner[Adapter]) -> Schedule:
    return fitted(space, planner, _gather)[0]


def _unrolls(space: IterationSpace) -> Iterator[dict[int, int]]:
    """Outputs and taps along the last two axes, a few filters, and four channels where they are contiguous."""
    x, sizes = space.factors[0], space.sizes
    choices: dict[int, tuple[int, ...]] = {FILTER: (8,) if FILTER not in space.summed and sizes[FILTER] > 4 else (4,)}
    choices |= {loop: (1, 4) for loop in (GROUP, CHANNEL) if x.stride(loop) == 1 and sizes[loop] % 4 == 0}
    axes = [(out, tap) for out, tap in zip(OUTS, TAPS) if sizes[out] > 1]
    for (out, tap), counts in zip(axes[::-1], ((1, 4), (1, 4, 8))):
        choices |= {out: counts, tap: (1, sizes[tap])}
    for counts in dict.fromkeys(itertools.product(*([min(n, sizes[i]) for n in ns] for i, ns in choices.items()))):
        unroll = {loop: n for loop, n in zip(choices, counts) if n > 1}
        sums = math.prod(n for loop, n in unroll.items() if loop not in space.summed)
        if sums <= MOST_SUMS and math.prod(counts) <= MOST_PRODUCTS:
            yield unroll


def _convolve(space: IterationSpace, planner: Planner[Adapter]) -> list[Schedule]:
    forward = CHANNEL in space.summed
    walk, before = _walk(space, space.result if forward else space.factors[1]), []
    order = [loop for loop in walk[::-1] if space.factors[1].stride(loop)]
    lanes_differ = forward and order and order[-1] == walk[0] and abs(space.factors[1].stride(walk[0])) > 1
    if lanes_differ and space.count(OUTS) >= 16:
        packing, reading = packed(space, order)
        with contextlib.suppress(NoFit):
            planner = planner.beside(packing.result.view)
            space, before = reading, [gathered(packing, planner)]
    found = []
    for unroll in sorted(_unrolls(space), key=lambda unroll: _work(space, Block(unroll, walk, {})))[:FINALISTS]:
        with contextlib.suppress(TooLong):
            found.append(_schedule(space, unroll, walk, planner))
    if not found:
        raise TooLong(over_workspace=True)
    best = sorted(found, key=lambda schedule: schedule.cost)[: 2 if planner.exhaustive else 1]
    return [chain(*before, main, main=main, why="overlapping windows share values in registers") for main in best]


def propose(problem: Conv, planner: Planner[Adapter]) -> Iterator[Schedule]:
    if problem.role != "dgrad" and problem.padding_mode == "zeros" and min(problem.c, problem.k) <= THIN:
        for schedule in fitted(iteration_space(problem), planner, _convolve):
            yield replace(schedule, category=category(problem))


def category(problem: Conv) -> str:
    return "standard" if problem.groups == 1 else "depthwise" if problem.c == 1 else "grouped"


DIRECT = Algorithm("direct", Conv, propose)
GATHER = Algorithm("gather", Gather, lambda problem, planner: [gathered(iteration_space(problem), planner)])
