"""Attention with heads too wide for a flash kernel's registers, as in an autoencoder's middle block.

A head of 512 channels does 2,048 FLOPs for each score, which repays writing the scores out: so this is two GEMMs with
a softmax pass between them. Keys are taken in parts, each with its own maximum, and the parts are merged at the end.
"""

from collections.abc import Iterator
from functools import reduce

from ...problem import cdiv, round_up
from ...problem.symbols import least
from ..values import Value, resized
from .reductions import MOST_CHANNELS, summed

SWAP = 0, 2, 1
SCORES = 64 << 20  # that exist at a time, at six bytes each
LEAST = -3e38  # stands for the maximum of scores that are all masked, so that their weights are 0 and not NaN


def _slabs(size: int, most: int) -> Iterator[tuple[int, int]]:
    """(start, count) of about equal slabs, which start on whole tiles."""
    step = round_up(cdiv(size, cdiv(size, most)), 128)
    return ((start, least(step, size - start)) for start in (i * step for i in range(cdiv(size, step))))


def _product(a: Value, b: Value, precision: str) -> Value:
    return a.graph.add("gemm", (a, b), precision, (*a.shape[:2], b.shape[2]), "float32")


def _part(q: Value, k: Value, v: Value, bias: Value | None, scale: float, precision: str) -> tuple[Value, ...]:
    """Each query's largest score, the sum of its weights, and its weighted sum of `v`. The keys are the channels."""
    graph, scores = q.graph, _product(k, q, precision) * scale + (bias or 0)
    peak = graph.add("channel_max", (scores,), None, resized(scores.shape, 1, 1), "float32").apply("maximum", LEAST)
    weights = graph.elementwise("exp", scores - peak, dtype=v.dtype)
    return peak.in_memory, summed(weights, [1]).in_memory, _product(v, weights, precision)


def _merged(parts: list[tuple[Value, ...]], dtype: str) -> Value:
    peaks, totals, sums = zip(*parts)
    highest = reduce(lambda a, b: a.apply("maximum", b), peaks)
    shares = [(peak - highest).apply("exp") for peak in peaks]
    total, result = (reduce(Value.__add__, map(Value.__mul__, terms, shares)) for terms in (totals, sums))
    # The total is at least 1, unless all of a query's keys are masked. PyTorch then gives zeros.
    return result.graph.elementwise("mul", result, 1 / total.apply("maximum", 1.0), dtype=dtype)


def attend(q: Value, k: Value, v: Value, bias: Value | None, scale: float, precision: str) -> Value:
    """softmax(scale * q @ k.T + bias) @ v, of (heads, tokens, channels) and a (heads or 1, queries, keys) bias."""
    q, v, bias = q.permute(SWAP), v.permute(SWAP), bias and bias.permute(SWAP).in_memory
    (heads, keys, _), results = k.shape, []
    for rows in _slabs(q.shape[2], cdiv(SCORES, heads * least(keys, MOST_CHANNELS))):
        queries, terms = q.narrow(2, *rows), bias and bias.narrow(2, *rows)
        parts = [
            _part(queries, k.narrow(1, *cut), v.narrow(2, *cut), terms and terms.narrow(1, *cut), scale, precision)
            for cut in _slabs(keys, MOST_CHANNELS)
        ]
        results.append(_merged(parts, q.dtype))
    return q.graph.cat(results, 2).permute(SWAP)
