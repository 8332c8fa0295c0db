"""`convolt.signal.convolve` beside the fastest method of `scipy.signal`, or of `cupyx.scipy.signal` on a GPU."""

import importlib
import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .. import signal
from ..problem.views import Shape

DTYPES = ("float32", "float64")
SECONDS = 0.015  # for which a contestant is called again and again
# Products a microsecond that the peer's direct method is far from reaching. It is skipped only where, even at this
# rate, it would lose to the peer's FFT; it would run for minutes there.
BEYOND_DIRECT = {
    ("cpu", 1): 1e5,
    ("cpu", 2): 1e3,
    ("cpu", 3): 1e3,
    ("cuda", 1): 2e7,
    ("cuda", 2): 2e7,
    ("cuda", 3): 2e7,
}

_FILTERS = {
    (1_000,): (3, 31, 255),
    (100_000,): (3, 31, 255, 2_047, 48_001, 100_000),
    (2_000_000,): (3, 31, 255, 2_047, 48_001, 100_000),
    (128, 128): (3, 7, 31),
    (1080, 1920): (3, 7, 15, 31, 127),
    (32, 32, 32): (3, 7),
    (40, 80, 80): ((31, 63, 63),),
    (64, 160, 160): (3, 7, 15, (31, 63, 63)),
}
_LARGER_FILTERS = {  # a GPU is hardly busy with those above
    (20_000_000,): (3, 31, 255, 2_047, 100_000),
    (4096, 4096): (3, 7, 31),
    (128, 400, 400): (3, 7, (31, 63, 63)),
}


class Case(NamedTuple):
    input: Shape
    taps: Shape
    dtype: str

    @property
    def mode(self) -> str:
        return "full" if len(self.input) == 1 else "same"


class Row(NamedTuple):
    input: str
    filter: str
    dtype: str
    mode: str
    convolt_us: float
    peer_us: float
    peer_method: str
    speedup: float


def cases(place: str) -> Iterator[Case]:
    for shape, filters in (_FILTERS | _LARGER_FILTERS if place == "cuda" else _FILTERS).items():
        for taps in filters:
            yield from (Case(shape, taps if isinstance(taps, tuple) else (taps,) * len(shape), d) for d in DTYPES)


def timed(run: Callable[[], Any], wait: Callable[[], Any]) -> tuple[float, Any]:
    """The shortest wall-clock time, in microseconds, of a call and the wait for it; and the result.

    The first call may plan or compile, so it is never the only one.
    """
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < SECONDS:
        result = None  # so that the next call can have its memory
        start = time.perf_counter()
        result = run()
        wait()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times), result


def libraries(place: str) -> tuple[Any, Any, Callable[[], Any]]:
    """The array library, the peer, and a function that waits for the device."""
    if place == "cpu":
        return np, importlib.import_module("scipy.signal"), lambda: None
    cupy = importlib.import_module("cupy")
    return cupy, importlib.import_module("cupyx.scipy.signal"), cupy.cuda.runtime.deviceSynchronize


@lru_cache(2)
def _random(shape: Any, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32) - 0.5


def operands(case: Case, xp: Any) -> tuple[Any, Any]:
    x, w = (xp.asarray(_random(shape, seed)).astype(case.dtype) for seed, shape in enumerate(case[:2]))
    return x, w


def measure(case: Case, place: str) -> Row:
    """Raises if the result is not the peer's."""
    xp, peer, wait = libraries(place)
    arguments = (*operands(case, xp), case.mode)
    ours, got = timed(partial(signal.convolve, *arguments), wait)
    times = {"oaconvolve": timed(partial(peer.oaconvolve, *arguments), wait)[0]}
    times["fftconvolve"], expected = timed(partial(peer.fftconvolve, *arguments), wait)
    if not abs(got - expected).max() <= 200 * np.finfo(case.dtype).eps * abs(expected).max():
        raise AssertionError(f"{case}: the result is not that of {peer.__name__}")
    if math.prod(case.input) * math.prod(case.taps) / BEYOND_DIRECT[place, len(case.input)] < min(times.values()):
        times["direct"] = timed(partial(peer.convolve, *arguments, "direct"), wait)[0]
    method = min(times, key=times.__getitem__)
    shapes = ("x".join(map(str, shape)) for shape in (case.input, case.taps))
    figures = round(ours, 1), round(times[method], 1), method, round(times[method] / ours, 2)
    return Row(next(shapes), next(shapes), case.dtype, case.mode, *figures)
