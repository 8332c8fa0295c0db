"""Which values go through memory. All others are computed again by each pass that uses them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..problem.symbols import distinct
from .epilogues import Fused, fused_convolutions
from .values import INLINE, REDUCTIONS, VIEWS, Value, ancestors

MOST_LEAVES = 6  # tensors that one value reads; more take too many registers


class Saved(NamedTuple):
    """What a backward pass is given: values in memory, of which a pass computes the `recomputed` rather than load."""

    values: tuple[Value, ...] = ()
    recomputed: frozenset[Value] = frozenset()


def is_cast_filter(value: Value) -> bool:
    """A weight under autocast. It is not kept for the backward pass, which packs the weight itself in another order."""
    cast = value.op == "copy" and value.args[0].shape == value.shape
    return cast and value in value.graph.filters and base_of(value.args[0]).op == "input"


def base_of(value: Value) -> Value:
    return base_of(value.args[0]) if value.op in VIEWS else value


class Storage:
    """Decides for the values that `results` need. `needed` ones may be asked for later, so no epilogue skips them.

    Afterwards `values` lists all in order, `stored` are those with memory, and `fused` are the convolutions' results.
    """

    def __init__(self, results: Iterable[Value], saved: Saved = Saved(), needed: Collection[Value] = ()) -> None:  # noqa: B008
        results, self.given = list(results), set(saved.values)
        self._unloaded = saved.recomputed
        values = ancestors(results, self.given - saved.recomputed)
        self.users: dict[Value, list[Value]] = defaultdict(list)
        for value in values:
            for arg in dict.fromkeys(value.args) if self._is_computed(value) else ():
                self.users[arg].append(value)
        own = [value for value in values if value not in self.given]
        self.fused: dict[Value, Fused] = fused_convolutions(own, self.users, {*results, *needed})
        skipped = {value for fused in self.fused.values() for value in fused.inner}
        self.values = [value for value in values if value not in skipped]
        self.stored = {value for value in self.values if value.op not in INLINE} | {*results, *self.fused}
        self.stored.update(arg for value in own if value not in skipped for arg in self.memory_args(value))
        self.stored = (self.stored | self.given) - self._unloaded | {*results}
        self.leaves: dict[Value, frozenset[Value]] = {}
        self.channels: dict[Value, int] = {}
        first_use = self._first_uses()
        for value in self.values:
            self._settle(value, first_use)

    def _is_computed(self, value: Value) -> bool:
        return value not in self.given or value in self._unloaded

    def inline_args(self, value: Value) -> Sequence[Value]:
        return value.inline_args if self._is_computed(value) and value not in self.fused else ()

    def memory_args(self, value: Value) -> Sequence[Value]:
        return self.fused[value].args if value in self.fused else value.memory_args if self._is_computed(value) else ()

    def _first_uses(self) -> dict[Value, int]:
        """For each value, how many kernels must run one after another before the first pass that computes it."""
        ready: dict[Value, int] = {}
        for value in self.values:
            waits = [ready[arg] + 1 for arg in self.memory_args(value) if base_of(arg).op != "input"]
            ready[value] = max([0, *waits, *(ready[arg] for arg in self.inline_args(value))]) + (value.op in REDUCTIONS)
        first: dict[Value, int] = {}
        for value in reversed(self.values):
            later = () if value in self.stored else (first[user] for user in self.users[value] if user in first)
            first[value] = min(later, default=ready[value] - (value.op in REDUCTIONS))
        return first

    def _settle(self, value: Value, first_use: dict[Value, int]) -> None:
        """Note what a pass that computes the value reads and how many channels it spans; store it if that pays."""
        args, own = self.inline_args(value), value.shape[1] if len(value.shape) > 1 else 1
        spans = [own, *(arg.shape[1] if arg in self.stored else self.channels[arg] for arg in args if arg.shape[1:])]
        if (
            len(distinct([1, *spans])) > 2 or value.op in REDUCTIONS
        ):  # a sum over channels that this pass would not span
            self.stored.update(arg for arg in args if arg.shape[1:] and self.channels[arg] != arg.shape[1])
            spans = [own]
        self.channels[value] = max(spans)
        reads = [{arg} if arg in self.stored else self.leaves[arg] for arg in args]
        leaves = self.leaves[value] = frozenset({value} if value.op == "take" else ()).union(*reads)
        if value in self.stored or value in self.given or value not in value.graph.tensors or value.dtype == "bool":
            return
        again = len({first_use[user] for user in self.users[value]}) - 1
        tensors = {leaf.source for leaf in self.big_leaves(value)}
        if again * sum(leaf.nbytes for leaf in leaves) > (again + 1.25) * value.nbytes or len(tensors) >= MOST_LEAVES:
            self.stored.add(value)

    def big_leaves(self, value: Value) -> list[Value]:
        """Those that are not broadcast."""
        size = value.args[0].size if value.op in REDUCTIONS else value.size
        return [leaf for leaf in self.leaves[value] if leaf.size >= size]

    def saved_for(self, later: Sequence[Value]) -> Saved:
        """What must be kept for the `later` values, which are made from these but are not among them."""
        own = set(later)
        whole = [arg for value in later for arg in value.memory_args if arg not in own]
        parts = [arg for value in later for arg in value.inline_args if arg not in own]
        loaded, direct = self._kept(parts), self._kept([*whole, *parts])
        # A pass that reads a norm's input anyway gets the activation from it, and reads one tensor less.
        recomputed = frozenset(
            value
            for value in loaded
            if value.op in INLINE and value not in self.fused
            if len(big := self.big_leaves(value)) == 1 and big[0] in direct
        )
        return Saved(tuple(self._kept(whole) | self._kept([*parts, *recomputed], recomputed)), recomputed)

    def _kept(self, values: Iterable[Value], recomputed: Collection[Value] = ()) -> dict[Value, None]:
        kept: dict[Value, None] = {}
        seen, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                cheap = value.op in VIEWS or value in recomputed or is_cast_filter(value)
                if value.op == "input" or (value in self.stored and not cheap):
                    kept[value] = None
                else:
                    kept |= self._kept(value.memory_args)
                    pending += value.inline_args
        return kept
