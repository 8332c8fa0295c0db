"""One chunk of a streamed convolution, as copies and convolutions over a history that is updated in place."""

from typing import NamedTuple

from .calls import Operands, Resolved, common_dtype, given, lift
from .convolution_call import ConvCall
from .records import Conv, Gather, InOrder
from .sliding import Slide, Track, resized
from .views import Spec, View, temporary


class StreamCall(NamedTuple):
    """`whole` is the convolution that would make the chunk's outputs of the history and the chunk joined.

    Only the outputs at the seam read a joined copy, made in the room behind the history; the others read the chunk
    where it lies. A chunk that completes no output has no `whole`.
    """

    whole: ConvCall | None
    rank: int
    track: Track
    slide: Slide

    @property
    def name(self) -> str:
        return "stream"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("input", "weight", "history", "bias", "residual")

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, "input", "history")
        dtype = common_dtype(self.name, named)
        chunk, history = (lift(View.of(name, named[name]), self.rank) for name in ("input", "history"))
        if self.whole is None:
            nothing = Spec((0,), dtype)
            buffers = chunk.buffer, history.buffer, View.of("output", nothing).buffer
            return Resolved(InOrder(tuple(self._keeping(chunk, history))), buffers, (nothing,))
        held, start, length, count, _ = self.slide
        begin, stop = self.track.inputs(start, count, held + length)
        joined = Spec(resized(named["input"].shape, self.rank, stop - begin), dtype)
        conv, (_, weight, *others), results = self.whole.resolve([joined, specs[1], None, *specs[3:]], precision, out)
        assert isinstance(conv, Conv)
        parts = [*self._convolving(conv, chunk, history), *self._keeping(chunk, history)]
        return Resolved(InOrder(tuple(parts)), (chunk.buffer, weight, history.buffer, *others), results)

    def _part(self, view: View, start: int, count: int) -> View:
        return view.narrow(5 - self.rank, start, count)

    def _convolving(self, conv: Conv, chunk: View, history: View) -> list[Conv | Gather]:
        track, (held, start, length, total, _), axis = self.track, self.slide, 3 - self.rank
        seam = track.seam(self.slide)
        parts: list[Conv | Gather] = []
        for source, offset, first, count in (history, 0, 0, seam), (chunk, held, seam, total - seam):
            if count == 0:
                continue
            position = start + first * track.pitch
            begin, stop = track.inputs(position, count, held + length)
            if source is history and stop > held:
                parts.append(Gather.copy(self._part(chunk, 0, stop - held), self._part(history, held, stop - held)))
            before = list(conv.before)
            before[axis] = track.axis(conv.axes[axis], position, count, begin, stop).before

            def outputs(view: View, first: int = first, count: int = count) -> View:
                return self._part(view, first, count)

            read, written = self._part(source, begin - offset, stop - begin), outputs(conv.result)
            x, y = (written, read) if track.transposed else (read, written)
            parts.append(conv._replace(x=x, y=y, before=tuple(before), epilogue=conv.epilogue.map(outputs)))
        return parts

    def _keeping(self, chunk: View, history: View) -> list[Gather]:
        """Move what later outputs need to the front of the history."""
        held, _, length, _, drop = self.slide
        old, skipped = max(held - drop, 0), max(drop - held, 0)
        copies = []
        if old and drop:
            source = self._part(history, drop, old)
            if old > drop:  # the two ranges overlap
                order = sorted(range(5), key=lambda i: -source.strides[i])
                copies.append(Gather.copy(source, source := temporary("history", source.shape, source.dtype, order)))
            copies.append(Gather.copy(source, self._part(history, 0, old)))
        if new := length - skipped:
            copies.append(Gather.copy(self._part(chunk, skipped, new), self._part(history, old, new)))
        return copies
