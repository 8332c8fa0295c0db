"""From sizes and a padding argument to the `Axis` of each spatial dimension."""

from ..errors import ArgumentError
from .arguments import Pairs, exceeds
from .records import Axis, Modes, each_mode
from .views import Shape

UNIT = Axis(size=1, out=1, taps=1, stride=1, dilation=1, before=0)


def convolution_axes(
    op: str, sizes: Shape, taps: Shape, stride: Shape, dilation: Shape, padding: str | Pairs, modes: Modes = "zeros"
) -> tuple[Axis, ...]:
    axes = []
    for i, (size, t, s, d, mode) in enumerate(zip(sizes, taps, stride, dilation, each_mode(modes, len(sizes)))):
        span = d * (t - 1) + 1
        if not isinstance(padding, str):
            before, after = padding[i]
        elif padding == "causal" and i == 0:
            before, after = span - 1, 0
        else:
            total = span - 1 - (size - 1) % s
            if span < s:  # max(total, 0), without a branch that tracing would fix for all sizes
                total = (total + abs(total)) // 2
            before, after = total // 2, total - total // 2
        padded = before + size + after
        if padded < span:
            raise ArgumentError(
                f"{op}: the filter is larger than the padded input on spatial axis {i}: "
                f"it spans {span} (size {t}, dilation {d}) and the input, padded, has {padded}"
            )
        if exceeds(longest := max(before, 0) + size + max(after, 0)):
            raise ArgumentError(f"{op}: spatial axis {i} has {longest} elements when padded; the limit is 2^31 - 1")
        most = {"reflect": size - 1, "circular": size}.get(mode, 0)
        if mode != "zeros" and (mode != "replicate" or size == 0) and max(before, after) > max(most, 0):
            raise ArgumentError(
                f"{op}: {mode} padding on spatial axis {i} of size {size} can be at most {most}, got {(before, after)}"
            )
        axes.append(Axis(size, (padded - span) // s + 1, t, s, d, before, mode))
    return tuple(axes)


def transposed_axes(
    op: str, sizes: Shape, taps: Shape, stride: Shape, dilation: Shape, padding: str | Pairs, extra: Shape
) -> tuple[Axis, ...]:
    """The axes of the convolution whose data gradient this is: `out` is the input's size here."""
    axes = []
    for i, (size, t, s, d, e) in enumerate(zip(sizes, taps, stride, dilation, extra)):
        span = d * (t - 1) + 1
        if e >= max(s, d):
            raise ArgumentError(
                f"{op}: output_padding must be smaller than stride or dilation, "
                f"got {e} with stride {s} and dilation {d} on spatial axis {i}"
            )
        full = (size - 1) * s + span
        if isinstance(padding, str):
            if e:
                raise ArgumentError(
                    f"{op}: padding={padding!r} fixes the size; expected no output_padding, got {extra}"
                )
            before, kept = 0 if padding == "causal" and i == 0 else max(span - s, 0) // 2, size * s
        else:
            before, kept = padding[i][0], full + e - sum(padding[i])
        if kept <= 0:
            raise ArgumentError(
                f"{op}: the output would have size {kept} on spatial axis {i}, expected at least 1 "
                f"(input {size}, filter {t}, stride {s}, dilation {d}, padding {padding})"
            )
        if exceeds(full):
            raise ArgumentError(f"{op}: spatial axis {i} has {full} elements before cropping; the limit is 2^31 - 1")
        axes.append(Axis(kept, size, t, s, d, before))
    return tuple(axes)


def lifted(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return (UNIT,) * (3 - len(axes)) + axes
