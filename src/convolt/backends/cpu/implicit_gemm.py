"""Any pass of any convolution as a contraction, with vectors along the filters or, where those are few, along W."""

from collections.abc import Iterator

from ...planning import Algorithm, Planner, Schedule
from ...problem import Conv, accumulator, cdiv
from .blocking import Form, schedules
from .contraction import Contraction, Zone, Zoning
from .host import Host
from .indices import BATCH as SAMPLE
from .indices import CHANNEL, FILTER, OUTS, TAPS, Indexed, Sweep, indexed, served
from .product import BATCH, COLUMN, ROW, SUM

MOST_ZONES = 15  # for one phase of one axis; past that, staging zeros is cheaper


def _runs(count: int, step: int, others: int, reach: int, start: int, size: int) -> list[tuple[tuple[int, int], ...]]:
    """Cut i < count into runs that have one range of j < others with 0 <= start + i * step + j * reach < size."""
    runs: list[tuple[tuple[int, int], ...]] = []
    i = 0
    while i < count and len(runs) <= MOST_ZONES:
        at = start + i * step
        low, high = (min(max(cdiv(edge - at, reach), 0), others) for edge in (0, size))
        ends = [cdiv(edge - start - (j - 1) * reach, step) for edge, j in ((0, low), (size, high)) if j]
        runs.append(((i, i := min([count, *ends])), (low, high)))
    return runs


def _zones(sweep: Sweep, by_taps: bool, padded: bool) -> list[Zone] | None:
    """Zones that skip the padding unless it is staged, or None if there would be too many. Their shifts are those of
    the image, the filter and the outputs."""
    zones = []
    for phase in sweep.phases:
        outs, taps = (phase.outs, sweep.move), (phase.taps, sweep.reach)
        kept, summed = (taps, outs) if by_taps else (outs, taps)
        runs = [((0, kept[0]), (0, summed[0]))] if padded else _runs(*kept, *summed, phase.start, sweep.size)
        if len(runs) > MOST_ZONES:
            return None
        zones += [Zone(run[0], run[1], (phase.start, phase.first_tap, phase.first_out)) for run in runs]
    return zones


def _contraction(conv: Indexed, weight: bool, along_w: bool, padded: tuple[int, ...]) -> Contraction:
    # Which of (image, filter, outputs) are a, b and c, and the roles of batch and outputs, filter, channel and taps.
    order, (pixel, filter, window) = {
        (False, False): ((0, 1, 2), (ROW, COLUMN, SUM)),
        (False, True): ((1, 0, 2), (COLUMN, ROW, SUM)),
        (True, False): ((0, 2, 1), (SUM, COLUMN, ROW)),
        (True, True): ((2, 0, 1), (SUM, ROW, COLUMN)),
    }[weight, along_w]
    zonings = []
    for axis, sweep in enumerate(conv.sweeps):
        zones = None if axis in padded else _zones(sweep, weight, False)
        if zones is None:
            conv, zones = conv.padding(axis), _zones(sweep, weight, True) or []
        zones = [zone._replace(shifts=tuple(zone.shifts[i] for i in order)) for zone in zones]  # type: ignore[arg-type]
        q, j = OUTS[axis], TAPS[axis]
        zonings.append(Zoning(j, q, zones) if weight else Zoning(q, j, zones))
    a, b, c = ((conv.image, conv.filter, conv.outputs)[i] for i in order)
    roles = BATCH, pixel, filter, window, *[pixel] * 3, *[window] * 3
    lane = OUTS[2] if along_w else FILTER
    return Contraction(conv.sizes, roles, lane, a, b, c, conv.epilogue, zonings, CHANNEL, along_w)


def _to_pair(conv: Indexed, weight: bool) -> list[int]:
    """Summed indices whose terms are worth taking in pairs. An odd size wastes half a pair."""
    if weight:
        return [SAMPLE, *[q for q in OUTS if conv.sizes[q] > 1][-2:]]
    taps = [j for j, sweep in zip(TAPS, conv.sweeps) if conv.sizes[j] > 1 and sweep.period == 1]
    return [CHANNEL, *(taps[-1:] if conv.sizes[CHANNEL] % 2 else [])]


def propose(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    if not served(problem):
        return
    conv, weight = indexed(problem), problem.role == "wgrad"
    lanes = planner.device.isa.lanes(accumulator(problem.dtype))
    overhangs = any(sweep.overhangs for sweep in conv.sweeps)
    forms = [Form(_contraction(conv, weight, False, ()), "vectors along the filters" + "; padding skipped" * overhangs)]
    if overhangs:
        forms.append(Form(_contraction(conv, weight, False, (0, 1, 2)), "vectors along the filters"))
    if conv.sweeps[2].move == conv.sweeps[2].period == 1 and conv.sizes[FILTER] < 4 * lanes:
        forms.append(Form(_contraction(conv, weight, True, (0, 1, 2)), "vectors along the last spatial axis"))
    to_pair, to_spread = _to_pair(conv, weight), None if weight else CHANNEL
    forms = [variant for form in forms for variant in form.variants(planner.device.isa, to_pair, to_spread)]
    yield from schedules(forms, problem, planner, f"implicit GEMM, {problem.role} pass")


IMPLICIT_GEMM = Algorithm("implicit_gemm", Conv, propose)
