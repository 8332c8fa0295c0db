"""The channels-last kernels: one for forward and transposed passes, and one for weight gradients.

Neighbouring threads take neighbouring vectors of channels, so every access is coalesced whatever the strides are. A
thread holds its channels' filter and a small patch of pixels, and slides along the outermost spatial axis: each input
that it loads goes into all the outputs that need it, which wait in registers. Its loads run several steps ahead, into
a queue in shared memory that is its own, so there are no barriers.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, Strided, address
from ..common.integers import Divisor, divide
from .runs import following
from .sums import PITCH, THREADS, combined, tabled, team_sum


class Spread(NamedTuple):
    """A kernel argument: how the work is dealt out.

    The `vectors` vectors of channels are cut into `slabs` of `lanes`. In a slab, threads are numbered by group of
    `images` images, patch (`down` x `along`) and lane, and fill `blocks` blocks. The sliding axis has `total` steps, in
    chunks of `steps`.
    """

    vectors: int
    batch: int
    images: int
    steps: int
    total: int
    slabs: Divisor
    lanes: Divisor
    blocks: Divisor
    down: Divisor
    along: Divisor


class Image(NamedTuple):
    """A kernel argument: one tensor, with strides in bytes. `leads` are where its first window starts."""

    pointer: Any
    batch_stride: int
    strides: tuple[int, ...]
    sizes: tuple[int, ...]
    leads: tuple[int, ...]


class Slider(NamedTuple):
    """One thread. It has `images` images from `image` on, which may be none."""

    vector: Any
    image: Any
    images: Any
    row: Any
    column: Any
    phase: Any
    start: Any
    stop: Any


@gluon.jit
def slider(spread: Spread, P: tl.constexpr) -> Slider:
    rest, slab = divide(tl.program_id(0), spread.slabs)
    chunk, block = divide(rest, spread.blocks)
    chunk, phase = chunk // P.spacing, chunk % P.spacing
    rest, lane = divide(block * THREADS + ptx.thread_id(), spread.lanes)
    rest, column = divide(rest, spread.along)
    group, row = divide(rest, spread.down)
    vector, image, start = slab * spread.lanes.size + lane, group * spread.images, chunk * spread.steps
    images = tl.where(vector < spread.vectors, tl.minimum(spread.images, spread.batch - image), 0)
    return Slider(vector, image, images, row, column, phase, start, tl.minimum(start + spread.steps, spread.total))


@gluon.jit
def _cut(source: Image, me: Slider, P: tl.constexpr) -> Image:
    """The source up to the last plane that the chunk needs."""
    stop = (me.stop - 1) * P.advance + source.leads[0] + me.phase + P.window
    sizes = (tl.minimum(tl.maximum(stop, 0), source.sizes[0]), source.sizes[1], source.sizes[2])
    return Image(source.pointer, source.batch_stride, source.strides, sizes, source.leads)


@gluon.jit
def _inside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)


@gluon.jit
def _moved(pointer: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Opaque to the compiler, which would keep a pair of registers for each count."""
    return ptx.instruction("mad.wide.s32 {0}, {1}, {2}, {3};", tl.int64, stride, count, pointer)


