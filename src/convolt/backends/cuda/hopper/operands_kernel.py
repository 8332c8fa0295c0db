"""How a wgmma operand lies in shared memory."""

from dataclasses import dataclass

from ....problem import ITEMSIZE

WGMMA_K_BYTES = 32  # of the summed axis that one wgmma takes, whatever the type


@dataclass(frozen=True)
class SmemLayout:
    """Rows of `swizzle` bytes, in groups of 8 that lie `group_stride` bytes apart.

    A row runs along k (K-major), or if `transposed` across it (MN-major), and then the next `swizzle` bytes across
    lie `slab_stride` on. Rows of 16 bytes are unswizzled, and `slab_stride` leads to the next 16 bytes of k.
    `k_offsets` are those of a stage's successive wgmmas, `m_tile_stride` leads to the next 64 rows of the product,
    and a stage holds `nbytes`. The hardware swizzles by address, so an operand may start at any row.
    """

    dtype: str
    swizzle: int
    transposed: bool
    group_stride: int
    slab_stride: int = 16
    k_offsets: tuple[int, ...] = ()
    m_tile_stride: int = 0
    nbytes: int = 0

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def slab(self) -> int:
        """Elements in a row."""
        return self.swizzle // self.itemsize

    def across(self, elements: int) -> int:
        """The bytes from the first column of the product to this one."""
        return elements // self.slab * self.slab_stride if self.transposed else elements // 8 * self.group_stride

    @property
    def descriptor(self) -> int:
        """The matrix descriptor, less its address: swizzle mode, stride byte offset and leading byte offset."""
        mode = {16: 0, 128: 1, 64: 2, 32: 3}[self.swizzle]
        return mode << 62 | self.group_stride >> 4 << 32 | self.slab_stride >> 4 << 16
