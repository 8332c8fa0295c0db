"""Images, video and audio meet a new size on every call. Sizes fall into classes, each searched once."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import Error
from ..problem import Axis, Conv, Gather, Gemm, Together, View, parts_of, round_up
from ..problem.passes import ConvPass, Pass
from ..problem.views import Shape
from .outlines import SPATIAL, Apart, Filled
from .planner import Algorithm, NoFit, Planner, Route, Schedule
from .recordings import Recordings

MOST_ROUTES = 4096
WORTH_RECORDING = 5  # misses at one place; a recording takes about eight times as long as planning
MOST_RECORDED_STEPS = 32  # a plan of many chunks would only outgrow its trace
SHORTEST, FEWEST = (
    16,
    64,
)  # of an axis, and of the positions on all such axes; less differs too much from its neighbours
WIDE = 64  # from this length on, an axis holds any tile, and only the count of all positions matters
RANGES = 2  # of counts of positions in an octave; a power of two

Search = Callable[[Planner, Any], Schedule]
_recordings = Recordings()


class Limit(NamedTuple):
    """The workspace that problems of any size may take: `base` bytes, and `times` those of their own arrays."""

    base: int
    times: int = 0

    def of(self, nbytes: int) -> int:
        return self.base + self.times * nbytes


def _best(planner: Planner, problem: Any) -> Schedule:
    return planner.best(problem)


def _range(length: int, ranges: int) -> tuple[int, int]:
    """The middle and the end of the range that holds a length, if an octave has this many."""
    step = max((1 << (length - 1).bit_length()) // (2 * ranges), 1)
    return round_up(length, step) - step // 2, round_up(length, step)


def _resized(axis: Axis, out: int) -> Axis:
    return Axis(axis.size + (out - axis.out) * axis.stride, out, *axis[2:])


def _like(axis: Axis, near: int, trait: Callable[[Axis], Any]) -> Axis:
    """The axis at the length nearest to `near` that has the same `trait`."""
    wanted, outs = trait(axis), (near + step * sign for step in itertools.count() for sign in (1, -1))
    return next(found for out in outs if out >= SHORTEST and trait(found := _resized(axis, out)) == wanted)


def _line(axis: Axis, positions: int, contiguous: bool) -> Axis:
    """Along memory, kernels tell apart vectors of up to 8 elements and boxes of 64; leftover input matters little."""
    axis = axis._replace(size=axis.size - max(-axis.after - 1, 0) // 8 * 8)
    return _like(axis, positions, lambda a: contiguous and [n % 64 == 0 or -math.gcd(n, 8) for n in a[:2]])


def _box(axes: list[Axis], positions: int, contiguous: bool) -> list[Axis]:
    """Several axes would make too many classes of a line's traits. These only ask whether strides divide the input,
    and whether rows, or else planes, are whole vectors."""
    if any(axis.size % axis.stride for axis in axes):
        axes = [a._replace(size=a.size + a.after - (a.before or -1)) if a.stride > 1 else a for a in axes]
    outs, found = [axis.out for axis in axes], list[Axis]()
    for count, axis in reversed([*enumerate(axes, 1)]):
        near = axis.out if axis.out < WIDE else max(round(positions ** (1 / count)), WIDE + 1)
        near = _range(near, 1)[0] if count > 1 else max(positions, SHORTEST)
        if not contiguous or math.prod(outs[count:]) % 8 == 0:
            found.insert(0, _resized(axis, near))
        elif found:
            found.insert(0, _resized(axis, round_up(near, 8) + (math.prod(outs[count - 1 :]) % 8 != 0)))
        else:
            found.insert(0, _like(axis, near, lambda a: [n % 8 == 0 for n in a[:2]]))
        positions //= found[0].out
    return found


@lru_cache(MOST_ROUTES)
def _typical(axes: tuple[Axis, ...], contiguous: bool) -> tuple[Axis, ...] | None:
    """Axes with about as many positions, and aligned alike if space is `contiguous` in some view. None for sizes that
    are worth a search of their own: small ones, and round and square ones, which seldom vary."""
    long = [axis for axis in axes if axis.out >= SHORTEST]
    outs = [axis.out for axis in long]
    if math.prod(outs) < FEWEST or any(axis.size + axis.after < 1 for axis in long):
        return None
    for sizes in outs, [axis.size for axis in long]:
        if all(n == _range(n, RANGES)[1] for n in sizes) or sizes[-2:-1] == sizes[-1:]:
            return None
    positions = _range(math.prod(outs), RANGES)[0]  # at a range's round end, some tiles would fit by luck
    found = iter(_box(long, positions, contiguous) if long[1:] else [_line(long[0], positions, contiguous)])
    return tuple(next(found) if axis.out >= SHORTEST else axis for axis in axes)


def _main_part(problem: Any) -> Conv | Gather:
    return problem.conv if type(problem) is ConvPass else parts_of(problem)[0]


def _representative(problem: Any, apart: Apart) -> Shape | None:
    """The `sizes` of the member that is searched for a problem's class."""
    if type(problem) is Gemm:
        sizes = tuple(n if n < WIDE or n == _range(n, 1)[1] else _range(n, 1)[0] + n % 8 for _, n in apart.sizes)
        return sizes if sizes != tuple(n for _, n in apart.sizes) else None
    main = _main_part(problem)
    if isinstance(main, Conv):
        views, axes = (main.x, main.y), main.axes
    else:
        views = main.result, main.source or main.result
        axes = tuple(Axis(n, n, 1, 1, 1, 0) for n in max(views, key=lambda view: view.size).shape[2:])
    typical = _typical(axes, any(view.strides[-1:] == (1,) for view in views))
    if typical is None:
        return None
    known = {}
    for i, (old, new) in enumerate(zip(axes, typical), -len(axes)):
        known[i, old.size], known[i, old.out] = new.size, new.out
    return tuple(
        [known.get(size) or (size[1] if size[1] < SHORTEST else _range(size[1], 1)[0]) for size in apart.sizes]
    )


