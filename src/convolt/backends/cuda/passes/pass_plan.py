"""Chooses a pass's tile and grid."""

import math
from collections.abc import Iterator
from typing import Any

from ....planning import Algorithm, Planner, Schedule
from ....problem import View, cdiv, gcd, round_up, temporary
from ....problem.passes import Moments, Pass, Sums
from ..common.integers import NARROW, Divisor, divisor, integer, power_of_two
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, Written
from .combine_plan import combining_moments, combining_sums
from .pass_kernel import Grid
from .pass_source import SPACE, Access, Form, kernel_of

AREA = 2048  # elements of a tile: 16 for each thread of four warps
SUMMING_AREA = 1024  # where several accumulators, each as large as the tile, would spill
LARGEST_AREA = 16384
TURNING_AREA = 4096  # where a tile changes layout in shared memory, and so needs whole lines both ways
WIDEST = 128  # channels of a tile
WIDEST_REDUCING = 64  # one line of 16-bit numbers: each channel of each block leaves a partial result
BLOCKS = 16  # for each multiprocessor: enough to even out the last wave
REDUCING_BLOCKS = 8
MOST_STEPS = 4  # of a block that sums nothing: enough to repay its start
LONGEST_SUM = 4096  # tiles that one block adds in float32
STAGES = 3  # tiles in flight through shared memory, unless they are taken by index, whose neighbours hit the L1
STAGED_BYTES = 48 << 10  # the most shared memory for them, which every GPU has
REGISTERS = 128  # told of no limit, ptxas saves registers by delaying each load until the one before has been used


