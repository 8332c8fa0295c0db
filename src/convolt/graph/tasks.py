"""Plans a graph's problems: each distinct one once, and with the work on weights taken out and done in batches."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ..backends import backend
from ..errors import ArgumentError
from ..planning import Algorithm, NoFit, Planner, Schedule, Step, lay_out
from ..planning.outlines import SPATIAL
from ..planning.rewrites.frozen import FROZEN
from ..planning.sizes import Limit, schedule_for
from ..problem import Buffer, Conv, Epilogue, Gather, Gemm, Index, Problem, View, views_of
from ..problem.expression import Expression
from ..problem.passes import ConvPass, Gathers, conv_of
from ..problem.views import stand_in
from ..problem.winograd import FilterTransform
from ..runtime import routes
from ..runtime.program import workspace_limit
from ..settings import Options
from .vetting import Vetting

MOST_PLANS = 4096
EARLY_BYTES = 64 << 20  # of weights packed ahead of their layers, which bounds the memory that this costs
LATE_BYTES = 24 << 20  # of partial gradients that wait for their sum, and should still be in the L2 by then
_PLAIN = Epilogue()
Binding = Mapping[Buffer, tuple[Buffer, int]]


class Task:
    """Launches over stand-in buffers, and the real buffer and byte offset of each."""

    def __init__(self, steps: tuple[Step, ...], binding: Binding) -> None:
        self.steps, self.binding = steps, binding
        self.reads = [binding[buffer][0] for step in steps for buffer in step.reads]
        self.writes = [binding[buffer][0] for step in steps for buffer in step.writes]


class Borrowed(Task):
    """A convolution, with its epilogue, that the framework's own kernel runs."""

    def __init__(self, conv: Conv) -> None:
        self.conv, self.steps, self.writes = conv, (), [conv.result.buffer]
        self.reads = [view.buffer for view in views_of(conv) if view is not conv.result]
        self.binding = {buffer: (buffer, 0) for buffer in (*self.reads, *self.writes)}


class Loose(NamedTuple):
    """A gather that has no launch yet, because it may share one; or a filter's transform, which may run only once."""

    gather: Gather | FilterTransform

    @property
    def reads(self) -> list[Buffer]:
        epilogue = getattr(self.gather, "epilogue", _PLAIN)
        return [view.buffer for view in (self.gather.source, *(() if epilogue == _PLAIN else epilogue.views)) if view]

    @property
    def writes(self) -> list[Buffer]:
        return [self.gather.result.buffer]


Item = Task | Loose


def mapped(record: Any, change: Callable[[View], View]) -> Any:
    """A problem with each of its views changed."""
    kind = type(record)
    if kind is View:
        return change(record)
    if kind is Expression or kind is Index:
        return record
    return tuple.__new__(kind, [mapped(item, change) if isinstance(item, tuple) else item for item in record])


def canonical(problem: Any, weight: View | None = None) -> tuple[Any, dict[Buffer, tuple[Buffer, int]]]:
    """The problem over stand-in buffers, which is the same for all layers of one shape."""
    binding: dict[Buffer, tuple[Buffer, int]] = {}
    stand_ins: dict[tuple[Buffer, int], Buffer] = {}

    def change(view: View) -> View:
        place = view.buffer, view.offset * view.itemsize
        if (buffer := stand_ins.get(place)) is None:
            align = view.align if view.offset else view.buffer.align
            buffer = stand_ins[place] = stand_in("weight" if view is weight else f"#{len(binding)}", align)
            binding[buffer] = place
        return View(buffer, *view[1:4])

    return mapped(problem, change), binding


def _loosened(problem: Gather | FilterTransform, planner: Planner) -> Iterator[Schedule]:
    if "weight" not in (view and view.buffer.name for view in problem[:2]):
        return
    if isinstance(problem, FilterTransform) and problem.exponents and problem.source.size <= problem.source.reach[1]:
        # Only some of a weight's taps, as a video's first frames need. Kept, these would lie beside the whole filter's
        # transform, which is up to 8 times the weight already.
        yield planner.without("loose", FROZEN.name).best(problem)
    elif isinstance(problem, FilterTransform):
        yield Schedule((Loose(problem),), planner.without("loose").best(problem).cost)
    elif problem.epilogue == Epilogue():
        yield Schedule((Loose(problem),), problem.bytes / planner.device.bandwidth)


@cache
def _algorithms(frozen: bool) -> tuple[Algorithm, ...]:
    loose = Algorithm("loose", (Gather, FilterTransform), _loosened, when="instead")
    return loose, *[FROZEN] * frozen, *backend("cuda").ALGORITHMS


@lru_cache(MOST_PLANS)
def _schedule(problem: Problem, device: Any, options: Options) -> tuple[Schedule, Planner]:
    if isinstance(problem, Gemm):  # attention's, whose sizes follow the image's: an outline needs two batch axes
        problem = mapped(problem, lambda view: view.insert(0, *[1] * (4 - len(view.shape))))
    convolves = isinstance(problem, Conv | ConvPass)
    limit = workspace_limit(options, device) if convolves or isinstance(problem, Gemm) else Limit(2**62)
    planner = Planner(device, _algorithms(options.frozen), limit.of(problem.bytes))
    for forced in dict.fromkeys((options.algorithm if convolves else None, None)):
        try:
            planner = Planner(device, planner.algorithms, planner.limit, forced)
            return schedule_for(problem, planner, limit, (*SPATIAL, Gemm), routes.search), planner
        except NoFit:
            continue
    raise ArgumentError(f"fuse: no algorithm serves a layer on {device.target} within workspace_limit={planner.limit}")


