"""Arrays on a device, in poisoned memory between guard bands."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np

from ..arrays import numpy as host
from ..backends import Runner
from ..errors import Error
from ..problem import Spec, View, round_up

GUARD = 512  # bytes on each side of every array
BINDING = 256  # what the address of an array on a device must be a multiple of, apart from its own misalignment
POISON = -1  # as bits, a NaN in every floating-point type
PERIOD = 65521  # of the random values; a prime, so that no stride repeats them
PIECE = 64 * PERIOD  # elements


class WrongResult(Error, AssertionError):
    """A kernel gave a wrong value, or wrote where it must not."""


class Site(Protocol):
    """Where kernels run: a `Program`, or a graph's target."""

    @property
    def backend(self) -> Any: ...

    @property
    def device(self) -> Any: ...


class _HostBlock:
    """For a back end that takes host addresses."""

    stream = 0

    def __init__(self, device: Any, nbytes: int) -> None:
        self.memory, self.address = host.scratch(nbytes, None)

    def write(self, offset: int, data: np.ndarray) -> None:
        self.memory[offset : offset + data.size] = data

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return self.memory[offset : offset + nbytes]


class GuardedBuffer:
    """It holds only poison, unless a subclass says otherwise in `_given`. It moves in pieces, so any size will do."""

    def __init__(self, site: Site, view: View) -> None:
        self.view, self.bits = view, np.dtype(f"i{view.itemsize}")
        low, high = view.reach if view.size else (0, -1)
        misalignment = 0 if site.device.target == "webgpu" else view.align % 16  # a binding starts each array
        self.origin = (GUARD + round_up(-low * view.itemsize, BINDING) + misalignment) // view.itemsize
        self.span = np.array([low, high + 1]) + self.origin
        self.length = round_up(self.origin + high + 1 + GUARD // view.itemsize, 4)
        self.block = getattr(site.backend, "allocate", _HostBlock)(site.device, self.length * view.itemsize)
        self.address = self.block.address + self.origin * view.itemsize
        for start in range(0, self.length, PIECE):
            self.block.write(start * view.itemsize, self._given(start).view(np.uint8))

    @staticmethod
    def workspace(site: Site, nbytes: int) -> "GuardedBuffer":
        return GuardedBuffer(site, View.of("workspace", Spec((nbytes,), "float8_e5m2")))  # any 1-byte type

    def _inside(self, start: int) -> slice:
        return slice(*np.clip(self.span - start, 0, PIECE))

    def _given(self, start: int) -> np.ndarray:
        """The bits that the piece from `start` on holds before the run."""
        return np.full(min(PIECE, self.length - start), POISON, self.bits)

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


def run_guarded(runner: Runner, buffers: Iterable[GuardedBuffer], workspace: GuardedBuffer) -> None:
    """The caller inspects the `buffers`, since it knows which of them may change."""
    runner([buffer.address for buffer in (*buffers, workspace)], workspace.block.stream)
    workspace.inspect(written=True)


class Filled(GuardedBuffer):
    """It holds an array of the host's, or poison, with poison in any gaps between the elements."""

    def __init__(self, site: Site, view: View, array: Any = None) -> None:
        self.view = view
        low, high = view.reach if view.size else (0, -1)
        self.memory = np.full(high + 1 - low, POISON, f"i{view.itemsize}")
        if array is not None:
            self._elements(self.memory).view(view.dtype)[...] = array
        super().__init__(site, view)

    def _elements(self, memory: np.ndarray) -> np.ndarray:
        view = self.view
        first = -view.reach[0] * view.itemsize if view.size else 0
        return np.ndarray(view.shape, memory.dtype, memory, first, [s * view.itemsize for s in view.strides])

    def _given(self, start: int) -> np.ndarray:
        piece, inside = super()._given(start), self._inside(start)
        piece[inside] = self.memory[max(start - self.span[0], 0) :][: len(piece[inside])]
        return piece

    def read(self) -> np.ndarray:
        """The elements now. Nothing else may have changed."""
        memory = np.concatenate([piece for _, piece in self.pieces(written=True)]).view(self.bits)
        found = self._elements(memory).copy()
        self._elements(memory)[...] = self._elements(self.memory)
        if not np.array_equal(memory, self.memory):
            raise WrongResult(f"wrote between the elements of {self.view.buffer.name}")
        return found.view(self.view.dtype)


@lru_cache(16)
def _normal(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(PERIOD)


class Patterned(GuardedBuffer):
    """With a `seed` it holds random values that repeat, so that the host keeps only one period of them.

    They are normal values, or what `shaped` makes of those. If some offsets are `live`, the rest hold 0.
    """

    def __init__(
        self,
        site: Site,
        view: View,
        seed: int | None = None,
        live: np.ndarray | None = None,
        shaped: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.values = None if seed is None else (shaped or np.asarray)(_normal(seed)).astype(view.dtype)
        self.live = None if live is None else np.sort(live, None)
        super().__init__(site, view)

    def _given(self, start: int) -> np.ndarray:
        piece, inside = super()._given(start), self._inside(start)
        if self.values is None:
            return piece
        if self.live is None:
            piece[inside] = np.resize(self.values.view(self.bits), inside.stop)[inside]
        else:
            first = start - self.origin
            kept = self.live[slice(*np.searchsorted(self.live, (first, first + PIECE)))] - first
            piece[inside] = 0
            piece[kept] = self.values.view(self.bits)[kept % PERIOD]
        return piece

    def given(self, offsets: np.ndarray) -> np.ndarray:
        """In float64, the values that these live elements were given."""
        shifted = offsets + self.origin
        return self._exact.take(shifted - shifted // PERIOD * PERIOD)  # NumPy vectorises `//` but not `%`

    @cached_property
    def _exact(self) -> np.ndarray:
        assert self.values is not None
        return self.values.astype(np.float64)

    def _count(self, written: int) -> None:
        if written < self.view.size:
            raise WrongResult(f"{self.view.size - written} of {self.view.size} elements are NaN or unwritten")
        if written > self.view.size and self.values is None:
            raise WrongResult(f"wrote between the elements of {self.view.buffer.name}")

    def samples(self, offsets: np.ndarray) -> np.ndarray:
        """These elements of a result, which must have no NaN, as an unwritten element would be, but in its gaps."""
        got, numbers = np.empty(offsets.shape, self.view.dtype), 0
        for first, piece in self.pieces(written=True):
            here = (offsets >= first) & (offsets < first + piece.size)
            got[here] = piece[offsets[here] - first]
            numbers += piece.size - int(np.count_nonzero(np.isnan(piece)))
        self._count(numbers)
        return got

    def contents(self, numbers: bool) -> np.ndarray:
        """A result's memory from its lowest element on. All must have been written, and with `numbers` none as NaN."""
        memory = np.concatenate([piece for _, piece in self.pieces(written=True)])
        if self.values is None:
            absent = np.isnan(memory) if numbers else memory.view(self.bits) == POISON
            self._count(memory.size - int(np.count_nonzero(absent)))
        return memory
