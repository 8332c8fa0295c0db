"""Chooses patches for the channels-first kernels, and turns them into launches."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....planning import Planner, Schedule
from ....problem import Conv, View, cdiv, round_up, temporary
from ..common.accumulation import longest_run
from ..common.epilogue import epilogue_params, strided
from ..common.integers import divisor
from ..common.repair_plan import repaired
from ..common.stencil import AxisRule, whole_periods
from ..costs.depthwise import DepthwiseRates
from ..costs.multiprocessor import SYSTEM_SHARED, at_h100_speed
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, Written
from .block_kernel import spill_bytes
from .channels_first_copy_kernel import ThreadMap
from .channels_first_kernel import depthwise_channels_first, depthwise_channels_first_wgrad
from .channels_first_tables import BLOCK, Band, PatchShape, kernel_table
from .channels_first_thread_map import Operand, RunConfig, ThreadMapper, operands_of, sharing
from .costs import LENGTHS_TIMED, MOST_PRODUCTS, THREADS, TIMED, WARPS, BlockWork, register_limit
from .split_k_plan import reduced, split_k_partials

# Patches to try. Sevens divide the usual 7 to 112 pixels; an MMA takes 16 columns. Lines are 1-D layers.
ROWS, COLUMNS, LINE_COLUMNS = (2, 4, 7), (2, 4, 7, 8), (8, 14, 24, 30, 40)
BANDED_ROWS, BANDED_COLUMNS = (1, 2, 4, 7), (16, 48, 80)
FEW_TAPS = 9  # up to here, multiply-adds keep up with memory
MOST_TAPS = 4096  # no larger filter fits the registers, so its tables are not even built
MOST_ROWS = 64  # read in one step, all unrolled
OTHER_REGISTERS = 48  # for addresses and counters
STAGES = 3  # or 2, where that many would leave no room for three blocks


class ChannelsFirstConfig(NamedTuple):
    mapper: ThreadMapper
    runs: RunConfig
    stages: int
    work: BlockWork
    cost: float
    steps: int


def shapes(rules: tuple[AxisRule, ...], operands: tuple[Operand, ...]) -> Iterator[PatchShape]:
    (_, height, width), view = rules, operands[1].view
    lines = all(tensor.view.shape[3] == 1 for tensor in operands)
    wide = view.shape[4] > THREADS * 4  # a row of patches must fit a block
    columns = LINE_COLUMNS if lines or wide else COLUMNS
    sizes = itertools.product((1,), (1,) if lines else ROWS, columns)
    yield from (PatchShape(rows, columns) for _, rows, columns in whole_periods(sizes, rules))
    taps = math.prod(rule.taps for rule in rules)
    if operands[0].view.itemsize == 2 and width.stride in (1, 2, 4) and taps > FEW_TAPS:  # strides that divide a block
        for (rows,) in whole_periods(zip((1,) if lines else BANDED_ROWS), (height,)):
            yield from (PatchShape(rows, columns, True) for columns in BANDED_COLUMNS[: None if lines or wide else 1])


class Arithmetic(NamedTuple):
    """For one thread and one step. Instructions are counted roughly, from the kernel's text."""

    instructions: float
    products: int
    mmas: float  # of full depth: a band's odd last block takes half of one
    transposes: int
    rows: int
    held: int  # registers of the filter, or of its gradient
    registers: int