class Tasks:
    """Plans for one device, and hands launches to `begin` as soon as it knows of them. A layer that has `lost` its
    race is borrowed."""

    def __init__(
        self, device: Any, options: Options, begin: Callable[[Sequence[Step]], None], lost: Callable[..., bool] | None
    ) -> None:
        self.device, self.options, self.vetting, self._begin, self._lost = device, options, Vetting(), begin, lost

    def items(self, problem: Problem, loosen: bool = True) -> list[Item]:
        if loosen and isinstance(problem, Gather):
            return [Loose(problem)]
        conv = conv_of(problem)
        general, binding = canonical(problem, conv.w if isinstance(conv, Conv) else None)
        schedule, planner = _schedule(general, self.device, self.options)
        if not isinstance(problem, FilterTransform):  # whose kernels are checked with its convolution's
            schedule = self.vetting.schedule(general, schedule, planner)
        items = list(self._bound(schedule.steps, binding))
        if self._lost and isinstance(conv, Conv) and self._lost(problem, items, schedule.cost):
            return [Borrowed(conv), *(self.items(problem.after) if isinstance(problem, ConvPass) else ())]
        return items

    def _bound(self, steps: Sequence[Step], binding: dict[Buffer, tuple[Buffer, int]]) -> Iterator[Item]:
        # What a loose gather touches outlives the schedule's workspace.
        shared = {b for step in steps if isinstance(step, Loose) for b in (*step.reads, *step.writes) if b.nbytes}
        binding |= {buffer: (Buffer(buffer.name, nbytes=buffer.nbytes), 0) for buffer in shared}
        offsets, nbytes = lay_out(steps, shared)
        workspace = Buffer("workspace", nbytes=nbytes)
        binding |= {buffer: (workspace, offset) for buffer, offset in offsets.items()}

        def real(view: View) -> View:
            buffer, offset = binding[view.buffer]
            return View(buffer, *view[1:4], view.offset + offset // view.itemsize)

        run: list[Step] = []
        for step in (*steps, None):
            if run and (step is None or isinstance(step, Loose)):
                self._begin(run)
                yield Task(tuple(run), binding)
                run = []
            if isinstance(step, Loose):
                yield Loose(mapped(step.gather, real))
            elif step:
                run.append(step)

    def launched(self, gathers: Sequence[Loose]) -> list[Task]:
        parts: Any = tuple(loose.gather for loose in gathers)
        found: Any = self.items(Gathers(parts) if parts[1:] else parts[0], loosen=False) if parts else []
        return found


def without_casts(items: Sequence[Item], results: Collection[Buffer]) -> list[Item]:
    """A gather that packs a cast weight reads the weight itself, and a cast that is then unread is dropped."""
    casts: dict[Buffer, View] = {}
    changed: list[Item] = []
    for item in items:
        if isinstance(item, Loose) and isinstance(item.gather, Gather) and (source := item.gather.source):
            result = item.gather.result
            if original := casts.get(source.buffer):
                source = original.restrided(source.shape, source.strides, source.offset)
                item = Loose(item.gather._replace(source=source))
            elif result.buffer.name.startswith("cast") and item.gather == Gather.copy(source, result):
                casts[result.buffer] = source
        changed.append(item)
    unread = casts.keys() - {buffer for item in changed for buffer in item.reads} - set(results)
    return [item for item in changed if unread.isdisjoint(item.writes)]


def from_constants(items: Sequence[Item], constants: Collection[Buffer]) -> tuple[list[Loose], list[Item]]:
    """The gathers whose temporaries depend on the `constants` alone, and all other items."""
    writers, known = Counter(buffer for item in items for buffer in set(item.writes)), set(constants)
    early, others = [], []
    for item in items:
        alone = isinstance(item, Loose) and item.writes[0].nbytes and writers[item.writes[0]] == 1
        if isinstance(item, Loose) and alone and item.reads and known.issuperset(item.reads):
            early.append(item)
            known.update(item.writes)
        else:
            others.append(item)
    return early, others


def batched(
    items: Sequence[Item], weights: Collection[Buffer], gradients: Collection[Buffer], tasks: Tasks
) -> list[Task]:
    """Gathers from `weights` move up to the first of their batch, and gathers into `gradients` down to the last."""
    ahead = from_constants(items, weights)[0]
    early = {id(item) for item in ahead if item.reads[0] in weights and isinstance(item.gather, Gather)}
    touches = Counter(buffer for item in items for buffer in {*item.reads, *item.writes})
    order: list[Task | list[Loose]] = []
    packs: list[Loose] = []
    sums: list[Loose] = []
    for item in items:
        if isinstance(item, Task):
            order.append(item)
        elif id(item) in early:
            if not packs or sum(pack.gather.result.nbytes for pack in (*packs, item)) > EARLY_BYTES:
                order.append(packs := [])
            packs.append(item)
        elif item.writes[0] in gradients and touches[item.writes[0]] == 1:
            sums.append(item)
            if sum(loose.gather.bytes for loose in sums) > LATE_BYTES:
                order.append(sums)
                sums = []
        else:
            order.append([item])
    return [
        task for entry in (*order, sums) for task in ([entry] if isinstance(entry, Task) else tasks.launched(entry))
    ]
