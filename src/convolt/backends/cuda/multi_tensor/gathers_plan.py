"""Packs gathers into the tables of as few `gathers` launches as their parameters hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton.language as tl

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Gather, cdiv
from ....problem.passes import Gathers
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Address, Launch, Wide
from .boxes import Boxes, boxes_of
from .gathers_kernel import HEADER_WORDS, JOB_WORDS, PATTERN_WORDS, SHARED_BYTES, THREADS, gathers

TABLE_WORDS = 1020  # every driver takes 4 KiB of parameters, of which Triton adds 16 bytes
REGISTERS, RESIDENT = 80, 3  # blocks on a multiprocessor
WAVES = 3  # at least, if there are enough tiles, so that the last one costs little
MOST_ROUNDS = 8  # of loads in a block; by then the work on its offsets is paid off


class Job(NamedTuple):
    gather: Gather
    boxes: Boxes


def _tables(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Jobs of one pattern share its words. Long sums come first, so that they do not finish last."""
    table: list[Job] = []
    words = HEADER_WORDS.value
    for job in sorted(jobs, key=lambda job: (-job.boxes.pattern.steps, job.boxes)):
        pattern_words = PATTERN_WORDS.value + len(job.boxes.walks)
        words += JOB_WORDS.value + (0 if table and table[-1].boxes == job.boxes else pattern_words)
        if words > TABLE_WORDS:
            yield table
            table, words = [], HEADER_WORDS.value + JOB_WORDS.value + pattern_words
        table.append(job)
    yield table


def _pair(low: int, high: int) -> Wide:
    return Wide((low % 2**32 + (high << 32) + 2**63) % 2**64 - 2**63)


def _rounds(jobs: Sequence[Job], gpu: Gpu) -> int:
    rounds = sum(job.boxes.pattern.tiles * job.boxes.pattern.steps for job in jobs)
    return min(rounds // (WAVES * RESIDENT * gpu.multiprocessors), MOST_ROUNDS)


def _launch(jobs: Sequence[Job], dtypes: tuple[str, str], gpu: Gpu) -> Schedule:
    table: list[Address | Wide] = [Wide(len(jobs))]
    patterns: list[int] = []
    starts: dict[Boxes, int] = {}
    blocks, rounds = 0, _rounds(jobs, gpu)
    for (source, result, *_), boxes in jobs:
        pattern = boxes.pattern._replace(tiles_per_block=max(rounds // boxes.pattern.steps, 1))
        if boxes not in starts:
            starts[boxes] = HEADER_WORDS.value + JOB_WORDS.value * len(jobs) + len(patterns)
            patterns += *pattern, *boxes.walks
        table += Address(source) if source else Wide(0), Address(result, written=True), _pair(blocks, starts[boxes])
        blocks += cdiv(pattern.tiles, pattern.tiles_per_block)
    table += map(_pair, patterns[::2], [*patterns[1::2], 0])
    table += [Wide(0)] * (TABLE_WORDS // 2 - len(table))
    pdl = gpu.sm >= 90
    arguments = {"words": tuple(table), "SOURCE": getattr(tl, dtypes[0]), "RESULT": getattr(tl, dtypes[1]), "PDL": pdl}
    launch = Launch(gathers, (blocks,), arguments, THREADS.value // 32, 1, REGISTERS, SHARED_BYTES, pdl=pdl)
    return Schedule((launch,), LAUNCH_COST + sum(job.gather.bytes for job in jobs) / gpu.bandwidth)


def propose(problem: Gathers, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if planner.device.sm < 80:
        return
    alone, shared = [], defaultdict(list)
    for part in problem.parts:
        if boxes := boxes_of(part):
            shared[part.source.dtype if part.source else "float32", part.result.dtype].append(Job(part, boxes))
        else:
            alone.append(planner.best(part))
    launches = [_launch(table, dtypes, planner.device) for dtypes, jobs in shared.items() for table in _tables(jobs)]
    yield chain(*launches, *alone, main=Schedule((), 0, "each block finds its job in the kernel's parameters"))


MULTI_TENSOR = Algorithm("multi_tensor", Gathers, propose, when="instead")
