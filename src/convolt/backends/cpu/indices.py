"""A convolution as three operands over ten loop indices, the same for all three passes.

The *image* is the tensor that windows slide over, and the *outputs* are those windows' positions. For a data gradient
the image is y, the filter is flipped, and an output index counts whole strides of x, each holding all the phases.
"""

from typing import NamedTuple

from ...problem import Axis, Conv, Epilogue, View, cdiv
from ...problem.phases import phases, spacings
from .staging import Operand, Span

GROUP, BATCH, FILTER, CHANNEL = range(4)  # FILTER is the outputs' channel and CHANNEL the image's
OUTS, TAPS = (4, 5, 6), (7, 8, 9)
MOST_PHASES = 16  # on one axis


class Phase(NamedTuple):
    """Output `first_out` + q * period and tap `first_tap` + j * tap_period meet at `start` + q * move + j * reach."""

    first_out: int
    outs: int
    first_tap: int
    taps: int
    start: int


class Sweep(NamedTuple):
    """One spatial axis. A forward pass or a weight gradient has one phase."""

    size: int  # of the image
    move: int
    reach: int
    period: int
    tap_period: int
    phases: tuple[Phase, ...]

    @classmethod
    def forward(cls, a: Axis) -> "Sweep":
        return cls(a.size, a.stride, a.dilation, 1, 1, (Phase(0, a.out, 0, a.taps, -a.before),))

    @classmethod
    def backward(cls, a: Axis) -> "Sweep":
        """Taps count along the flipped filter. Phases that no tap reaches are listed too: they must be written."""
        reached = {p.first: (a.taps - 1 - p.last_tap, p.taps, -p.before) for p in phases(a)}
        firsts, (tap_period, reach) = range(min(a.stride, a.size)), spacings(a)
        every = (Phase(first, cdiv(a.size - first, a.stride), *reached.get(first, (0, 0, 0))) for first in firsts)
        return cls(a.out, 1, reach, a.stride, tap_period, tuple(every))

    @property
    def outs(self) -> int:
        return self.phases[0].outs

    @property
    def taps(self) -> int:
        return max(1, *(phase.taps for phase in self.phases))

    @property
    def overhangs(self) -> bool:
        """Whether some window passes an end of the image."""
        return any(
            p.taps and (p.start < 0 or p.start + (p.outs - 1) * self.move + (p.taps - 1) * self.reach >= self.size)
            for p in self.phases
        )


class Indexed(NamedTuple):
    """The image and outputs are (group, batch, channel, D, H, W), and the filter (group, k, c, taps...)."""

    sizes: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    image: Operand
    filter: Operand
    outputs: Operand
    epilogue: Epilogue

    def padding(self, *axes: int) -> "Indexed":
        """With zeros staged around the image on these spatial axes."""
        spans = list(self.image.spans)
        for axis in axes:
            spans[3 + axis] = spans[3 + axis]._replace(padded=self.sweeps[axis].overhangs)
        return self._replace(image=Operand(self.image.view, tuple(spans)))


def served(problem: Conv) -> bool:
    """Other padding modes, and the phases of very long strides, are left to the shared rewrites."""
    return problem.padding_mode == "zeros" and (problem.role != "dgrad" or max(problem.stride) <= MOST_PHASES)


def indexed(problem: Conv) -> Indexed:
    def grouped(view: View) -> View:
        return view.split(1, problem.groups, view.shape[1] // problem.groups).swap(0, 1)

    image, weight, outputs, axes = problem.x, problem.w, problem.y, list(problem.axes)
    for i, a in enumerate(axes):
        if a.taps == 1 and not a.padded and problem.role != "dgrad":  # what the stride passes over is never staged
            image, axes[i] = image.narrow(2 + i, -a.before, a.out, a.stride), a._replace(size=a.out, stride=1, before=0)
    sweeps = tuple(map(Sweep.backward if problem.role == "dgrad" else Sweep.forward, axes))
    if problem.role == "dgrad":
        image, weight, outputs = outputs, weight.swap(1, 2), image
        for axis in 3, 4, 5:
            weight = weight.narrow(axis, weight.shape[axis] - 1, weight.shape[axis], -1)
    read, taps, written = [], [], []
    for sweep, q, j in zip(sweeps, OUTS, TAPS):
        starts = [phase.start for phase in sweep.phases if phase.taps] or [0]
        along_taps = (j, sweep.reach) if sweep.taps > 1 else (0, 0)
        read.append(Span(q, sweep.move, *along_taps, min(starts), max(starts)))
        taps.append(Span(j, sweep.tap_period, high=sweep.tap_period - 1))
        written.append(Span(q, sweep.period, high=sweep.period - 1))
    return Indexed(
        (problem.groups, problem.batch, *weight.shape[1:3], *(s.outs for s in sweeps), *(s.taps for s in sweeps)),
        sweeps,
        Operand(grouped(image), (Span(GROUP), Span(BATCH), Span(CHANNEL), *read)),
        Operand(weight, (Span(GROUP), Span(FILTER), Span(CHANNEL), *taps)),
        Operand(grouped(outputs), (Span(GROUP), Span(BATCH), Span(FILTER), *written)),
        problem.epilogue if problem.role == "wgrad" else problem.epilogue.map(grouped),
    )
