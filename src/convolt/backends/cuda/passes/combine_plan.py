"""The launches that finish a pass's sums and statistics."""

from collections.abc import Sequence
from typing import Any

from ....problem import View, cdiv
from ....problem.passes import Moments, Sums
from ..common.epilogue import strided
from ..device import Gpu
from ..jit.launch import Launch
from .combine_kernel import RunningParams, Sets, SumsJob, combine_moments, combine_sums

AREA = 512  # parts that a block loads at once, unless one set has more
BLOCKS_K = (4, 64, 512, 2048)  # few, since each is another kernel


def _sets(parts: View, result: View, width: int) -> Sets:
    (channels, samples, count), rows = parts.shape[:3], result.shape[0]
    return Sets(channels // width, width, rows, samples * count // rows)


def _launch(kernel: Any, jobs: Sequence[Sets], gpu: Gpu, /, **arguments: Any) -> Launch:
    longest = max(sets.width * sets.span for sets in jobs)
    block_k = next((n for n in BLOCKS_K if n >= longest), BLOCKS_K[-1])
    block_s, pdl = cdiv(AREA, block_k), gpu.sm >= 90
    grid = cdiv(max(sets.rows * sets.groups for sets in jobs), block_s), len(jobs)
    arguments |= {"BLOCK_S": block_s, "BLOCK_K": block_k, "PDL": pdl}
    return Launch(kernel, grid, arguments, warps=4 if block_k <= AREA else 16, pdl=pdl)


def combining_sums(sums: Sequence[tuple[View, Sums]], gpu: Gpu) -> Launch:
    """Each view holds partial sums: (channels, samples, parts)."""
    jobs = tuple(
        SumsJob(parts, parts.strides[2], _sets(parts, result, width), weight and strided(weight), strided(result, True))
        for parts, (result, width, weight) in sums
    )
    return _launch(combine_sums, [job.sets for job in jobs], gpu, jobs=jobs, JOBS=len(jobs))


def combining_moments(pieces: View, moments: Moments, gpu: Gpu) -> Launch:
    """`pieces` is (channels, samples, parts, 4)."""
    sets, running = _sets(pieces, moments.mean, moments.width), moments.running
    mean, rstd = (strided(view, written=True) for view in moments[:2])
    tracked = running and RunningParams(strided(running.mean, True), strided(running.variance, True), running.momentum)
    return _launch(
        combine_moments, [sets], gpu, pieces=pieces, sets=sets, mean=mean, rstd=rstd, eps=moments.eps, running=tracked
    )
