"""Where stored values lie. Channels-last by default; and where the next thing to happen to a value is a copy into a
concatenation or a result, it is written there in the first place."""

import math
from collections.abc import Mapping
from itertools import accumulate

from ..problem import Buffer, View, temporary
from ..problem.views import Shape, channels_last_order
from .storage import Storage, is_cast_filter
from .values import Value, inverse


def fresh(value: Value) -> View:
    order = channels_last_order(len(value.shape)) if len(value.shape) > 2 else None
    return temporary(f"{value.op} {value.number}", value.shape, value.dtype, order)


def is_channels_last(view: View) -> bool:
    """Whether the layout is as good as a `fresh` one for whatever else reads it."""
    return len(view.shape) < 3 or view.strides[1] == 1 or view.size == view.shape[0] * view.shape[1]


def alike(value: Value, source: View) -> View:
    """Room for a cast of `source` with the same strides, so that what reads the cast can read the source instead."""
    view = source._replace(dtype=value.dtype, offset=0)
    return view._replace(buffer=Buffer(f"cast {value.number}", nbytes=(view.reach[1] + 1) * view.itemsize))


def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in the same order, if strides can walk them."""
    axis = 0
    sizes = list(shape)
    while sizes:
        # The shortest runs of old and of new axes that hold equally many elements
        count, stop = 1, axis
        while (have := math.prod(view.shape[axis:stop])) != (want := math.prod(sizes[:count])):
            stop, count = stop + (have < want), count + (have > want)
        merged = view.merge(axis, stop)
        if merged is None:
            return None
        view, axis, sizes = merged.split(axis, *sizes[:count]), axis + count, sizes[count:]
    return view.restrided(shape, view.strides[:axis])


def same_place(a: View, b: View) -> bool:
    walks = [[stride for n, stride in zip(view.shape, view.strides) if n > 1] for view in (a, b)]
    return a.buffer is b.buffer and a.offset == b.offset and walks[0] == walks[1]


def viewed(value: Value, source: View) -> View | None:
    """One of the `VIEWS`, given where its argument lies."""
    if value.op == "reshape":
        return reshaped(source, value.shape)
    if value.op == "permute":
        return source.permute(*value.detail)
    if value.op == "expand":
        return source.broadcast(value.shape)
    axis, start, step = value.detail
    return source.narrow(axis, start, value.shape[axis], step)


def parts_of(value: Value, whole: View) -> list[tuple[Value, View]]:
    """A concatenation's parts, and where each belongs."""
    sizes = [part.shape[value.detail] for part in value.args]
    return [(part, whole.narrow(value.detail, *cut)) for part, *cut in zip(value.args, accumulate([0, *sizes]), sizes)]


def _already_joined(value: Value, wanted: Mapping[Value, View]) -> View | None:
    """Where a concatenation lies if its parts are neighbours in a longer one, as a dense block's are."""
    if value.op != "cat" or not all(part in wanted for part in value.args):
        return None
    whole = wanted[value.args[0]]._replace(shape=value.shape)
    return whole if all(same_place(view, wanted[part]) for part, view in parts_of(value, whole)) else None


def destinations(storage: Storage, results: Mapping[Value, View]) -> dict[Value, View]:
    """The places that values are wanted in. Of several concatenations, the first that holds a value gets it."""
    wanted = dict(results)

    def want(value: Value, view: View | None) -> None:
        free = value not in results and value not in storage.given and value.op not in ("input", "narrow")
        if view and free and (len(storage.users[value]) == 1 or is_channels_last(view)):
            wanted[value] = view

    for value in reversed(storage.values):
        if value in storage.given or is_cast_filter(value):
            continue
        if value.op == "cat" or (value.op == "reshape" and value.args[0].op in ("cat", "gather")):
            wanted.setdefault(value, _already_joined(value, wanted) or fresh(value))
        if value not in wanted:
            continue
        if value.op == "cat":
            for part, view in parts_of(value, wanted[value]):
                want(part, view)
        elif value.op in ("permute", "reshape"):
            source, view = value.args[0], wanted[value]
            turns = value.op == "permute"
            want(source, view.permute(*inverse(value.detail)) if turns else reshaped(view, source.shape))
    return wanted
