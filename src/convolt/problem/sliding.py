"""Which outputs each chunk of a stream completes, and which inputs must be kept for later ones.

All of it is along the first spatial axis. Inputs are counted from the start of the history, which the chunk follows.
An output's position is where its window starts, or for a transposed convolution its index before cropping.
"""

from typing import NamedTuple

from ..errors import ArgumentError
from .convolution_call import ConvCall
from .records import Axis, each_mode
from .views import Shape, cdiv


class Slide(NamedTuple):
    """After `held` inputs come `length` more, which give `outputs` from position `start` and free `drop`."""

    held: int
    start: int
    length: int
    outputs: int
    drop: int


class Track(NamedTuple):
    """A convolution's first spatial axis. `after` is its padding, or the outputs past input * stride if transposed."""

    transposed: bool
    span: int
    stride: int
    before: int
    after: int
    mode: str

    @classmethod
    def of(cls, call: ConvCall, taps: int) -> "Track":
        span, stride = call.dilation[0] * (taps - 1) + 1, call.stride[0]
        if not isinstance(call.padding, str):
            before, after = call.padding[0]
            after = span + call.output_padding[0] - after - stride if call.transposed else after
        elif call.transposed:
            before = after = 0 if call.padding == "causal" else max(span - stride, 0) // 2
        elif call.padding == "causal":
            before, after = span - 1, 0
        elif stride == 1:
            before, after = (span - 1) // 2, span // 2
        else:
            raise ArgumentError(
                f"stream: padding='same' with stride {stride} depends on the whole length; "
                "expected 'causal', 'valid' or numbers"
            )
        mode = each_mode(call.padding_mode, call.rank)[0]
        if mode == "circular" and max(before, after) > 0:
            raise ArgumentError("stream: padding_mode='circular' needs the whole length; expected another mode")
        return cls(call.transposed, span, stride, before, after, mode)

    @property
    def origin(self) -> int:
        """The position of the first output."""
        return self.before if self.transposed else -self.before

    @property
    def pitch(self) -> int:
        """How far one output's position is from the next."""
        return 1 if self.transposed else self.stride

    @property
    def scale(self) -> int:
        """How far positions move for one input."""
        return self.stride if self.transposed else 1

    @property
    def ample(self) -> int:
        """A length that this axis accepts, with which to validate the others."""
        return self.span + abs(self.before) + abs(self.after) + 1

    @property
    def reserve(self) -> int:
        """The inputs from which the padding at the end is made."""
        return 0 if self.after <= 0 else self.after + 1 if self.mode == "reflect" else 1

    @property
    def capacity(self) -> int:
        """Room for the longest history and for the inputs that share a window with it."""
        reach = cdiv(self.span - 1, self.scale)
        waiting = cdiv(self.span - 1 - min(self.after, 0), self.scale)
        return max(waiting, self.reserve, self.before if self.mode == "reflect" else 0) + max(reach, 1)

    def first(self, position: int) -> int:
        """The first input that an output needs."""
        if self.transposed:
            return min(cdiv(position - self.span + 1, self.stride), position // self.stride)
        return position

    def inputs(self, position: int, count: int, total: int) -> tuple[int, int]:
        """The range, never empty, of the `total` inputs that `count` outputs from `position` read."""
        last = position + (count - 1) * self.pitch
        stop = last // self.stride + 1 if self.transposed else last + self.span
        begin = max(min(self.first(position), total - 1), 0)
        return begin, min(max(stop, begin + 1, 1 - position if self.mode == "reflect" else 0), total)

    def slide(self, held: int, start: int, length: int) -> Slide:
        total = held + length
        if total == 0 or (self.mode == "reflect" and total <= -start):
            count = 0
        elif self.transposed:
            count = max(total * self.stride + min(self.after, 0) - start, 0)
        else:
            count = max((total + min(self.after, 0) - start - self.span) // self.stride + 1, 0)
        drop = max(min(self.first(start + count * self.pitch), total - self.reserve), 0)
        return Slide(held, start, length, count, drop)

    def final(self, held: int, start: int) -> Slide:
        """The step that ends a stream, whose chunk is the padding."""
        if self.mode == "reflect" and held <= max(-start, self.after) > 0:
            raise ArgumentError(
                f"stream: reflect padding of {(self.before, self.after)} needs a longer input, got {held} in all"
            )
        length = cdiv(max(self.after, 0), self.scale) if held else 0
        count = self.slide(held, start, length).outputs
        if self.transposed and length:
            count = max(held * self.stride + self.after - start, 0)
        return Slide(held, start, length, count, held + length)

    def following(self, slide: Slide) -> tuple[int, int]:
        """`held` and `start` for the next chunk."""
        return (
            slide.held + slide.length - slide.drop,
            slide.start + slide.outputs * self.pitch - slide.drop * self.scale,
        )

    def seam(self, slide: Slide) -> int:
        """How many of the outputs read the history."""
        if slide.held == 0:
            return 0
        end = (slide.held - 1) * self.stride + max(self.span, self.stride) if self.transposed else slide.held
        return min(max(cdiv(end - slide.start, self.pitch), 0), slide.outputs)

    def axis(self, taps: Axis, position: int, count: int, begin: int, stop: int) -> Axis:
        """The axis of a convolution that makes these outputs of inputs `begin` to `stop`."""
        if self.transposed:
            return taps._replace(size=count, out=stop - begin, before=position - begin * self.stride)
        return taps._replace(size=stop - begin, out=count, before=begin - position)


def resized(shape: Shape, rank: int, length: int) -> Shape:
    """A shape with another length along the first of its `rank` spatial axes."""
    return (*shape[:-rank], length, *shape[len(shape) - rank + 1 :])


def with_axes(call: ConvCall, axes: tuple[Axis, ...]) -> ConvCall:
    """The call with its padding spelt out so that it has these axes."""
    return call._replace(padding=tuple((axis.before, axis.after) for axis in axes), output_padding=(0,) * call.rank)
