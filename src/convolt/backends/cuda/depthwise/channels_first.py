"""Chooses patches for the `planes` kernels, and turns them into launches."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....planning import Planner, Schedule
from ....problem import Conv, View, cdiv, round_up, temporary
from ..common.accumulation import longest_run
from ..common.epilogue import epilogue_params, strided
from ..common.integers import divisor
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, Written
from .dealing import Deal, Dealing, Tensor, sharing, tensors
from .finals import partial_sums, repaired, summed
from .patches import BLOCK, Band, Shape, patch
from .planes import depthwise_planes, depthwise_planes_weight
from .runs import Split
from .stencil import Rule, whole_periods
from .sums import table_bytes
from .timing import LENGTHS_TIMED, MOST_PRODUCTS, THREADS, TIMED, WARPS, Work, register_limit

ROWS, COLUMNS, LINE_COLUMNS = (2, 4, 7), (2, 4, 7, 8), (8, 14, 24, 30, 40)
BANDED_ROWS, BANDED_COLUMNS = (1, 2, 4, 7), (16, 48, 80)
OTHER_REGISTERS = 48  # for addresses and counters
STAGES = 3
MATRIX_CYCLES = 6.4  # of an H100's multiprocessor, for one product in each of a block's warps


class Tile(NamedTuple):
    dealing: Dealing
    deal: Deal
    stages: int
    work: Work
    cost: float
    steps: int


def shapes(rules: tuple[Rule, ...], parts: tuple[Tensor, ...]) -> Iterator[Shape]:
    (_, height, width), view = rules, parts[1].view
    lines = all(tensor.view.shape[3] == 1 for tensor in parts)
    wide = view.shape[4] > THREADS * 4  # a row of patches must fit a block
    columns = LINE_COLUMNS if lines or wide else COLUMNS
    sizes = itertools.product((1,), (1,) if lines else ROWS, columns)
    yield from (Shape(rows, columns) for _, rows, columns in whole_periods(sizes, rules))
    if parts[0].view.itemsize == 2 and width.stride in (1, 2, 4) and math.prod(rule.taps for rule in rules) > 9:
        for (rows,) in whole_periods(zip((1,) if lines else BANDED_ROWS), (height,)):
            yield from (Shape(rows, columns, True) for columns in BANDED_COLUMNS[: None if lines or wide else 1])


class Arithmetic(NamedTuple):
    """For one thread and one step."""

    instructions: float
    products: int
    matrix_cycles: float
    turns: int
    rows: int
    held: int  # registers of the filter, or of its sums
    registers: int


def arithmetic(dealing: Dealing, rules: tuple[Rule, ...]) -> Arithmetic:
    (depth, height, width), shape, weight = dealing.reaches, dealing.shape, dealing.weight
    source, *others = dealing.windows
    pairs, filter_rows = len(depth.terms) * len(height.terms), rules[0].taps * rules[1].taps
    rows = len({i % depth.ins for *_, i in depth.terms}) * len({i for *_, i in height.terms})
    own_rows, words = depth.outs * shape.rows, sum(cdiv(n * source.size, 4) for _, n in source.loads)
    outputs = own_rows * shape.columns // shape.threads
    if shape.banded:
        blocks = Band.of(rules[2]).blocks
        products = pairs * shape.columns // (2 * BLOCK) * cdiv(blocks, 2)
        cycles = MATRIX_CYCLES * products * (1 if weight else blocks / round_up(blocks, 2))
        held, values = filter_rows * (cdiv(blocks, 2) * 4 if weight else blocks), 2 * len(source.held)
        turns, kept = weight * (rows * len(source.held) + outputs // 2), outputs // (1 + weight)
    else:
        products, cycles, turns, kept = pairs * len(width.terms), 0, 0, outputs
        held, values = filter_rows * rules[2].taps, len({i for *_, i in width.terms})
    instructions = 70 + products + turns + rows * (3 + len(source.loads) + words + values * (source.size == 2) * 0.6)
    instructions += sum(own_rows * (3 + 2 * len(w.loads)) + outputs * (w.size == 2) / w.halves for w in others)
    instructions += sum(w.planes * (15 + (w.chunks + 1) * (8 + 4 * w.ragged)) for w in dealing.windows)
    instructions += depth.lag * kept * weight + 30 * others[0].ragged
    registers = (
        held
        + (depth.lag * kept + kept if depth.lag or weight or shape.banded else kept * 3 // 4)
        + min(values, 16)
        + len(source.loads)
        + OTHER_REGISTERS
    )
    return Arithmetic(instructions, products, cycles, turns, rows, held, registers)


def rated(dealing: Dealing, rules: tuple[Rule, ...], gpu: Gpu) -> list[Tile]:
    counts = arithmetic(dealing, rules)
    registers = register_limit(counts.registers)
    if registers is None or counts.products > MOST_PRODUCTS or counts.rows > 64:
        return []

    def copied(deal: Deal) -> int:
        return THREADS // deal.lanes * sum(dealing.slot(i, deal) * w.planes for i, w in enumerate(dealing.windows))

    deal = min(dealing.deals(), key=lambda d: dealing.blocks(d) * (counts.instructions + copied(d) / 80), default=None)
    if deal is None or dealing.blocks(deal) * THREADS >= 2**31:
        return []
    stages = STAGES if 3 * dealing.sides(deal, STAGES, STAGES)[1] < gpu.shared_bytes else 2
    table = table_bytes(counts.held) * dealing.weight
    shared = tuple(max(dealing.sides(deal, stages, steps + 1)[1], table) for steps in range(stages))
    if shared[-1] > gpu.shared_bytes - 1024:
        return []
    rows = [counts.rows] + [w.planes * w.rows for w in dealing.windows[1:]]
    banks = (
        WARPS * (2 * counts.turns + sum(n * dealing.conflicts(i, deal) for i, n in enumerate(rows))) + copied(deal) / 96
    )
    needed, own = sum(t.view.nbytes for t in dealing.tensors), dealing.tensors[1].view.nbytes * (not dealing.weight)
    steps, taps = dealing.blocks(deal) * dealing.total, math.prod(rule.taps for rule in rules)
    work = Work(
        needed,
        cycles=(counts.instructions * 1.1, banks * 1.1, counts.matrix_cycles * 6.06e6 / gpu.sm_flops),
        halo=max(copied(deal) - needed / steps, 0),
        fresh=(needed - own) / steps,
        ahead=stages - 1,
        setup=400 + counts.held * (8 if dealing.shape.banded else 3) + 250 * dealing.weight,
        partial=dealing.weight * 4 * taps * deal.pack * (THREADS // deal.lanes) / dealing.together(deal),
        registers=registers,
        shared=shared,
    )
    depth = dealing.reaches[0]
    chunkings = work.chunkings(gpu, dealing.blocks(deal), dealing.total, depth.lag, depth.overlap)
    if dealing.weight and dealing.shape.banded:  # a block's sum is one run
        longest = longest_run(depth.outs * dealing.shape.rows * dealing.shape.columns // (2 * BLOCK))
        chunkings = [chunking for chunking in chunkings if chunking[1] <= longest]
    return [Tile(dealing, deal, stages, work, *chunking) for chunking in chunkings[:LENGTHS_TIMED]]


def _rank(tile: Tile) -> float:
    """A weight gradient in several parts takes one more launch."""
    dealing, deal = tile.dealing, tile.deal
    several = tile.steps < dealing.total or dealing.parts(deal) > dealing.together(deal)
    return tile.cost + LAUNCH_COST * (dealing.weight and several)


def tiles(problem: Conv, rules: tuple[Rule, ...], parts: tuple[Tensor, ...], planner: Planner[Gpu]) -> list[Tile]:
    if problem.taps > 4096:
        return []
    wanted, gpu = filter(planner.allows, shapes(rules, parts)), planner.device
    dealings = (Dealing(rules, parts, shape, problem.role == "wgrad") for shape in wanted)
    return sorted((tile for dealing in dealings for tile in rated(dealing, rules, gpu)), key=_rank)


def schedule(problem: Conv, rules: tuple[Rule, ...], w: View, tile: Tile, planner: Planner[Gpu]) -> Schedule:
    dealing, deal, stages, work, cost, steps = tile
    shape, gpu, chunks = dealing.shape, planner.device, cdiv(dealing.total, steps)
    taken = steps + dealing.reaches[0].lag
    source, dense, residual = (*dealing.sides(deal, stages, taken)[0], None)[:3]
    blocks, parts, together = dealing.blocks(deal), dealing.parts(deal), dealing.together(deal)
    split = Split(
        channels=dealing.channels,
        down=divisor(dealing.down),
        along=divisor(dealing.along),
        pack=deal.pack,
        pieces=divisor(dealing.pieces(deal)),
        each=deal.each,
        parts=divisor(parts),
        outer=dealing.outer,
        lanes=divisor(deal.lanes),
        runs=THREADS // deal.lanes,
        blocks=divisor(blocks),
        steps=steps,
        total=dealing.total,
        zeros=dealing.zeros,
    )
    grid = blocks * chunks
    arguments: dict[str, Any] = {"source": source, "split": split, "STAGES": stages, "PDL": gpu.sm >= 90}
    arguments["P"] = patch(rules, shape, dealing.formats, dealing.weight)

    def launched(kernel: Any, **more: Any) -> Schedule:
        launch = Launch(kernel, (grid,), arguments | more, WARPS, 1, work.registers, work.room(taken), pdl=gpu.sm >= 90)
        how = "a banded matrix on tensor cores" if shape.banded else "multiply-adds"
        described = {"rows": shape.rows, "columns": shape.columns, "banded": shape.banded, "steps": steps}
        return Schedule(
            (launch,), cost, f"planes move as flat runs; the filter stays in registers, for {how}", described
        )

    if dealing.weight:
        partials = partial_sums(problem, chunks * parts // together, (0, 1, 2))
        teams = {
            "team": divisor(dealing.patches if deal.pack > 1 else deal.lanes * together),
            "together": divisor(together),
        }
        main = launched(depthwise_planes_weight, dense=dense, partials=strided(partials, True), **teams)
        return summed(problem, main, partials, planner)
    flags = temporary("flags", (grid * WARPS,), "int32") if shape.banded else None
    main = launched(
        depthwise_planes,
        result=dense,
        residual=residual,
        w=strided(w),
        multiplier=sharing(w.shape[1]),
        epilogue=epilogue_params(problem.epilogue._replace(residual=None), problem.dtype),
        flags=flags and Written(flags),
    )
    return repaired(problem, main, flags, gpu) if flags else main


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if (laid := tensors(problem)) is None:
        return
    rules, w, parts = laid
    ranked = tiles(problem, rules, parts, planner)
    plain = [tile for tile in ranked if not tile.dealing.shape.banded][:1]  # it needs no workspace
    chosen = planner.shortlist(ranked[:TIMED], _rank)
    for tile in chosen + [tile for tile in plain if tile not in chosen]:
        yield planner.marked(schedule(problem, rules, w, tile, planner), tile.dealing.shape)
