"""The parts of a `Library` that has no lazy values, version counters, streams or precision switches of its own."""

from typing import Any


def plain(array: Any) -> Any:
    return array


def touch(array: Any) -> None:
    pass


def writable(array: Any) -> bool:
    return True


def stream(array: Any) -> int:
    return 0


def capturing(array: Any) -> bool:
    return False


def precision(array: Any, gemm: bool) -> str:
    return "full"
