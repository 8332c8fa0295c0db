"""The channels-last depthwise kernels: one for forward and transposed passes, and one for weight gradients.

Tile: a thread owns one vector of channels (4 to 16 bytes) of a small patch of pixels, and slides along the outermost
spatial axis. Neighbouring threads take neighbouring vectors, so every access is coalesced whatever the strides are.

Reuse: the filter stays in registers, and each input that is loaded goes into all the outputs that need it, whose
accumulators are carried from step to step. So nothing is read twice along the sliding axis. cp.async runs several
steps ahead, into a queue in shared memory that is the thread's own, so the main loop has no barrier.

`P` is a `ChannelsLastTable`, and `W` the `PixelWindow` of one tensor.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, Strided, address
from ..common.integers import Divisor, divide
from .block_kernel import RESERVED, SPILL_PITCH, THREADS, apply_epilogue, next_stage, spill_acc, sum_columns


class ThreadMap(NamedTuple):
    """A kernel argument: what each thread takes.

    The vectors of channels are cut into slabs. In a slab, threads are numbered by group of images, patch and lane.
    """

    vectors: int
    batch: int
    images: int  # in a group
    steps: int  # in a chunk of the sliding axis
    total_steps: int
    slabs: Divisor
    lanes: Divisor  # vectors in a slab
    blocks: Divisor  # for each slab and chunk
    patches_h: Divisor
    patches_w: Divisor


class TensorParams(NamedTuple):
    """A kernel argument: one tensor, with strides in bytes. `leads` are where its first window starts."""

    pointer: Any
    batch_stride: int
    strides: tuple[int, ...]
    sizes: tuple[int, ...]
    leads: tuple[int, ...]


class ThreadContext(NamedTuple):
    """One thread. It has `images` images from `image` on, which may be none.

    A dilated sliding axis is several interleaved sequences, of which the thread takes number `phase`.
    """

    vector: Any
    image: Any
    images: Any
    row: Any
    column: Any
    phase: Any
    start: Any
    stop: Any


@gluon.jit
def thread_context(thread_map: ThreadMap, P: tl.constexpr) -> ThreadContext:
    rest, slab = divide(tl.program_id(0), thread_map.slabs)
    chunk, block = divide(rest, thread_map.blocks)
    chunk, phase = chunk // P.spacing, chunk % P.spacing
    rest, lane = divide(block * THREADS + ptx.thread_id(), thread_map.lanes)
    rest, column = divide(rest, thread_map.patches_w)
    group, row = divide(rest, thread_map.patches_h)
    vector, image, start = slab * thread_map.lanes.size + lane, group * thread_map.images, chunk * thread_map.steps
    images = tl.where(vector < thread_map.vectors, tl.minimum(thread_map.images, thread_map.batch - image), 0)
    return ThreadContext(
        vector, image, images, row, column, phase, start, tl.minimum(start + thread_map.steps, thread_map.total_steps)
    )


@gluon.jit
def _cut(source: TensorParams, ctx: ThreadContext, P: tl.constexpr) -> TensorParams:
    """The source up to the last plane that the chunk needs."""
    stop = (ctx.stop - 1) * P.advance + source.leads[0] + ctx.phase + P.window
    sizes = (tl.minimum(tl.maximum(stop, 0), source.sizes[0]), source.sizes[1], source.sizes[2])
    return TensorParams(source.pointer, source.batch_stride, source.strides, sizes, source.leads)


@gluon.jit
def _inside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)


@gluon.jit
def _offset_by(pointer: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Opaque to the compiler, which would keep a pair of registers for each count."""
    return ptx.instruction("mad.wide.s32 {0}, {1}, {2}, {3};", tl.int64, stride, count, pointer)


