"""A convolution's spatial axis shared among ranks: what each computes, and whose inputs it needs.

Every rank can work all of this out alone, so all agree on who sends what, and on any error, without a message.
"""

from typing import NamedTuple

from ..errors import ArgumentError
from .convolution_call import ConvCall
from .records import Axis
from .sliding import Track
from .views import cdiv


class Piece(NamedTuple):
    """`length` positions from `start` of rank `owner`'s shard, which lie from `at` in a window."""

    owner: int
    start: int
    length: int
    at: int


class Window(NamedTuple):
    """The inputs from which one rank computes its `outputs`, and the padding, negative to crop, around them."""

    pieces: tuple[Piece, ...]
    length: int
    padding: tuple[int, int]
    outputs: int


def chunk(size: int, ranks: int, rank: int) -> range:
    """A rank's positions, as `torch.chunk` deals them: the last shards may be short or empty."""
    each = cdiv(size, ranks)
    return range(min(rank * each, size), min((rank + 1) * each, size))


def _pieces(begin: int, stop: int, size: int, ranks: int) -> tuple[Piece, ...]:
    """Positions outside the axis wrap around."""
    pieces, position = [], begin
    while position < stop:
        owner, start = divmod(position % size, cdiv(size, ranks))
        length = min(len(chunk(size, ranks, owner)) - start, stop - position)
        pieces.append(Piece(owner, start, length, position - begin))
        position += length
    return tuple(pieces)


def _window(call: ConvCall, axis: Axis, ranks: int, rank: int) -> Window:
    size, out = (axis.out, axis.size) if call.transposed else (axis.size, axis.out)
    track = Track(call.transposed, axis.span, axis.stride, axis.before, axis.after, axis.mode)
    outputs = chunk(out, ranks, rank)
    if not outputs:  # one output from zeros, to be dropped, keeps this rank in the backward pass
        return Window((), 1 if call.transposed else axis.span, (0, 0), 0)
    position = track.origin + outputs.start * track.pitch
    end = position + (len(outputs) - 1) * axis.stride + axis.span
    begin, stop = (position, end) if track.mode == "circular" else track.inputs(position, len(outputs), size)
    if track.mode == "reflect" and end > size:
        begin = min(begin, 2 * size - end - 1)
    local = track.axis(axis, position, len(outputs), begin, stop)
    return Window(_pieces(begin, stop, size, ranks), stop - begin, (local.before, local.after), len(outputs))


def windows(call: ConvCall, axis: Axis, number: int, ranks: int) -> list[Window]:
    """Each rank's window along spatial axis `number`."""
    size = axis.out if call.transposed else axis.size
    found = [_window(call, axis, ranks, rank) for rank in range(ranks)]
    holders = cdiv(size, cdiv(size, ranks))
    for rank, window in enumerate(found):
        near = {rank - 1, rank, rank + 1} | ({0, holders - 1} if axis.mode == "circular" else set())
        if far := [piece.owner for piece in window.pieces if piece.owner not in near]:
            sizes = [len(chunk(size, ranks, other)) for other in range(ranks)]
            raise ArgumentError(
                f"{call.name}: the shards of spatial axis {number}, of sizes {sizes}, are thinner than the halo: "
                f"rank {rank} would need inputs from rank {far[0]}, which is not its neighbour. "
                "Use fewer ranks or shard a longer axis"
            )
    return found
