"""im2col along w alone: where a pixel has so few channels that a copy must pad them, its neighbours fill the room."""

from ...problem import Conv, Epilogue, Gather, Index, accumulator, temporary
from .space_to_depth import Rearranged

VECTOR = 8  # channels of 16 bits in 16 bytes
MOST_CHANNELS = 16  # of the copy: one MMA's depth


def unfolded_rows(problem: Conv) -> Rearranged | None:
    """A layer with one tap along w, whose channels count (tap, channel). Both are padded with zeros, in x and in w."""
    a, (groups, k, c, *taps) = problem.axes[2], problem.w.shape
    padded_c = 1 << (c - 1).bit_length()
    padded_taps = max(1 << (a.taps - 1).bit_length(), VECTOR // padded_c)
    thin = c < VECTOR and a.taps > 1 and padded_c * padded_taps <= MOST_CHANNELS
    if not thin or groups > 1 or problem.role == "dgrad" or problem.padding_mode != "zeros":
        return None
    wgrad, w = problem.role == "wgrad", problem.w.select(0, 0).permute(0, 2, 3, 4, 1)
    image = temporary("unfolded", (problem.batch, *problem.x.shape[2:4], a.out, padded_taps, padded_c), problem.x.dtype)
    dtype = accumulator(w.dtype) if wgrad else w.dtype
    filter = temporary("unfolded filter", (k, *taps[:2], padded_taps, padded_c), dtype)
    x = image.restrided((*image.shape[:4], padded_taps * padded_c), (*image.strides[:4], 1))
    flat = filter.restrided((*filter.shape[:3], 1, padded_taps * padded_c), (*filter.strides[:4], 1))
    result = problem._replace(
        x=x.permute(0, 4, 1, 2, 3),
        w=flat.permute(0, 4, 1, 2, 3).insert(0, 1),
        stride=(*problem.stride[:2], 1),
        dilation=(*problem.dilation[:2], 1),
        before=(*problem.before[:2], 0),
    )
    # The source's last axis has a stride of 0. It only puts the padded taps out of range.
    own = [Index.of(6, {axis: 1}) for axis in (0, 5, 1, 2, 4)]
    indices = *own[:4], Index.of(6, {3: a.stride, 4: a.dilation}, -a.before), own[4]
    unfolding = Gather(problem.x.insert(5, a.taps), image, indices)
    if not wgrad:
        return Rearranged((Gather.copy(w, filter), unfolding), result, (), False)
    epilogue = problem.epilogue.map(lambda view: view.select(0, 0).permute(0, 2, 3, 4, 1))
    unpacking = Gather.copy(filter.narrow(3, 0, a.taps).narrow(4, 0, c), w, epilogue)
    return Rearranged((unfolding,), result._replace(epilogue=Epilogue()), (unpacking,), False)