@gluon.jit
def _corner(tensor: TensorParams, ctx: ThreadContext, image: tl.tensor, step: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The address of the first pixel of a step's window, and its coordinates."""
    plane = step * W.steps[0] + tensor.leads[0] + ctx.phase
    row, column = ctx.row * W.steps[1] + tensor.leads[1], ctx.column * W.steps[2] + tensor.leads[2]
    pointer = tensor.pointer.to(tl.int64) + ctx.vector * W.bytes + ctx.image * tensor.batch_stride
    pointer = _offset_by(_offset_by(pointer, row, tensor.strides[1]), column, tensor.strides[2])
    return _offset_by(pointer + image * tensor.batch_stride, plane, tensor.strides[0]), plane, row, column


@gluon.jit
def _pixel(tensor: TensorParams, corner: tl.tuple, wanted: tl.tensor, N: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The address of one pixel of the window, and whether it exists."""
    pointer = corner[0]
    for axis in tl.static_range(3):
        if W.pixels[N][axis] > 0:
            pointer = _offset_by(pointer, W.pixels[N][axis], tensor.strides[axis])
        if axis != W.longest:
            wanted &= _inside(corner[1 + axis] + W.pixels[N][axis], tensor.sizes[axis])
    # The other axes' tests become a size of 0, once for a whole line of pixels.
    size = ptx.instruction("selp.b32 {0}, {1}, 0, {2};", tl.int32, tensor.sizes[W.longest], wanted)
    return pointer, _inside(corner[1 + W.longest] + W.pixels[N][W.longest], size)


@gluon.jit
def _slot(shared: tl.tensor, stage: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return shared + (RESERVED + W.base) + ptx.thread_id() * W.bytes + stage * (len(W.pixels) * THREADS * W.bytes)


@gluon.jit
def _fetch(
    tensor: TensorParams,
    ctx: ThreadContext,
    slot: tl.tensor,
    image: tl.tensor,
    step: tl.tensor,
    wanted: tl.tensor,
    W: tl.constexpr,
) -> None:
    corner = _corner(tensor, ctx, image, step, W)
    for i in tl.static_range(len(W.pixels)):
        pointer, exists = _pixel(tensor, corner, wanted & (image < ctx.images), i, W)
        ptx.copy_in(slot + i * THREADS * W.bytes, pointer, W.bytes, True, tl.where(exists, W.bytes, 0))


@gluon.jit
def _values(slot: tl.tensor, PIXEL: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    return ptx.widened(ptx.load_shared(slot + PIXEL * THREADS * W.bytes, W.bytes), W.dtype)


@gluon.jit
def _next_step(ctx: ThreadContext, image: tl.tensor, step: tl.tensor, P: tl.constexpr) -> tl.tuple:
    last = step + 1 == ctx.stop + P.lag
    return image + last.to(tl.int32), tl.where(last, ctx.start, step + 1)


@gluon.jit
def _prefetch(
    source: TensorParams,
    other: TensorParams,
    ctx: ThreadContext,
    shared: tl.tensor,
    ahead: tl.tuple,
    stage: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """Queue the source's pixels for the step at `ahead`, and those of a second tensor; return the step after it."""
    image, step = ahead
    _fetch(source, ctx, _slot(shared, stage, P.source), image, step, True, P.source)
    if other is not None:
        wanted = (step - P.late >= ctx.start) & (step - P.late < ctx.stop)
        _fetch(other, ctx, _slot(shared, stage, P.other), image, step - P.late, wanted, P.other)
    ptx.effect("cp.async.commit_group;")
    return _next_step(ctx, image, step, P)


@gluon.jit
def _prologue(
    source: TensorParams, other: TensorParams, ctx: ThreadContext, shared: tl.tensor, P: tl.constexpr, PDL: tl.constexpr
) -> tl.tuple:
    """Queue all the stages but one; return the step after them."""
    if PDL:
        ptx.pdl_wait()
    ahead = (0, ctx.start)
    for early in range(P.stages - 1):
        ahead = _prefetch(source, other, ctx, shared, ahead, early, P)
    return ahead


@gluon.jit
def _accumulate(
    acc: tl.tuple,
    held: tl.tuple,
    source: TensorParams,
    ctx: ThreadContext,
    slot: tl.tensor,
    step: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """Add one step's products, unless all its planes are padding."""
    plane = step * P.advance + source.leads[0] + ctx.phase
    if (plane > -P.advance) & (plane < source.sizes[0]):
        for i in tl.static_range(len(P.terms)):
            acc = ptx.products(acc, _values(slot, i, P.source), held, P.terms[i])
    elif not P.wgrad:  # new registers here spare the other branch most of its copies
        acc = ptx.added(acc, ptx.filled(len(acc), 0.0))
    return acc


@gluon.jit
def depthwise_channels_last(
    source: TensorParams,
    result: TensorParams,
    residual: TensorParams,
    w: Strided,
    epilogue: EpilogueParams,
    thread_map: ThreadMap,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A step begins one set of outputs, and finishes the set that was begun `P.lag` steps before."""
    shared, ctx = ptx.shared_base(), thread_context(thread_map, P)
    source = _cut(source, ctx, P)
    ahead = _prologue(source, residual, ctx, shared, P, PDL)
    vector, taps, biases = tl.minimum(ctx.vector, thread_map.vectors - 1), ptx.filled(0, 0), None
    for tap in tl.static_range(P.taps):
        for i in tl.static_range(P.groups * P.k):
            at = (vector * P.groups + i // P.k, i % P.k, tap // (P.high * P.wide), tap // P.wide % P.high, tap % P.wide)
            taps += (tl.load(address(w, at)).to(tl.float32),)
    if epilogue.bias is not None:
        biases = ptx.filled(0, 0)
        for i in tl.static_range(P.vector):
            biases += (tl.load(address(epilogue.bias, (0, vector * P.vector + i, 0, 0, 0))).to(tl.float32),)

    carried, image, step, stage, spare = ptx.filled(P.lag * P.outputs, 0.0), 0, ctx.start, 0, P.stages - 1
    for _ in range(thread_map.images * (ctx.stop + P.lag - ctx.start)):
        ahead = _prefetch(source, residual, ctx, shared, ahead, spare, P)
        ptx.copies_wait(P.stages - 1)  # this step's pixels have landed
        acc = _accumulate(
            ptx.filled(P.outputs, 0.0) + carried, taps, source, ctx, _slot(shared, stage, P.source), step, P
        )
        carried = ptx.part(acc, 0, P.lag * P.outputs)
        corner = _corner(result, ctx, image, step - P.lag, P.dense)
        wanted = (step - P.lag >= ctx.start) & (image < ctx.images)
        for i in tl.static_range(P.outputs // P.vector):
            added = None if residual is None else _values(_slot(shared, stage, P.other), i, P.other)
            values = apply_epilogue(ptx.part(acc, P.lag * P.outputs + i * P.vector, P.vector), epilogue, biases, added)
            pointer, exists = _pixel(result, corner, wanted, i, P.dense)
            ptx.store(pointer, ptx.packed(values, P.dtype) if P.narrow else values, exists)
        image, step = _next_step(ctx, image, step, P)
        stage, spare = next_stage(stage, P.stages), stage
    ptx.copies_wait(0)  # the copies past the end, which write zeros, must not outlive the block


@gluon.jit
def depthwise_channels_last_wgrad(
    source: TensorParams,
    dense: TensorParams,
    partials: Strided,
    thread_map: ThreadMap,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The accumulators are the filter's taps, and y's patches of the last `P.lag` steps wait in registers.

    Each block writes one partial sum of its slab's filter.
    """
    shared, ctx = ptx.shared_base(), thread_context(thread_map, P)
    source = _cut(source, ctx, P)
    ahead = _prologue(source, dense, ctx, shared, P, PDL)

    acc, earlier = ptx.filled(P.taps * P.vector, 0.0), ptx.filled(P.lag * P.outputs, 0.0)
    step, stage, spare = ctx.start, 0, P.stages - 1
    for _ in range(thread_map.images * (ctx.stop + P.lag - ctx.start)):
        ahead = _prefetch(source, dense, ctx, shared, ahead, spare, P)
        ptx.copies_wait(P.stages - 1)  # this step's pixels have landed
        latest = ptx.filled(0, 0)
        for i in tl.static_range(P.outputs // P.vector):
            latest += _values(_slot(shared, stage, P.other), i, P.other)
        acc = _accumulate(acc, latest + earlier, source, ctx, _slot(shared, stage, P.source), step, P)
        earlier = ptx.part(latest + earlier, 0, P.lag * P.outputs)
        step, stage, spare = _next_step(ctx, 0, step, P)[1], next_stage(stage, P.stages), stage
    ptx.copies_wait(0)  # the copies past the end write zeros where the table will be

    part, _ = divide(tl.program_id(0), thread_map.slabs)
    member, lane = divide(ptx.thread_id(), thread_map.lanes)
    table, team = spill_acc(shared, acc) + lane * 4, THREADS // thread_map.lanes.size
    for first in range(0, P.taps * P.vector, team):
        register = tl.minimum(first + member, P.taps * P.vector - 1)
        total = sum_columns(table + register * SPILL_PITCH, THREADS - lane, thread_map.lanes.size)
        at = (part, ctx.vector * P.vector + register % P.vector, register // P.vector)
        inside = (member < team) & (first + member == register) & (ctx.vector < thread_map.vectors)
        ptx.store(address(partials, at), (total.to(partials.pointer.dtype.element_ty),), inside)
