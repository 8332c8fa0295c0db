"""The CPU back end, in plain NumPy over the call's addresses."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import reference
from ...planning import Algorithm, Planner, Schedule
from ...planning.rewrites import REWRITES
from ...problem import Buffer, Conv, Gather, Gemm, View
from .. import Runner, Slots


class Host(NamedTuple):
    threads: int
    target: str = "cpu"


class Step(NamedTuple):
    problem: Any

    @property
    def writes(self) -> set[Buffer]:
        return {self.problem.result.buffer}

    @property
    def reads(self) -> set[Buffer]:
        p = self.problem
        return {v.buffer for v in (*p, *p.epilogue.views) if isinstance(v, View) and v is not p.result}

    def __str__(self) -> str:
        return type(self.problem).__name__.lower()


def _propose(problem: Any, planner: Planner) -> Iterator[Schedule]:
    if not (isinstance(problem, Conv) and problem.role == "data" and problem.padding_mode != "zeros"):
        yield Schedule((Step(problem),), 1 + problem.flops / 1e5 + problem.bytes / 1e4, "general", {"rows": 1})


ALGORITHMS = (
    *REWRITES,
    Algorithm("gather", Gather, _propose),
    Algorithm("gemm", Gemm, _propose),
    Algorithm("implicit_gemm", Conv, _propose),
)


def device(place: str | None, target: str | None, threads: int | None) -> Host:
    return Host(threads or os.cpu_count() or 1)


def _gather(p: Gather, read: Callable[[View], Any]) -> Any:
    if p.source is None:
        return np.zeros(p.result.shape)
    shape = (*p.result.shape, *p.over)
    grid, inside, where = np.indices(shape, sparse=True), np.ones(shape, bool), []
    for index, n in zip(p.indices, p.source.shape):
        i, rest = np.divmod(index.start + sum(s * g for s, g in zip(index.steps, grid) if s), index.divisor)
        if p.padding_mode == "reflect":
            i = n - 1 - abs(n - 1 - abs(i))
        elif p.padding_mode != "zeros":
            i = i % n if p.padding_mode == "circular" else np.clip(i, 0, n - 1)
        inside &= (rest == 0) & (i >= 0) & (i < n)
        where.append(np.clip(i, 0, n - 1))
    return np.where(inside, read(p.source)[tuple(where)], 0).sum(tuple(range(len(p.result.shape), len(shape))))


def _convolve(p: Conv, read: Callable[[View], Any]) -> Any:
    x, w, y = (np.zeros(v.shape) if name == p.written else read(v) for name, v in zip("xwy", (p.x, p.w, p.y)))
    x, y = (t.reshape(p.batch, p.groups, -1, *t.shape[2:]) for t in (x, y))
    for tap, outs, ins in reference._windows(p.axes, p.padding_mode):
        if p.role == "weight":
            w[tap] = np.einsum("ngkdhw,ngcdhw->gkc", y[outs], x[ins], optimize=True)
        elif p.role == "data":
            x[ins] += np.einsum("ngkdhw,gkc->ngcdhw", y[outs], w[tap], optimize=True)
        else:
            y[outs] += np.einsum("ngcdhw,gkc->ngkdhw", x[ins], w[tap], optimize=True)
    return {"x": x, "w": w, "y": y}[p.written].reshape(p.result.shape)


def load(steps: Sequence[Any], slots: Slots, device: Host) -> Runner:
    @np.errstate(all="ignore")
    def run(addresses: Sequence[int], stream: int) -> None:
        def array(view: View) -> Any:
            (slot, shift), (low, high), size = slots[view.buffer], view.reach, view.itemsize
            start = addresses[slot] + shift + (view.offset + low) * size
            memory = (ctypes.c_char * ((high - low + 1) * size)).from_address(start)
            return np.ndarray(view.shape, view.dtype, memory, -low * size, [s * size for s in view.strides])

        def read(view: View) -> Any:
            return array(view).astype(np.float64, order="C")

        for (p,) in steps:
            total = (
                read(p.a) @ read(p.b)
                if isinstance(p, Gemm)
                else (_convolve if isinstance(p, Conv) else _gather)(p, read)
            )
            e = p.epilogue
            total = total * (read(e.alpha) if isinstance(e.alpha, View) else e.alpha) + (read(e.bias) if e.bias else 0)
            if e.residual and e.beta:
                total = total + e.beta * read(e.residual)
            array(p.result)[...] = reference.activate(e.activation, total)

    return run


def source(steps: Sequence[Any], device: Host) -> str:
    return "\n".join(map(str, steps))


def seconds(run: Callable[[], Any], device: Host, stream: int) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
