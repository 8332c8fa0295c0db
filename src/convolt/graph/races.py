"""On a GPU that the planner has not been measured on, each class of a graph's layers is timed once against the
framework's own kernel, which then serves where it is faster."""

from collections.abc import Sequence
from typing import Any

from ..problem import Buffer, Conv, View, views_of
from ..problem.passes import ConvPass, conv_of
from ..runtime import choices, tuning
from ..runtime.choices import OURS, SIDES, THEIRS
from .executable import Executable, Target
from .tasks import Borrowed, Item, Loose, Task

Layer = Conv | ConvPass
SHORTEST = 40  # microseconds; the host takes about as long to call the framework's kernel


def _extents(views: Sequence[View]) -> list[View]:
    """Of each buffer, as much as these views reach."""
    ends: dict[Buffer, View] = {}
    for view in views:
        length = view.offset + view.reach[1] + 1
        if view.buffer not in ends or length > ends[view.buffer].size:
            ends[view.buffer] = View(view.buffer, view.dtype, (length,), (1,))
    return list(ends.values())


class Races:
    """Notes the layers that have no saved choice, and times them once their kernels have been compiled and checked."""

    def __init__(self, target: Target) -> None:
        self._target, self._waiting = target, dict[Any, tuple[Layer, Sequence[Item]]]()

    def _class_of(self, layer: Layer) -> tuple[Any, ...]:
        """Layers that differ only in batch and spatial sizes, within the same powers of two."""
        conv = conv_of(layer)
        sizes = tuple((n - 1).bit_length() for n in (conv.batch, *conv.y.shape[2:]))
        geometry = conv.role, conv.w.shape, conv.stride, conv.dilation, conv.before, sizes
        fused = conv is not layer, *map(bool, conv.epilogue[:3])
        return geometry, fused, conv.dtype, conv.result.dtype, self._target.rival.versions()

    def lost(self, layer: Layer, items: Sequence[Item], cost: float) -> bool:
        """Whether the rival is known to beat these `items`, which should take `cost` microseconds."""
        conv = conv_of(layer)
        if cost < SHORTEST or conv.precision == "fastest" or not self._target.rival.serves(conv):
            return False
        winner = choices.find(self._target.device, question := self._class_of(layer), SIDES)
        if winner is None:
            self._waiting[question] = layer, items  # the latest, in case a check has replaced its kernels
        return winner == THEIRS

    def all_won(self) -> bool:
        """Times the layers met since the last call. If one has lost, the graph must be planned again."""
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return True
        tasks = [item for _, items in waiting.values() for item in items if isinstance(item, Task)]
        self._target.compile([step for task in tasks for step in task.steps])
        winners = {question: self._race(*entry) for question, entry in waiting.items()}
        saved = [choices.save(self._target.device, q, SIDES, winner) for q, winner in winners.items() if winner]
        return THEIRS not in saved

    def _race(self, layer: Layer, items: Sequence[Item]) -> str | None:
        """What would need kernels of its own is not run, and counts by its bytes: our gathers, which a graph batches,
        and the pass that would follow the rival's convolution."""
        target, conv = self._target, conv_of(layer)
        gathers = tuple(item.gather for item in items if isinstance(item, Loose))
        unrun = {OURS: sum(gather.bytes for gather in gathers), THEIRS: layer.bytes - conv.bytes}
        extents = _extents(list(views_of((layer, gathers))))
        sides: dict[str, list[Task]] = {OURS: [i for i in items if isinstance(i, Task)], THEIRS: [Borrowed(conv)]}
        runs = {side: Executable(tasks, [view.buffer for view in extents], {}, target) for side, tasks in sides.items()}
        extra = {side: nbytes / target.device.bandwidth / 1e6 for side, nbytes in unrun.items()}
        try:
            calls = target.rival.on_noise(runs, extents)
            return tuning.fastest(target.backend, target.device, target.rival.stream(), calls, extra) if calls else None
        except RuntimeError:  # there is no room, or the rival has no deterministic kernel
            return None
