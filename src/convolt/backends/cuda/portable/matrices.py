"""GEMM and convolution as tiled products: which axes go where, and when the filter is worth packing."""

from collections.abc import Iterator
from dataclasses import replace

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Conv, Gather, Gemm, View, temporary
from ....problem.views import ALIGNMENT, Shape
from ..categories import category
from ..common.iteration_space import CHANNELS, FILTERS, GROUP, POSITIONS, TAPS, strided_space
from ..common.tile_plan import K, M
from ..device import Gpu
from .gathers import usually
from .product_plan import ProductPlan, arithmetic

FIXED_WINDOW = 2048  # longer windows may be whole images, whose sizes must not be compiled in
FILLING_CHANNELS = 8  # that fill a 16-byte access; up to twice as many, both algorithms compete
WORTH_PACKING = 256  # positions that share the filter


def propose_gemm(problem: Gemm, planner: Planner[Gpu]) -> Iterator[Schedule]:
    gpu, space = planner.device, strided_space(problem)
    if mma := arithmetic(problem.dtype, problem.precision, problem.k, gpu):
        *batch, m, n, k = range(len(space.sizes))
        tiled = ProductPlan(space, (tuple(batch), (m,), (n,), (k,)), mma, gpu)
        for schedule in tiled.schedules(planner, "tiled product"):
            yield replace(schedule, category=category(problem, gpu))


def _packed(problem: Conv, window: Shape) -> View | None:
    """A filter that can be read in whole vectors, along the window or else across it, unless this one can."""
    w, vector = problem.w, ALIGNMENT // problem.w.itemsize
    inner = [axis - FILTERS[0] + 1 for axis in window]
    unit = [axis for axis in range(2, 6) if axis not in inner]
    if problem.c * problem.taps % vector == 0 and inner:
        order = [0, 1, *unit, *inner]
    elif problem.k % vector == 0:
        order = [0, *unit, *inner, 1]
    else:
        return None
    ready = w.vector(order[-1]) == vector and w.shape[order[-1]] % vector == 0
    return None if ready else temporary("packed weight", w.shape, w.dtype, order)


def _convolution(problem: Conv, planner: Planner[Gpu], flat: bool, why: str) -> Iterator[Schedule]:
    gpu, space, forward = planner.device, strided_space(problem), problem.role == "forward"
    mma = arithmetic(problem.dtype, problem.precision, space.count(space.summed), gpu)
    if mma is None:
        return
    x = space.operands[0]
    window = space.ordered(CHANNELS + TAPS, x) if flat else TAPS + CHANNELS
    positions, fixed = space.ordered(POSITIONS, x), flat and space.count(window) <= FIXED_WINDOW
    sides, taps = ((GROUP, positions, FILTERS, window), K) if forward else ((GROUP, window, FILTERS, positions), M)
    if planner.allows("unpacked"):
        for main in ProductPlan(space, sides, mma, gpu, taps, fixed).schedules(planner, why):
            yield planner.marked(main, "unpacked")
    if (
        forward
        and planner.allows("packed")
        and problem.pixels >= WORTH_PACKING
        and (packed := _packed(problem, tuple(a for a in window if space.sizes[a] > 1)))
    ):
        packing = planner.beside(packed).best(Gather.copy(problem.w, packed))
        tiled = ProductPlan(strided_space(problem._replace(w=packed)), sides, mma, gpu, taps, fixed)
        for main in tiled.schedules(planner, why):
            yield planner.marked(chain(packing, main, main=main), "packed")


def propose_implicit(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.role != "dgrad":
        yield from _convolution(
            problem, planner, False, "each tap's channels are gathered straight into a GEMM's tiles"
        )


def propose_flat(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.role != "dgrad":
        yield from _convolution(problem, planner, True, "few channels, so channels and taps form one flat sum")


GEMM = Algorithm("gemm", Gemm, propose_gemm)
IMPLICIT_GEMM = usually("implicit_gemm", Conv, propose_implicit, lambda problem, _: problem.c >= FILLING_CHANNELS)
FLAT = usually("flat", Conv, propose_flat, lambda problem, _: problem.c <= 2 * FILLING_CHANNELS)
