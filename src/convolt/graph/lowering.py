"""From values to problems: each convolution with its epilogue, and as few passes as will compute the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..problem import Conv, Epilogue, Gather, Gemm, Problem, View, temporary
from ..problem.calls import lift
from ..problem.expression import Op
from ..problem.passes import ConvPass, Moments, Pass, Running, Sums
from . import placement
from .epilogues import takes_epilogue
from .storage import Saved, Storage, base_of, is_cast_filter
from .values import INLINE, REDUCTIONS, VIEWS, Value, ancestors, expression_of, resized

MOST_OUTPUTS = 8  # of one pass


def _five_axes(view: View) -> View:
    if len(view.shape) < 2:
        view = view.insert(0, *[1] * (2 - len(view.shape)))
    return lift(view, len(view.shape) - 2)


def _with_constant_share(after: Pass) -> Pass:
    """An epilogue takes no numbers. A mean's 1 / channels is the same at any size, so it can be a constant."""
    ops, share = after.expression.ops, 1 / after.shape[1]
    if not after.expression.sums_channels or any(op.name == "take" for op in ops):
        return after
    others = [i for i, operand in enumerate(after.operands) if not (isinstance(operand, float) and operand == share)]
    steps = {i: Op("operand", (), others.index(i)) for i in others}
    ops = tuple(steps.get(op.detail, Op("constant", (), repr(share))) if op.name == "operand" else op for op in ops)
    operands = tuple(after.operands[i] for i in others)
    return after._replace(expression=after.expression._replace(ops=ops), operands=operands)


