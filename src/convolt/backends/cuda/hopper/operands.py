"""How a wgmma operand lies in shared memory, and what TMA asks of the tensor that it comes from."""

from dataclasses import dataclass

from ....problem import ITEMSIZE, Conv, View, cdiv, gcd, round_up

STEP = 32  # bytes of the summed axis that one wgmma takes
WIDTHS = (32, 64, 128)  # bytes in a swizzled row


@dataclass(frozen=True)
class Operand:
    """Rows of `width` bytes, swizzled, in groups of 8 that lie `group_stride` bytes apart.

    A row runs along the summed axis, or if `transposed` across it, and then the next `width` bytes across lie
    `slab_stride` on. Width 16 is unswizzled, and `slab_stride` leads to the next 16 summed bytes. `steps` are the
    offsets of the successive wgmmas, `tile_stride` leads to the next 64 rows of the product, and a stage holds
    `nbytes`. The hardware swizzles by address, so an operand may start at any row.
    """

    dtype: str
    width: int
    transposed: bool
    group_stride: int
    slab_stride: int = 16
    steps: tuple[int, ...] = ()
    tile_stride: int = 0
    nbytes: int = 0

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def slab(self) -> int:
        """Elements in a row."""
        return self.width // self.itemsize

    def across(self, elements: int) -> int:
        """The bytes from the first column of the product to this one."""
        return elements // self.slab * self.slab_stride if self.transposed else elements // 8 * self.group_stride

    @property
    def descriptor(self) -> int:
        """The matrix descriptor, less its address."""
        mode = {16: 0, 128: 1, 64: 2, 32: 3}[self.width]
        return mode << 62 | self.group_stride >> 4 << 32 | self.slab_stride >> 4 << 16


def by_rows(dtype: str, extent: int, width: int) -> Operand:
    """`extent` rows, each `width` bytes of the summed axis."""
    steps = tuple(range(0, width, STEP))
    return Operand(dtype, width, False, 8 * width, 16, steps, 64 * width, round_up(extent * width, 1024))


def by_slabs(dtype: str, extent: int, width: int, depth: int) -> Operand:
    """16-bit slabs of `depth` summed rows, each `width` bytes across, that cover `extent` elements."""
    slab, steps = depth * width, tuple(range(0, depth * width, 16 * width))
    nbytes = round_up(cdiv(2 * extent, width) * slab, 1024)
    return Operand(dtype, width, True, 8 * width, slab, steps, 128 // width * slab, nbytes)


def row_width(nbytes: int) -> int:
    """The narrowest row that holds this many bytes, or else the widest."""
    return next((width for width in WIDTHS if width >= nbytes), WIDTHS[-1])


def mappable(view: View) -> bool:
    """Whether TMA can address the view: a contiguous last axis, and rows at multiples of 16 bytes."""
    outer = [s for n, s in zip(view.shape[:-1], view.strides[:-1]) if n > 1]
    return view.vector(-1) * view.itemsize == 16 and all(0 < s * view.itemsize < 2**40 for s in outer)


def straddles(view: View, axis: int, width: int, grouped: Conv | None = None) -> bool:
    """Whether rows of `width` bytes, which follow each other along `axis`, start off their own alignment."""
    group = view.shape[-1] // grouped.groups if grouped and grouped.groups > 1 else 0
    return gcd(view.strides[axis], group) * view.itemsize % width != 0


def row_widths(nbytes: int) -> set[int]:
    """The widths worth trying for a sum this long."""
    return {row_width(nbytes)} | ({64} if 0 < nbytes % 128 <= 64 < nbytes < 512 else set())
