"""Arrays of any size on a device, between guard bands. Their values repeat, so the host holds only a piece."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..arrays import numpy as host
from ..problem import Spec, View, round_up
from ..runtime import Program
from .guarded import BINDING, GUARD, WrongResult

PERIOD = 65521  # of the random values; a prime, so that no stride repeats them
PIECE = 64 * PERIOD  # elements


class _HostBlock:
    """For a back end that takes host addresses."""

    stream = 0

    def __init__(self, device: Any, nbytes: int) -> None:
        self.memory, self.address = host.scratch(nbytes, None)

    def write(self, offset: int, data: np.ndarray) -> None:
        self.memory[offset : offset + data.size] = data

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return self.memory[offset : offset + nbytes]


class Patterned:
    """It holds random values if it has a `seed`, and otherwise NaNs. If some offsets are `live`, the rest hold 0."""

    def __init__(self, program: Program, view: View, seed: int | None = None, live: np.ndarray | None = None) -> None:
        self.view, self.bits = view, np.dtype(f"i{view.itemsize}")
        low, high = view.reach if view.size else (0, -1)
        self.origin = (GUARD + round_up(-low * view.itemsize, BINDING) + view.align % 16) // view.itemsize
        self.span = np.array([low, high + 1]) + self.origin
        self.length = round_up(self.origin + high + 1 + GUARD // view.itemsize, 4)
        self.values = None if seed is None else np.random.default_rng(seed).standard_normal(PERIOD).astype(view.dtype)
        self.live = None if live is None else np.sort(live + self.origin, None)
        self.block = getattr(program.backend, "allocate", _HostBlock)(program.device, self.length * view.itemsize)
        self.address = self.block.address + self.origin * view.itemsize
        for start in range(0, self.length, PIECE):
            self.block.write(start * view.itemsize, self._given(start).view(np.uint8))

    @classmethod
    def scratch(cls, program: Program, nbytes: int) -> "Patterned":
        return cls(program, View.of("workspace", Spec((nbytes // 2,), "float16")))

    def _inside(self, start: int) -> slice:
        return slice(*np.clip(self.span - start, 0, PIECE))

    def _given(self, start: int) -> np.ndarray:
        piece, inside = np.full(min(PIECE, self.length - start), -1, self.bits), self._inside(start)
        if self.values is None:
            return piece
        if self.live is None:
            piece[inside] = np.resize(self.values.view(self.bits), inside.stop)[inside]
        else:
            kept = self.live[slice(*np.searchsorted(self.live, (start, start + PIECE)))] - start
            piece[inside] = 0
            piece[kept] = self.values.view(self.bits)[kept % PERIOD]
        return piece

    def given(self, offsets: np.ndarray) -> np.ndarray:
        """In float64, the values that these live elements were given."""
        assert self.values is not None
        return self.values.astype(np.float64)[(offsets + self.origin) % PERIOD]

    def pieces(self, written: bool) -> Iterator[tuple[int, np.ndarray]]:
        """Its memory now, with the offset of each piece. Only the elements may have changed, and only if `written`."""
        for start in range(0, self.length, PIECE):
            given, inside = self._given(start), self._inside(start)
            found = self.block.read(start * self.bits.itemsize, given.nbytes).view(self.bits)
            if written:
                given[inside] = found[inside]
            if not np.array_equal(found, given):
                raise WrongResult(f"wrote to or beside {self.view.buffer.name}")
            yield start + inside.start - self.origin, found[inside].view(self.view.dtype)

    def inspect(self, written: bool) -> None:
        for _ in self.pieces(written):
            pass

    def samples(self, offsets: np.ndarray) -> np.ndarray:
        """These elements of a result, which must have no NaN, as an unwritten element would be, but in its gaps."""
        got, numbers = np.empty(offsets.shape, self.view.dtype), 0
        for first, piece in self.pieces(written=True):
            here = (offsets >= first) & (offsets < first + piece.size)
            got[here] = piece[offsets[here] - first]
            numbers += piece.size - int(np.count_nonzero(np.isnan(piece)))
        if numbers < self.view.size:
            raise WrongResult(f"{self.view.size - numbers} of {self.view.size} elements are NaN or unwritten")
        if numbers > self.view.size and self.values is None:
            raise WrongResult(f"wrote between the elements of {self.view.buffer.name}")
        return got