class _Walk:
    """A pass's views as the kernel walks them: with the batch among the pixels if nothing tells samples apart."""

    def __init__(self, problem: Pass) -> None:
        self.shape, ops = problem.shape, problem.expression.ops
        self.taken: dict[int, set[int]] = {}
        for op in ops:
            if op.name == "take":
                self.taken.setdefault(op.detail[0], set()).update(op.detail[1])
        tables = [output[0] for output in problem.outputs if not isinstance(output, View)]
        by_index = self.taken or any(op.name == "coordinate" for op in ops)
        self.pooled = not by_index and all(table.shape[0] == 1 for table in tables)
        self.pooled = self.pooled and all(self._flat(view, pooled=True) for view in problem.views)
        # Threads take equally many elements of every tensor, or tiles would change layout in shared memory.
        whole = (view.itemsize for view in problem.views if view.size > view.shape[0] * view.shape[1])
        self.vector = 16 // max(whole, default=2)
        self.samples = 1 if self.pooled else self.shape[0]
        self.pixels = math.prod(self.shape) // (self.samples * self.shape[1])

    def _flat(self, view: View, pooled: bool) -> View | None:
        """(channels, samples, pixels), if one stride walks the pixels."""
        whole = view.broadcast(self.shape).swap(0, 1)
        return whole.insert(1, 1).merge(2, 6) if pooled else whole.merge(2, 5)

    def access(self, view: View, taken: Any = (), written: bool = False) -> tuple[Access, tuple[Any, ...]]:
        """How the kernel addresses a view, and the argument that it does so with."""
        flat = None if taken else self._flat(view, self.pooled)
        walked = flat or view.swap(0, 1)
        axes = zip("cnp" if flat else "cndhw", walked.shape, walked.strides)
        strides = {axis: stride for axis, size, stride in axes if size > 1 and stride}
        contiguous = next((axis for axis in ("c" if taken else "cpw") if strides.get(axis) == 1), "")
        strides.pop(contiguous, None)
        vector = gcd(self.vector, *strides.values()) if contiguous else 1
        wide = (walked.select(1, 0).reach[1] if walked.shape[1] else 0) >= NARROW
        bounded = sorted(taken)
        access = Access("".join(strides), contiguous, vector, wide, "".join(SPACE[axis] for axis in bounded))
        numbers = [integer(stride // vector, stride) for stride in strides.values()] + [view.shape[a] for a in bounded]
        return access, (Written(view) if written else view, *numbers)


def _along(accesses: list[Access]) -> set[str]:
    """The coordinates along which the tensors that vary by pixel are contiguous."""
    return {access.contiguous for access in accesses if set(access.coordinates) & set("pdhw")}


def _tile(problem: Pass, accesses: list[Access], reduces: bool) -> tuple[int, int]:
    """(block_p, block_c)"""
    channels, widest = problem.shape[1], power_of_two(problem.shape[1])
    along = _along(accesses)
    planar = bool(along & {"p", "w"})  # some tensor is channels-first
    summed = {r for r, output in zip(problem.expression.results, problem.outputs) if not isinstance(output, View)}
    area = TURNING_AREA if planar and "c" in along else SUMMING_AREA if len(summed) > 2 else AREA
    if problem.expression.sums_channels:
        block_c, area = widest, max(area, min(32 * widest * planar, LARGEST_AREA))  # runs of 32 pixels in each plane
    elif planar:
        block_c = min(widest, 64 if "c" in along else 16)
    else:
        block_c = min(widest, WIDEST_REDUCING if reduces else WIDEST)
        while block_c > 32 and round_up(channels, block_c) > 1.35 * channels:  # idle lanes keep fewer bytes in flight
            block_c //= 2
    return cdiv(area, block_c), block_c


def propose(problem: Pass, planner: Planner[Gpu]) -> Iterator[Schedule]:
    gpu, walk, channels = planner.device, _Walk(problem), problem.shape[1]
    inputs = [
        walk.access(operand, walk.taken.get(i, ())) if isinstance(operand, View) else (None, operand)
        for i, operand in enumerate(problem.operands)
    ]
    outputs = list(zip(problem.expression.results, problem.outputs))
    stores = [(result, *walk.access(view, written=True)) for result, view in outputs if isinstance(view, View)]
    accesses = [access for access, _ in inputs if access] + [access for _, access, _ in stores]
    reduces = len(stores) < len(outputs)
    block_p, block_c = _tile(problem, accesses, reduces)

    tiles_c, tiles_p = cdiv(channels, block_c), cdiv(walk.pixels, block_p)
    blocks = (REDUCING_BLOCKS if reduces else BLOCKS) * gpu.multiprocessors
    steps = cdiv(tiles_p, max(blocks // (tiles_c * walk.samples), 1))
    steps = min(max(steps, 4), LONGEST_SUM) if reduces else min(steps, MOST_STEPS)
    parts = cdiv(tiles_p, steps)

    # Outputs that reduce one result in the same way share its partial results.
    partials: dict[tuple[int, str], View] = {}
    sums, combining = [], []
    for result, output in outputs:
        shape = channels, walk.samples, parts
        if isinstance(output, Sums):
            sums.append((partials.setdefault((result, "sums"), temporary("partial sums", shape, "float32")), output))
        elif isinstance(output, Moments):
            pieces = partials.setdefault((result, "moments"), temporary("statistics", (*shape, 4), "float32"))
            combining.append(combining_moments(pieces, output, gpu))
    combining += [combining_sums(sums, gpu)] if sums else []
    results, kinds, written = zip(*stores, *((*key, Written(view)) for key, view in partials.items()))

    vector_c = gcd(walk.vector, channels)
    along = _along(accesses)
    vector_p = gcd(walk.vector, block_p, problem.shape[4] if "w" in along else walk.pixels if "p" in along else 1)
    wide, pdl = walk.pixels >= NARROW, gpu.sm >= 90
    expression, operands = problem.expression._replace(results=results), tuple(access for access, _ in inputs)
    loaded = sum(view.itemsize for view in problem.operands if isinstance(view, View) and math.prod(view.shape[2:]) > 1)
    turns = "c" in along and not along.isdisjoint("pw")  # such tiles would be read out of a stage one element at a time
    stages = 1 if walk.taken or turns or (STAGES - 1) * loaded * block_p * block_c > STAGED_BYTES else STAGES
    form = Form(expression, operands, kinds, block_p, block_c, vector_p, vector_c, wide, stages)
    grid = Grid(
        channels // vector_c, integer(walk.pixels // vector_p, walk.pixels), walk.samples, tiles_c, parts, steps
    )
    arguments = {"grid": grid, "extent": tuple(map(Divisor if wide else divisor, problem.shape[3:])), "PDL": pdl}
    arguments |= {f"in{i}": argument for i, (_, argument) in enumerate(inputs)}
    arguments |= {f"out{i}": argument for i, argument in enumerate(written)}
    warps = max(4, block_p * block_c // 1024)  # 32 elements a thread at most
    main = Launch(kernel_of(form), (tiles_c * parts * walk.samples,), arguments, warps, registers=REGISTERS, pdl=pdl)
    cost = LAUNCH_COST * (1 + len(combining)) + problem.bytes / gpu.bandwidth
    yield Schedule((main, *combining), cost, tiles={"block_p": block_p, "block_c": block_c})


PASS = Algorithm("pass", Pass, propose)
