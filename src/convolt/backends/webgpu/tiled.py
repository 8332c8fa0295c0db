"""Plans for the tiled shader: the tile, whether to pack the smaller factor, and how to split the sum."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...planning import Algorithm, NoFit, Planner, Schedule, Step, chain
from ...planning.memory import GRAIN
from ...problem import Conv, Gemm, cdiv, round_up
from ...problem.iteration_space import IterationSpace, iteration_space
from .device import Adapter
from .direct import category, gathered
from .dispatch import Dispatch
from .pieces import MOST_STEPS, TooLong, fitted, packed, partial_sums
from .tiled_shader import workgroups, write
from .tiling import Matrices, Tile, as_matrices, in_memory_order

TILES = (
    Tile(128, 128, 16, 8, 8),
    Tile(128, 64, 16, 8, 8),
    Tile(256, 32, 8, 8, 8),
    Tile(256, 16, 8, 8, 4),
    Tile(128, 8, 8, 4, 4),
    Tile(32, 32, 16, 4, 4),
)


def _splits(m: Matrices, tile: Tile, planner: Planner[Adapter]) -> Iterator[tuple[float, int]]:
    """For each useful split of the sum: the time, and the terms in each part."""
    space, adapter = m.space, planner.device
    whole, tiles, outputs = space.count(m.depth), workgroups(m, tile), 4 * space.count(space.free)
    fetching = sum(max(tile[i] * tile.depth / 4, 32) * m.fetch(i).instructions for i in range(2)) / tile.threads
    sums = tile.thread_rows * tile.thread_columns
    # Instructions, counted roughly from the shader: of one step of the loop, and of all that is outside it.
    step = tile.depth * (sums + tile.thread_rows + tile.thread_columns) + fetching + 40
    edges = (400 + 12 * sums + fetching) * (2 if tile.threads > 128 else 1)  # large workgroups run alone: no overlap
    fewest, nbytes = cdiv(whole, tile.depth * MOST_STEPS), space.bytes
    # The splits that give each compute unit 2 to 12 workgroups of 128 threads.
    filling = (adapter.units * waves * 128 // (tiles * tile.threads) for waves in (2, 3, 6, 12))
    for parts in sorted({fewest, *(n for n in filling if fewest < n <= whole // 64)}):
        if parts == 1 or parts * outputs + GRAIN <= min(planner.limit, adapter.binding_bytes):
            terms = round_up(cdiv(whole, parts), tile.depth)
            threads = max(cdiv(tiles * parts, adapter.units) * tile.threads, 320)  # fewer cannot hide latency
            cost = adapter.microseconds(threads * (terms // tile.depth * step + edges), nbytes)
            yield cost + (adapter.microseconds(0, 3 * parts * outputs) if parts > 1 else 0), terms


def _schedule(m: Matrices, tile: Tile, cost: float, terms: int, planner: Planner[Adapter]) -> Schedule:
    parts, after = cdiv(m.space.count(m.depth), terms), tuple[Step, ...]()
    if parts > 1:
        batch = [len(m.space.sizes), *m.batch]
        space, adding = partial_sums(m.space.extended(parts), [*batch, *m.rows, *m.columns])
        m, after = m._replace(space=space, batch=batch), gathered(adding, planner.beside(space.result.view)).steps
    step = Dispatch("tiled", m.space, workgroups(m, tile), partial(write, m, tile, terms))
    tiles = {"rows": tile.rows, "columns": tile.columns, "depth": tile.depth, "splits": parts}
    return Schedule((step, *after), cost, "tiles in workgroup memory feed sums in registers", tiles)


def _best(m: Matrices, planner: Planner[Adapter]) -> list[Schedule]:
    widest = max(round_up(m.space.count(m.columns), 32) * 2, 32)
    tiles = [t for t in TILES if t.shared_bytes <= planner.device.shared_bytes and t.columns < widest]
    timed = [(*min(splits), tile) for tile in tiles if (splits := list(_splits(m, tile, planner)))]
    if not timed:
        raise TooLong(over_workspace=True)
    return [_schedule(m, tile, cost, terms, planner) for cost, terms, tile in planner.shortlist(timed, lambda t: t[0])]


def _solve(space: IterationSpace, planner: Planner[Adapter]) -> list[Schedule]:
    m = as_matrices(space)
    found, space = _best(m, planner), m.space
    if m.columns and m.fetch(1).kind != "vector" and not space.factors[1].bounded(space.sizes):
        columns = in_memory_order(space.result, m.columns)
        packing, reading = packed(space, [*m.batch, *m.depth, *columns])
        with contextlib.suppress(NoFit):
            rest = planner.beside(packing.result.view)
            first, mains = gathered(packing, rest), _best(m._replace(space=reading, columns=columns), rest)
            if first.cost + mains[0].cost < found[0].cost and packing.result.view.nbytes < rest.device.binding_bytes:
                return [chain(first, main, main=main) for main in mains]
    return found


def propose_convolution(problem: Conv, planner: Planner[Adapter]) -> Iterator[Schedule]:
    if problem.role != "dgrad" and problem.padding_mode == "zeros":
        for schedule in fitted(iteration_space(problem), planner, _solve):
            yield replace(schedule, category=category(problem))


def propose_gemm(problem: Gemm, planner: Planner[Adapter]) -> list[Schedule]:
    return fitted(iteration_space(problem), planner, _solve)


IMPLICIT_GEMM = Algorithm("implicit_gemm", Conv, propose_convolution)
GEMM = Algorithm("gemm", Gemm, propose_gemm)