class Lowering:
    """Computes each of `results` into its view, given the `known` values' views, and runs the `effects`.

    Afterwards `problems` is the work in order, `views` says where each stored value lies, and `saved` what the `later`
    values of a backward pass will need. That pass is lowered with those as known, and told which are `recomputed`.
    """

    def __init__(
        self,
        results: Sequence[tuple[Value, View]],
        known: Mapping[Value, View],
        effects: Sequence[Value] = (),
        later: Sequence[Value] = (),
        recomputed: frozenset[Value] = frozenset(),
    ) -> None:
        backward = set(later)
        needed = {arg for value in later for arg in value.args} - backward
        whole = (base_of(arg) for value in later for arg in value.memory_args if arg not in backward)
        kept = [*effects, *(value for value in whole if not is_cast_filter(value))]
        targets, origins = self._targets(results, known, kept)
        self.storage = storage = Storage([*targets, *kept], Saved(tuple(known), recomputed), needed)
        self.saved = storage.saved_for(later)
        self.wanted = placement.destinations(storage, targets)
        self.views = dict(known)
        self.problems: list[Problem] = []
        self._readers: dict[Value, list[Value]] = defaultdict(list)
        # A result is copied out as soon as it exists, so that its source can be freed.
        times = {
            value: (origins.get(value, value).number, value.number) for value in storage.stored if value not in known
        }
        pending = sorted(times, key=times.__getitem__)
        for value in filter(self._is_pass, pending):
            for leaf in storage.leaves[value]:
                self._readers[leaf.source].append(value)
        self._outliving = {
            *targets,
            *self.saved.values,
            *(a for value in storage.values for a in storage.memory_args(value)),
        }
        for value in pending:
            self.view(value)

    @staticmethod
    def _targets(
        results: Sequence[tuple[Value, View]], known: Mapping[Value, View], kept: Sequence[Value]
    ) -> tuple[dict[Value, View], dict[Value, Value]]:
        """A value of its own for each result, which is a copy where the value is needed in another place or type."""
        values = ancestors([*(value for value, _ in results), *kept], known)
        shared = {arg for value in values if value not in known for arg in value.args}
        targets, origins = {}, {}
        for value, view in results:
            natural = placement.is_channels_last(view)
            if value in known or value in targets or value.dtype != view.dtype or (value in shared and not natural):
                origin, value = value, value.copied(view.dtype)
                origins[value] = origin
            targets[value] = view
        return targets, origins

    def _is_pass(self, value: Value) -> bool:
        return value not in self.storage.fused and (value.op in INLINE or value.op in REDUCTIONS)

    def view(self, value: Value) -> View:
        """Where a stored value lies, once the problems so far have run."""
        if value not in self.views:
            if value in self.storage.fused:
                self._convolve(value)
            elif value.op in VIEWS:
                self._look(value)
            elif value.op == "cat":
                for part, place in placement.parts_of(value, self._room(value)):
                    self._copy(self.view(part), place)
            elif value.op == "gather":
                self.problems.append(Gather(self.view(value.args[0]), self._room(value), *value.detail))
            elif value.op == "gemm":
                a, b = map(self.view, value.args)
                self.problems.append(Gemm(a, b, self._room(value), precision=value.detail))
            else:
                self._compute(value)
        return self.views[value]

    def _room(self, value: Value) -> View:
        self.views[value] = self.wanted.get(value) or placement.fresh(value)
        return self.views[value]

    def _copy(self, source: View, result: View) -> None:
        if not placement.same_place(source, result):
            self.problems.append(Gather.copy(source, result))

    def _look(self, value: Value) -> None:
        source = self.view(value.args[0])
        if view := placement.viewed(value, source):
            self.views[value] = view
        elif room := placement.reshaped(self._room(value), source.shape):
            self._copy(source, room)
        else:
            dense = temporary(f"dense {value.number}", source.shape, source.dtype)
            self._copy(source, dense)
            self.views[value] = placement.viewed(value, dense) or dense
        if value in self.wanted:
            self._copy(self.views[value], self._room(value))

    def _convolve(self, value: Value) -> None:
        fused = self.storage.fused[value]
        call, want, names, precision = fused.conv.detail
        operands = dict(zip(names, map(self.view, fused.conv.args)))
        bias, residual = (
            _five_axes(self.view(term).broadcast(value.shape)) if term else None
            for term in (fused.bias, fused.residual)
        )
        conv: Conv = call.over(want, self._room(value), precision, **operands)
        conv = conv._replace(epilogue=Epilogue(bias, residual, fused.activation))
        readers = self._readers[value]
        ready = (r for r in readers if r not in self.views and self._shape(r) == value.shape and self._is_ready(r))
        first = next((reader for reader in ready if value in self.storage.leaves[reader]), None)
        if first is None or self._is_plain_copy(first) or not takes_epilogue(fused.conv.detail):
            return self.problems.append(conv)
        group = self._companions(first)
        elsewhere = value in self._outliving or any(r not in group and r.op != "rstd" for r in readers)
        place, after = len(self.problems), self._as_pass(group)
        views = sum(isinstance(view, View) and view.buffer is conv.result.buffer for view in after.operands)
        if views == 1 and place == len(self.problems):
            self.problems.append(ConvPass(conv, _with_constant_share(after) if conv.groups == 1 else after, elsewhere))
        else:  # the pass also reads a view or a copy of the result, and so must wait for all of it
            self.problems.insert(place, conv)
            self.problems.append(after)

    def _is_available(self, value: Value) -> bool:
        return value in self.views or (value.op in VIEWS and self._is_available(value.args[0]))

    def _is_ready(self, value: Value, group: Sequence[Value] = ()) -> bool:
        """Whether a pass that stores the `group` can compute this value too."""
        sources = [leaf.source for leaf in self.storage.leaves[value] if leaf not in group or leaf.op in REDUCTIONS]
        return all(map(self._is_available, (*sources, *value.memory_args)))

    def _shape(self, value: Value) -> tuple[int, ...]:
        """Of the pass that computes a value."""
        if value.op in REDUCTIONS:
            return value.args[0].shape
        return resized(value.shape, 1, self.storage.channels[value]) if len(value.shape) > 1 else value.shape

    def _companions(self, value: Value) -> list[Value]:
        """The value, and all others that can be computed now from tensors that its pass has in registers anyway."""
        group, shape = [value], self._shape(value)
        for member in group:
            tensors = [leaf.source for leaf in self.storage.big_leaves(member)]
            others = {other for tensor in (member, *tensors) for other in self._readers[tensor]}
            for other in sorted(others, key=lambda other: other.number):
                fits = other.op != "rstd" and len(group) < MOST_OUTPUTS and self._shape(other) == shape
                fits = fits and not self._transposes(other)
                if fits and other not in self.views and other not in group and self._is_ready(other, group):
                    group.append(other)
        return group

    def _table(self, view: View) -> View:
        """(samples or 1, channels) of a view that has one number for each."""
        return view.restrided(view.shape[:2], view.strides[:2])

    def _moments(self, either: Value) -> Moments:
        width, eps, momentum = either.detail
        pair = (either.graph.add(op, either.args, either.detail, either.shape, either.dtype) for op in ("mean", "rstd"))
        mean, rstd = (self._table(self._room(value)) for value in pair)
        tracked = [self.view(arg) for arg in either.memory_args]
        return Moments(mean, rstd, width, eps, Running(tracked[0], tracked[1], momentum) if tracked else None)

    def _output(self, value: Value) -> View | Sums | Moments:
        if value.op == "sums":
            weight = self._table(self.view(value.args[1])) if value.memory_args else None
            return Sums(self._table(self._room(value)), value.detail, weight)
        return self._moments(value) if value.op in REDUCTIONS else _five_axes(self._room(value))

    def _is_plain_copy(self, value: Value) -> bool:
        return value.op == "copy" and value.args[0] in self.storage.stored and value.args[0].shape == value.shape

    def _transposes(self, value: Value) -> bool:
        """A gather does that at memory speed. A pass would not, and could no longer be an epilogue."""
        wanted = self.wanted.get(value)
        return bool(wanted and self._is_plain_copy(value) and not placement.is_channels_last(wanted))

    def _compute(self, value: Value) -> None:
        group = [value] if is_cast_filter(value) or self._transposes(value) else self._companions(value)
        if len(group) == 1 and self._is_plain_copy(value):
            self._cast(value, self.view(value.args[0]))
        elif value.op == "copy" and (value.args[0].op, value.args[0].detail) == ("constant", "0.0"):
            self.problems.append(Gather(None, self._room(value)))
        else:
            self.problems.append(self._as_pass(group))

    def _as_pass(self, group: list[Value]) -> Pass:
        results = [value.args[0] if value.op in REDUCTIONS else value for value in group]
        written = {value for value in group if value.op not in REDUCTIONS}
        expression, leaves = expression_of(results, self.storage.stored, written)
        operands: Any = tuple(leaf.detail[0] if leaf.op == "number" else _five_axes(self.view(leaf)) for leaf in leaves)
        shape = _five_axes(temporary("", self._shape(group[0]), "float32")).shape
        return Pass(shape, expression, operands, tuple(map(self._output, group)))

    def _cast(self, value: Value, source: View) -> None:
        if is_cast_filter(value) and value not in self.wanted:
            self.wanted[value] = placement.alike(value, source)
        self._copy(source, self._room(value))