@gluon.jit
def _corner(side: Image, me: Slider, image: tl.tensor, step: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The address of the first pixel of a step's window, and its coordinates."""
    plane = step * W.steps[0] + side.leads[0] + me.phase
    row, column = me.row * W.steps[1] + side.leads[1], me.column * W.steps[2] + side.leads[2]
    pointer = side.pointer.to(tl.int64) + me.vector * W.bytes + me.image * side.batch_stride
    pointer = _moved(_moved(pointer, row, side.strides[1]), column, side.strides[2])
    return _moved(pointer + image * side.batch_stride, plane, side.strides[0]), plane, row, column


@gluon.jit
def _pixel(side: Image, corner: tl.tuple, wanted: tl.tensor, N: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The address of one pixel of the window, and whether it exists."""
    pointer = corner[0]
    for axis in tl.static_range(3):
        if W.pixels[N][axis] > 0:
            pointer = _moved(pointer, W.pixels[N][axis], side.strides[axis])
        if axis != W.longest:
            wanted &= _inside(corner[1 + axis] + W.pixels[N][axis], side.sizes[axis])
    size = ptx.instruction(
        "selp.b32 {0}, {1}, 0, {2};", tl.int32, side.sizes[W.longest], wanted
    )  # one for a whole line
    return pointer, _inside(corner[1 + W.longest] + W.pixels[N][W.longest], size)


@gluon.jit
def _slot(shared: tl.tensor, stage: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return shared + (16 + W.base) + ptx.thread_id() * W.bytes + stage * (len(W.pixels) * THREADS * W.bytes)


@gluon.jit
def _fetch(
    side: Image, me: Slider, slot: tl.tensor, image: tl.tensor, step: tl.tensor, wanted: tl.tensor, W: tl.constexpr
) -> None:
    corner = _corner(side, me, image, step, W)
    for i in tl.static_range(len(W.pixels)):
        pointer, exists = _pixel(side, corner, wanted & (image < me.images), i, W)
        ptx.copy_in(slot + i * THREADS * W.bytes, pointer, W.bytes, True, tl.where(exists, W.bytes, 0))


@gluon.jit
def _values(slot: tl.tensor, PIXEL: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    return ptx.widened(ptx.load_shared(slot + PIXEL * THREADS * W.bytes, W.bytes), W.kind)


@gluon.jit
def _after(me: Slider, image: tl.tensor, step: tl.tensor, P: tl.constexpr) -> tl.tuple:
    last = step + 1 == me.stop + P.lag
    return image + last.to(tl.int32), tl.where(last, me.start, step + 1)


@gluon.jit
def _prefetch(
    source: Image, other: Image, me: Slider, shared: tl.tensor, ahead: tl.tuple, stage: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """Queue the source's pixels for the step at `ahead`, and those of a second tensor; return the step after it."""
    image, step = ahead
    _fetch(source, me, _slot(shared, stage, P.source), image, step, True, P.source)
    if other is not None:
        wanted = (step - P.late >= me.start) & (step - P.late < me.stop)
        _fetch(other, me, _slot(shared, stage, P.other), image, step - P.late, wanted, P.other)
    ptx.effect("cp.async.commit_group;")
    return _after(me, image, step, P)


@gluon.jit
def _prime(source: Image, other: Image, me: Slider, shared: tl.tensor, P: tl.constexpr, PDL: tl.constexpr) -> tl.tuple:
    """Queue all the stages but one; return the step after them."""
    if PDL:
        ptx.pdl_wait()
    ahead = (0, me.start)
    for early in range(P.stages - 1):
        ahead = _prefetch(source, other, me, shared, ahead, early, P)
    return ahead


@gluon.jit
def _multiply(
    sums: tl.tuple, held: tl.tuple, source: Image, me: Slider, slot: tl.tensor, step: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """Add one step's products, unless all its planes are padding."""
    plane = step * P.advance + source.leads[0] + me.phase
    if (plane > -P.advance) & (plane < source.sizes[0]):
        for i in tl.static_range(len(P.terms)):
            sums = ptx.products(sums, _values(slot, i, P.source), held, P.terms[i])
    elif not P.weight:  # new registers here spare the other branch most of its copies
        sums = ptx.added(sums, ptx.filled(len(sums), 0.0))
    return sums


@gluon.jit
def depthwise_pixels(
    source: Image,
    result: Image,
    residual: Image,
    w: Strided,
    epilogue: EpilogueParams,
    spread: Spread,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    shared, me = ptx.shared_base(), slider(spread, P)
    source = _cut(source, me, P)
    ahead = _prime(source, residual, me, shared, P, PDL)
    vector, taps, biases = tl.minimum(me.vector, spread.vectors - 1), ptx.filled(0, 0), None
    for tap in tl.static_range(P.taps):
        for i in tl.static_range(P.groups * P.k):
            at = (vector * P.groups + i // P.k, i % P.k, tap // (P.high * P.wide), tap // P.wide % P.high, tap % P.wide)
            taps += (tl.load(address(w, at)).to(tl.float32),)
    if epilogue.bias is not None:
        biases = ptx.filled(0, 0)
        for i in tl.static_range(P.vector):
            biases += (tl.load(address(epilogue.bias, (0, vector * P.vector + i, 0, 0, 0))).to(tl.float32),)

    carried, image, step, stage, spare = ptx.filled(P.lag * P.outputs, 0.0), 0, me.start, 0, P.stages - 1
    for _ in range(spread.images * (me.stop + P.lag - me.start)):
        ahead = _prefetch(source, residual, me, shared, ahead, spare, P)
        ptx.copies_wait(P.stages - 1)
        sums = _multiply(
            ptx.filled(P.outputs, 0.0) + carried, taps, source, me, _slot(shared, stage, P.source), step, P
        )
        carried = ptx.part(sums, 0, P.lag * P.outputs)
        corner = _corner(result, me, image, step - P.lag, P.dense)
        wanted = (step - P.lag >= me.start) & (image < me.images)
        for i in tl.static_range(P.outputs // P.vector):
            added = None if residual is None else _values(_slot(shared, stage, P.other), i, P.other)
            values = combined(ptx.part(sums, P.lag * P.outputs + i * P.vector, P.vector), epilogue, biases, added)
            pointer, exists = _pixel(result, corner, wanted, i, P.dense)
            ptx.store(pointer, ptx.packed(values, P.kind) if P.narrow else values, exists)
        image, step = _after(me, image, step, P)
        stage, spare = following(stage, P.stages), stage
    ptx.copies_wait(0)


@gluon.jit
def depthwise_pixels_weight(
    source: Image, dense: Image, partials: Strided, spread: Spread, P: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Each block writes one partial sum of its slab's filter."""
    shared, me = ptx.shared_base(), slider(spread, P)
    source = _cut(source, me, P)
    ahead = _prime(source, dense, me, shared, P, PDL)

    sums, earlier = ptx.filled(P.taps * P.vector, 0.0), ptx.filled(P.lag * P.outputs, 0.0)
    step, stage, spare = me.start, 0, P.stages - 1
    for _ in range(spread.images * (me.stop + P.lag - me.start)):
        ahead = _prefetch(source, dense, me, shared, ahead, spare, P)
        ptx.copies_wait(P.stages - 1)
        latest = ptx.filled(0, 0)
        for i in tl.static_range(P.outputs // P.vector):
            latest += _values(_slot(shared, stage, P.other), i, P.other)
        sums = _multiply(sums, latest + earlier, source, me, _slot(shared, stage, P.source), step, P)
        earlier = ptx.part(latest + earlier, 0, P.lag * P.outputs)
        step, stage, spare = _after(me, 0, step, P)[1], following(stage, P.stages), stage
    ptx.copies_wait(0)

    part, _ = divide(tl.program_id(0), spread.slabs)
    member, lane = divide(ptx.thread_id(), spread.lanes)
    table, team = tabled(shared, sums) + lane * 4, THREADS // spread.lanes.size
    for first in range(0, P.taps * P.vector, team):
        register = tl.minimum(first + member, P.taps * P.vector - 1)
        total = team_sum(table + register * PITCH, THREADS - lane, spread.lanes.size)
        at = (part, me.vector * P.vector + register % P.vector, register // P.vector)
        inside = (member < team) & (first + member == register) & (me.vector < spread.vectors)
        ptx.store(address(partials, at), (total.to(partials.pointer.dtype.element_ty),), inside)
