"""Sums of products as they are defined, by the back ends' FIR kernels."""

import itertools
import math
from typing import cast

from ..backends.cpu.launch import CYCLES_PER_US, Launch
from ..backends.cpu.threads import POOL_WORTH
from ..problem import ITEMSIZE, ConvCall, Spec
from ..problem.views import dense_strides
from ..runtime import Program
from ..settings import Options
from .costs import KERNEL_THREAD
from .records import Array, Method, Place, Window

KERNEL_RANK = 3
SIGNIFICANT_BITS = {"float32": 24, "float64": 53}


def direct(window: Window, dtype: str, place: Place) -> Method:
    """For a real type. The kernels take up to three axes of float32 or float64, and the library does the rest."""
    rank, library = len(window.sizes), place.library
    if dtype not in SIGNIFICANT_BITS:
        product = Method(lambda x, w: x * w, library.rates(place).passes(math.prod(window.sizes), 16))
        return _tap_by_tap(window, rank, product, dtype, place)
    if rank <= KERNEL_RANK:
        return _kernel(window, (), dtype, place)
    leading = rank - KERNEL_RANK
    inner = _kernel(window.over(tuple(range(leading, rank))), window.sizes[:leading], dtype, place)
    return _tap_by_tap(window, leading, inner, dtype, place)


def _exact_bits(window: Window, dtype: str) -> int:
    return SIGNIFICANT_BITS.get(dtype, 0) - (window.terms - 1).bit_length()


def _kernel(window: Window, batch: tuple[int, ...], dtype: str, place: Place) -> Method:
    """A convolution layer of one channel. Layers correlate, so unless w is reversed they read it from its end."""
    sizes, taps, start, outs, backwards = window
    rank, library, size = len(sizes), place.library, ITEMSIZE[dtype]
    padding = [(k - 1 - first, first + out - n) for n, k, first, out in zip(sizes, taps, start, outs)]
    steps = [stride if backwards else -stride for stride in dense_strides((1, 1, *taps))]
    skip = 0 if backwards else (math.prod(taps) - 1) * size
    x_spec = Spec((math.prod(batch), 1, *sizes), dtype, device=place.device, align=size)
    w_spec = Spec((1, 1, *taps), dtype, steps, device=place.device, align=size)
    call = ConvCall.parse(f"conv{rank}d", rank, False, padding=padding)._replace(channels_last=False)
    options = Options("full", "fir", threads=place.threads if place.asked else None, strict=False)
    program = Program(call, (x_spec, w_spec, None, None, None), options)
    arrays, contiguous, address, shape = library.arrays, library.contiguous, library.address, (*batch, *outs)
    workspace_bytes = program.workspace_bytes

    def run(x: Array, w: Array) -> Array:
        x, w, y = contiguous(x), contiguous(w), library.empty(shape, x)
        _held, workspace = arrays.scratch(workspace_bytes, x) if workspace_bytes else (None, 0)
        program.runner([address(x), address(w) + skip, address(y), workspace], arrays.stream(x))
        return y

    return Method(run, _cost(program, place), _exact_bits(window, dtype))


def _cost(program: Program, place: Place) -> float:
    """The planner's estimate; on a CPU, with the time that it takes to wake threads, which the planner leaves out."""
    cost = program.schedule.cost
    if place.device == "cpu":
        work = sum(cast(Launch, step).cycles for step in program.schedule.steps) / CYCLES_PER_US
        threads = max(min(place.threads, int(work / POOL_WORTH)), 1)
        cost = work / threads + KERNEL_THREAD * (threads - 1)
    return cost + place.library.rates(place).step


def _tap_by_tap(window: Window, leading: int, inner: Method, dtype: str, place: Place) -> Method:
    """For each tap of the `leading` axes, `inner` takes all of x, and its result is shifted and added."""
    library, axes = place.library, list(zip(*window[:4]))[:leading]

    def run(x: Array, w: Array) -> Array:
        x, y = library.contiguous(x), library.zeros(window.outs, x)
        for tap in itertools.product(*map(range, window.taps[:leading])):
            source, target = [], []
            for t, (n, k, first, out) in zip(tap, axes):
                shift = first - (k - 1 - t if window.reversed else t)
                low, high = max(shift, 0), max(min(shift + out, n), shift, 0)
                source.append(slice(low, high))
                target.append(slice(low - shift, high - shift))
            with library.quietly():
                y[tuple(target)] += inner.run(x, w[tap])[tuple(source)]
        return y

    each = inner.cost + library.rates(place).passes(math.prod(window.outs), 8)
    return Method(run, math.prod(window.taps[:leading]) * each, _exact_bits(window, dtype))


def by_parts(of_reals: Method, parts: tuple[int, ...], window: Window, place: Place) -> Method:
    """A complex convolution as two or four real ones. An operand of one part has no imaginary part."""
    library, real = place.library, of_reals.run

    def run(x: Array, w: Array) -> Array:
        y = library.empty(window.outs, x)
        a, c = library.contiguous(x.real), w.real
        if parts == (2, 2):
            b, d = library.contiguous(x.imag), w.imag
            with library.quietly():
                y.real[...], y.imag[...] = real(a, c) - real(b, d), real(a, d) + real(b, c)
        else:
            y.real[...], y.imag[...] = real(a, c), real(x.imag, c) if parts[0] == 2 else real(a, w.imag)
        return y

    moving = library.rates(place).passes(math.prod(window.outs), 8)
    return Method(run, math.prod(parts) * (of_reals.cost + 1.5 * moving))
