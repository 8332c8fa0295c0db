"""The choice of an operand's layout in shared memory, and what TMA asks of the tensor that it comes from."""

from ....problem import Conv, View, cdiv, gcd, round_up
from ..jit.launch import TensorMap
from .costs import TmaRows
from .operands_kernel import WGMMA_K_BYTES, SmemLayout

SWIZZLES = (32, 64, 128)  # bytes in a swizzled row
SWIZZLE_PERIOD = 1024  # bytes after which the widest swizzle repeats, and to which operands are aligned
MAX_BOX = 256  # elements along any side of a TMA box


def k_major(dtype: str, extent: int, swizzle: int) -> SmemLayout:
    """`extent` rows, each `swizzle` bytes of the summed axis."""
    k_offsets, nbytes = tuple(range(0, swizzle, WGMMA_K_BYTES)), round_up(extent * swizzle, SWIZZLE_PERIOD)
    return SmemLayout(dtype, swizzle, False, 8 * swizzle, 16, k_offsets, 64 * swizzle, nbytes)


def mn_major(dtype: str, extent: int, swizzle: int, block_k: int) -> SmemLayout:
    """16-bit slabs of `block_k` summed rows, each `swizzle` bytes across, that cover `extent` elements."""
    slab, k_offsets = block_k * swizzle, tuple(range(0, block_k * swizzle, 16 * swizzle))  # a wgmma takes 16 rows
    nbytes = round_up(cdiv(2 * extent, swizzle) * slab, SWIZZLE_PERIOD)
    return SmemLayout(dtype, swizzle, True, 8 * swizzle, slab, k_offsets, 128 // swizzle * slab, nbytes)


def swizzle_for(nbytes: int) -> int:
    """The narrowest row that holds this many bytes, or else the widest."""
    return next((swizzle for swizzle in SWIZZLES if swizzle >= nbytes), SWIZZLES[-1])


def swizzles_for(nbytes: int) -> set[int]:
    """Those worth trying for a sum this long: 64 too, where a short sum would leave its last 128 bytes half empty."""
    return {swizzle_for(nbytes)} | ({64} if 0 < nbytes % 128 <= 64 < nbytes < 512 else set())


def straddles(view: View, axis: int, row_bytes: int, grouped: Conv | None = None) -> bool:
    """Whether rows of this length, which follow each other along `axis`, start off their own alignment."""
    group = view.shape[-1] // grouped.groups if grouped and grouped.groups > 1 else 0
    return gcd(view.strides[axis], group) * view.itemsize % row_bytes != 0


def matrix_layout(
    view: View, extent: int, k_bytes: int, transposed: bool, cluster_size: int = 1
) -> tuple[SmemLayout, int, TmaRows]:
    """An operand that `load_matrix` fills: its layout, its bytes in a stage, and one block's share of the copies."""
    if not transposed:
        copies = TmaRows(extent / cluster_size, k_bytes, straddles(view, -2, k_bytes))
        return k_major(view.dtype, extent, k_bytes), extent * k_bytes, copies
    swizzle = swizzle_for(2 * extent) if extent != 96 else 64  # three slabs of 64 bytes waste nothing
    rows = cdiv(2 * extent, swizzle) * k_bytes // 2
    copies = TmaRows(rows / cluster_size, swizzle, straddles(view, -1, swizzle))
    return mn_major(view.dtype, extent, swizzle, k_bytes // 2), rows * swizzle, copies


def matrix_map(view: View, layout: SmemLayout, extent: int, cluster_size: int = 1) -> TensorMap:
    """For `load_matrix`, of a view (*outer, m or n, k)."""
    outer = (1,) * (len(view.shape) - 2)
    if layout.transposed:
        box = (*outer, layout.slab_stride // layout.swizzle // cluster_size, layout.slab)
        return TensorMap(view.swap(-1, -2), box, layout.swizzle)
    box = (*outer, extent // cdiv(extent, MAX_BOX) // cluster_size, layout.slab)
    return TensorMap(view, box, layout.swizzle, tf32=view.dtype == "float32")