def arithmetic(mapper: ThreadMapper, rules: tuple[AxisRule, ...]) -> Arithmetic:
    (depth, height, width), shape, wgrad = mapper.footprints, mapper.shape, mapper.wgrad
    source, *others = mapper.windows
    pairs, filter_rows = len(depth.terms) * len(height.terms), rules[0].taps * rules[1].taps
    rows = len({i % depth.ins for *_, i in depth.terms}) * len({i for *_, i in height.terms})
    own_rows, words = depth.outs * shape.rows, sum(cdiv(n * source.itemsize, 4) for _, n in source.loads)
    outputs = own_rows * shape.columns // shape.threads
    if shape.banded:
        blocks = Band.of(rules[2]).blocks
        products = pairs * shape.columns // (2 * BLOCK) * cdiv(blocks, 2)
        mmas = products * (1 if wgrad else blocks / round_up(blocks, 2))
        held, values = filter_rows * (cdiv(blocks, 2) * 4 if wgrad else blocks), 2 * len(source.held)
        transposes, kept = wgrad * (rows * len(source.held) + outputs // 2), outputs // (1 + wgrad)
    else:
        products, mmas, transposes, kept = pairs * len(width.terms), 0, 0, outputs
        held, values = filter_rows * rules[2].taps, len({i for *_, i in width.terms})
    # The loop and its products; reading the source's rows; the other tensors' rows; the copies; what is carried.
    instructions: float = 70 + products + transposes
    instructions += rows * (3 + len(source.loads) + words + values * (source.itemsize == 2) * 0.6)
    instructions += sum(own_rows * (3 + 2 * len(w.loads)) + outputs * (w.itemsize == 2) / w.halves for w in others)
    instructions += sum(w.planes * (15 + (w.chunks + 1) * (8 + 4 * w.ragged)) for w in mapper.windows)
    instructions += depth.lag * kept * wgrad + 30 * others[0].ragged
    # With nothing to carry, a patch's first rows are stored before its last are begun. A long row is read in parts.
    live = depth.lag * kept + kept if depth.lag or wgrad or shape.banded else kept * 3 // 4
    registers = held + live + min(values, 16) + len(source.loads) + OTHER_REGISTERS
    return Arithmetic(instructions, products, mmas, transposes, rows, held, registers)


def rated_configs(mapper: ThreadMapper, rules: tuple[AxisRule, ...], gpu: Gpu) -> list[ChannelsFirstConfig]:
    counts, rates = arithmetic(mapper, rules), gpu.rates[DepthwiseRates]
    registers = register_limit(counts.registers)
    if registers is None or counts.products > MOST_PRODUCTS or counts.rows > MOST_ROWS:
        return []

    def copied(runs: RunConfig) -> int:
        return THREADS // runs.lanes * sum(mapper.slot(i, runs) * w.planes for i, w in enumerate(mapper.windows))

    def effort(runs: RunConfig) -> float:
        return mapper.blocks(runs) * (counts.instructions + copied(runs) / rates.first_copy_instruction)

    runs = min(mapper.run_configs(), key=effort, default=None)
    if runs is None or mapper.blocks(runs) * THREADS >= 2**31:
        return []
    stages = STAGES if 3 * mapper.tensor_params(runs, STAGES, STAGES)[1] < gpu.shared_bytes else 2
    table = spill_bytes(counts.held) * mapper.wgrad
    shared = tuple(max(mapper.tensor_params(runs, stages, steps + 1)[1], table) for steps in range(stages))
    if shared[-1] > gpu.shared_bytes - SYSTEM_SHARED:
        return []
    rows = [counts.rows] + [w.planes * w.rows for w in mapper.windows[1:]]
    banks = WARPS * (2 * counts.transposes + sum(n * mapper.conflicts(i, runs) for i, n in enumerate(rows)))
    banks += copied(runs) / rates.first_copy
    tensor_cores = rates.first_mma * at_h100_speed(gpu, counts.mmas)
    per_register = rates.first_band if mapper.shape.banded else rates.first_tap
    needed, own = sum(t.view.nbytes for t in mapper.operands), mapper.operands[1].view.nbytes * (not mapper.wgrad)
    steps, taps = mapper.blocks(runs) * mapper.total_steps, math.prod(rule.taps for rule in rules)
    work = BlockWork(
        needed,
        cycles=(counts.instructions * rates.first_issue, banks * rates.first_banks, tensor_cores),
        halo=max(copied(runs) - needed / steps, 0),
        fresh=(needed - own) / steps,
        ahead=stages - 1,
        setup=rates.first_setup + counts.held * per_register + rates.first_reduction * mapper.wgrad,
        partial=mapper.wgrad * 4 * taps * runs.pack * (THREADS // runs.lanes) / mapper.together(runs),
        registers=registers,
        shared=shared,
    )
    depth = mapper.footprints[0]
    chunkings = work.chunkings(gpu, mapper.blocks(runs), mapper.total_steps, depth.lag, depth.overlap)
    if mapper.wgrad and mapper.shape.banded:  # a block adds into one accumulator, so its steps are limited
        longest = longest_run(depth.outs * mapper.shape.rows * mapper.shape.columns // (2 * BLOCK))
        chunkings = [chunking for chunking in chunkings if chunking[1] <= longest]
    return [ChannelsFirstConfig(mapper, runs, stages, work, *chunking) for chunking in chunkings[:LENGTHS_TIMED]]


def _rank(config: ChannelsFirstConfig) -> float:
    """A weight gradient in several parts takes one more launch."""
    mapper, runs = config.mapper, config.runs
    several = config.steps < mapper.total_steps or mapper.parts(runs) > mapper.together(runs)
    return config.cost + LAUNCH_COST * (mapper.wgrad and several)


def configs(
    problem: Conv, rules: tuple[AxisRule, ...], operands: tuple[Operand, ...], planner: Planner[Gpu]
) -> list[ChannelsFirstConfig]:
    if problem.taps > MOST_TAPS:
        return []
    wanted, gpu = filter(planner.allows, shapes(rules, operands)), planner.device
    mappers = (ThreadMapper(rules, operands, shape, problem.role == "wgrad") for shape in wanted)
    return sorted((config for mapper in mappers for config in rated_configs(mapper, rules, gpu)), key=_rank)


def schedule(
    problem: Conv, rules: tuple[AxisRule, ...], w: View, config: ChannelsFirstConfig, planner: Planner[Gpu]
) -> Schedule:
    mapper, runs, stages, work, cost, steps = config
    shape, gpu, chunks = mapper.shape, planner.device, cdiv(mapper.total_steps, steps)
    taken = steps + mapper.footprints[0].lag
    source, dense, residual = (*mapper.tensor_params(runs, stages, taken)[0], None)[:3]
    blocks, parts, together = mapper.blocks(runs), mapper.parts(runs), mapper.together(runs)
    thread_map = ThreadMap(
        channels=mapper.channels,
        patches_h=divisor(mapper.patches_h),
        patches_w=divisor(mapper.patches_w),
        pack=runs.pack,
        pieces=divisor(mapper.pieces(runs)),
        run_patches=runs.run_patches,
        parts=divisor(parts),
        outer=mapper.outer,
        lanes=divisor(runs.lanes),
        runs=THREADS // runs.lanes,
        blocks=divisor(blocks),
        steps=steps,
        total_steps=mapper.total_steps,
        zeros=mapper.zeros,
    )
    grid = blocks * chunks
    arguments: dict[str, Any] = {"source": source, "thread_map": thread_map, "STAGES": stages, "PDL": gpu.sm >= 90}
    arguments["P"] = kernel_table(rules, shape, mapper.formats, mapper.wgrad)

    def launched(kernel: Any, **more: Any) -> Schedule:
        launch = Launch(kernel, (grid,), arguments | more, WARPS, 1, work.registers, work.room(taken), pdl=gpu.sm >= 90)
        how = "a banded matrix on tensor cores" if shape.banded else "multiply-adds"
        described = {"rows": shape.rows, "columns": shape.columns, "banded": shape.banded, "steps": steps}
        return Schedule(
            (launch,), cost, f"channels move as flat runs; the filter stays in registers, for {how}", described
        )

    if mapper.wgrad:
        partials = split_k_partials(problem, chunks * parts // together, (0, 1, 2))
        teams = {
            "team": divisor(mapper.patches if runs.pack > 1 else runs.lanes * together),
            "together": divisor(together),
        }
        main = launched(depthwise_channels_first_wgrad, dense=dense, partials=strided(partials, True), **teams)
        return reduced(problem, main, partials, planner)
    nan_flags = temporary("flags", (grid * WARPS,), "int32") if shape.banded else None
    main = launched(
        depthwise_channels_first,
        result=dense,
        residual=residual,
        w=strided(w),
        multiplier=sharing(w.shape[1]),
        epilogue=epilogue_params(problem.epilogue._replace(residual=None), problem.dtype),
        nan_flags=nan_flags and Written(nan_flags),
    )
    return repaired(problem, main, nan_flags, planner) if nan_flags else main


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if (laid := operands_of(problem)) is None:
        return
    rules, w, operands = laid
    ranked = configs(problem, rules, operands, planner)
    plain = [config for config in ranked if not config.mapper.shape.banded][:1]  # it needs no workspace
    chosen = planner.shortlist(ranked[:TIMED], _rank)
    for config in chosen + [config for config in plain if config not in chosen]:
        yield planner.marked(schedule(problem, rules, w, config, planner), config.mapper.shape)
