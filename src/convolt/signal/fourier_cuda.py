"""Overlap-save on a GPU, where the host's time for each array operation would outweigh the transforms.

One launch cuts all the blocks and one pads the filter, which is transformed with them. One more multiplies, and the
last joins the kept parts and looks for values that are not finite.
"""

import math
from functools import cache
from typing import Any

from ..backends import Runner, backend
from ..problem import ITEMSIZE, Spec, View
from .records import Array, Place, Run, Window
from .tiling import Tiling

LONGEST = 2**29  # of a block's axis, so that the kernels' positions fit in 32 bits


def serves(tiles: Tiling) -> bool:
    return tiles.rates.fused and max(tiles.block) < LONGEST


def overlap_save(window: Window, tiles: Tiling, dtype: str, place: Place, checked: bool) -> Run:
    library, count = place.library, math.prod(cut.blocks for cut in tiles.cuts)
    lengths, is_real = tuple(n for n in tiles.block if n > 1), dtype.startswith("float")
    contiguous, address = library.contiguous, library.address
    loaded = cache(lambda: _runners(window, tiles, dtype, place))

    def run(x: Array, w: Array) -> Array:
        cut, multiply, join = loaded()
        x, w = contiguous(x), contiguous(library.flip(w) if window.reversed else w)
        blocks, stream = library.empty((count + 1, *lengths), x), library.arrays.stream(x)
        cut([address(x), address(w), address(blocks)], stream)
        spectra, flag = library.cufft_forward(blocks, is_real), library.new_flag(x)
        multiply([address(spectra), address(flag)], stream)
        blocks, y = library.cufft_inverse(spectra[:count], blocks, is_real), library.empty(window.outs, x)
        join([address(blocks), address(y), address(flag)], stream)
        return None if checked and flag.item() else y

    return run


def _runners(window: Window, tiles: Tiling, dtype: str, place: Place) -> list[Runner]:
    cuda = backend("cuda")
    from ..backends.cuda.portable.overlap_save_plan import Axis, cut, join, multiply

    parts = 1 if dtype.startswith("float") else 2
    real, points = f"float{8 * tiles.itemsize // parts}", math.prod(tiles.block)
    count, last = math.prod(c.blocks for c in tiles.cuts), tiles.block[-1]

    def view(name: str, *shape: int) -> View:
        return View.of(name, Spec(shape, real, align=ITEMSIZE[real]))

    def of_reals(axes: list[Axis]) -> list[Axis]:
        return [*axes[:-1], Axis(*(parts * n for n in axes[-1]))._replace(blocks=axes[-1].blocks)]

    x_axes, w_axes, y_axes = [], [], []
    for size, taps, out, c in zip(window.sizes, window.taps, window.outs, tiles.cuts):
        x_axes.append(Axis(size, c.block, c.blocks, c.origin, c.step, 0, c.block))
        w_axes.append(Axis(taps, c.block, 1, 0, 0, 0, c.block))
        y_axes.append(Axis(out, c.block, c.blocks, -c.kept, c.step, c.kept, c.kept + c.step))
    x, w, y = (view(name, parts * math.prod(s)) for name, s in zip("xwy", (window.sizes, window.taps, window.outs)))
    blocks, flag = view("blocks", count + 1, parts * points), View.of("flag", Spec((1,), "int32"))
    bins = points // last * (last // 2 + 1) if parts == 1 else points
    spectra = View.of("spectra", Spec((count + 1, bins, 2), real))
    stages: list[tuple[list[Any], tuple[View, ...]]] = [
        ([cut(x, blocks, of_reals(x_axes)), cut(w, blocks.select(0, count), of_reals(w_axes))], (x, w, blocks)),
        ([multiply(spectra, flag, points)], (spectra, flag)),
        ([join(blocks.narrow(0, 0, count), y, flag, of_reals(y_axes))], (blocks, y, flag)),
    ]
    gpu = cuda.device(place.device, None, None)
    return [cuda.load(steps, {v.buffer: (i, 0) for i, v in enumerate(views)}, gpu) for steps, views in stages]