def _arrays_bytes(problem: Any) -> int:
    """As `bytes`, but what the gradients of one call share counts once."""
    if type(problem) is not Together:
        return problem.bytes
    return sum({view.buffer: view.nbytes for part in problem.parts for view in part if type(view) is View}.values())


@lru_cache(MOST_ROUTES)
def _route(
    outline: Any, sizes: Shape, device: Any, algorithms: Sequence[Algorithm], limit: Limit, search: Search
) -> Route | None:
    """The choices of a full search, or None if it fails, which the problems that it stands for need not."""
    problem = Filled(outline, sizes).problem
    try:
        return search(Planner(device, algorithms, limit.of(_arrays_bytes(problem))), problem).route
    except (NoFit, Error):
        return None


def guide(
    problem: Any, planner: Planner, limit: Limit, apart: Apart | None = None, search: Search = _best
) -> Route | None:
    """The choices made for a problem's class of sizes, if it has one."""
    if not (apart or type(problem) in SPATIAL) or type(problem) is Pass or planner.forced:
        return None
    sizes = _representative(problem, apart := apart or Apart(problem))
    return _route(apart.outline, sizes, planner.device, planner.algorithms, limit, search) if sizes else None


def schedule_for(
    problem: Any, planner: Planner, limit: Limit, varying: tuple[type, ...] = SPATIAL, search: Search = _best
) -> Schedule:
    """The planner's best within the `guide`; quickly, once the layer has met sizes like these. A problem of none of
    the `varying` kinds is searched. `search` may stand in for `Planner.best` where there is no guide.

    A layer is known by its buffers too, so they must be the same objects from one size to the next.
    """
    if type(problem) not in varying or planner.forced:
        return planner.best(problem)
    apart = Apart(problem)
    route = guide(problem, planner, limit, apart, search)
    if route is None and type(problem) is not Pass:
        return search(planner, problem)
    device, algorithms, count = planner.device, planner.algorithms, len(apart.sizes)

    def planned(room: int, *numbers: int) -> Schedule:
        filled = Filled(apart.outline, numbers[:count], iter(numbers[count:])).problem
        schedule = Planner(device, algorithms, room, guide=route).best(filled)
        _ = (
            schedule.layout,
            [(step.reads, getattr(step, "flat", None)) for step in schedule.steps],
        )  # cached, so recorded
        return schedule

    numbers = planner.limit, *apart.numbers
    schedule, place = _recordings.replay(key := (apart.outline, route, device, algorithms), numbers)
    if schedule is None:
        schedule = planned(*numbers)
        # Once a layer's sizes keep changing, the call that had to search for a route pays for its recording too.
        misses, changing = _recordings.count(place), _recordings.count(apart.outline) > 1
        due = misses == WORTH_RECORDING or (changing and place is key and misses <= 2)
        if due and len(schedule.steps) <= MOST_RECORDED_STEPS:
            _recordings.record(place, numbers, planned)
    return schedule
