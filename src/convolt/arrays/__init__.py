"""One way to look at, and to allocate, the arrays of NumPy, PyTorch, CuPy, JAX and the WebGPU device."""

import importlib
from collections.abc import Hashable
from typing import Any, Protocol

from ..errors import ArgumentTypeError
from ..problem import Spec

_MODULES = {
    "numpy.ndarray": "numpy",
    "torch.Tensor": "torch",
    "cupy.ndarray": "cupy",
    "jax.Array": "jax",
    "jax.Tracer": "jax",
    "jaxlib.ArrayImpl": "jax",
    "convolt.Array": "webgpu",
}
_MASKED = {"numpy.MaskedArray": ".filled(0)", "torch.MaskedTensor": ".to_tensor(0)"}


class Library(Protocol):
    """What each module of this package provides."""

    def inspect(self, array: Any) -> tuple[Hashable, int]:
        """Quickly: a value that differs wherever `spec` or the need for `plain` does, and the first address."""

    def spec(self, array: Any) -> Spec: ...

    def plain(self, array: Any) -> Any:
        """The array itself, or a copy if its memory does not hold its values as `spec` can describe them."""

    def copy(self, array: Any) -> Any:
        """The same values in the same order of axes, out of reach of later changes and of autograd."""

    def writable(self, array: Any) -> bool: ...

    def touch(self, array: Any) -> None:
        """Tell the library that a kernel overwrites the array."""

    def empty(self, spec: Spec, like: Any) -> tuple[Any, int]:
        """A new array on the device of `like`, from the library's allocator, and its 16-byte aligned address."""

    def scratch(self, nbytes: int, like: Any) -> tuple[Any, int]:
        """Memory that lasts while the object lives and, on a GPU, until the current stream is done with it."""

    def stream(self, array: Any) -> int:
        """The handle of the CUDA stream that the caller works on; 0 on the host."""

    def capturing(self, array: Any) -> bool:
        """Whether that stream is being captured in a CUDA graph."""

    def precision(self, array: Any, gemm: bool) -> str:
        """The float32 precision that the library's own settings ask for."""

    def to_numpy(self, array: Any) -> Any: ...


_libraries: dict[type, Library | None] = {}


def library_name(kind: type) -> str | None:
    """Told by the names of the type's bases and their packages, so that no library is imported to ask."""
    names = [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]
    if masked := next((name for name in names if name in _MASKED), None):
        raise ArgumentTypeError(
            f"convolt would ignore the mask of a {masked}; fill it first, as with {_MASKED[masked]}"
        )
    return next((_MODULES[name] for name in names if name in _MODULES), None)


def find(kind: type) -> Library | None:
    if kind not in _libraries:
        name = library_name(kind)
        module: Any = importlib.import_module(f".{name}", __name__) if name else None
        _libraries[kind] = module
    return _libraries[kind]


def library_of(op: str, name: str, array: Any) -> Library:
    library = find(type(array))
    if library is None:
        raise ArgumentTypeError(f"{op}: {name} must be a NumPy, PyTorch, CuPy or JAX array, got {type(array).__name__}")
    return library
