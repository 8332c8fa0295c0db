"""Translates and lowers a region for the shapes that it meets. Without gradients, once its sizes have changed a few
times, a recording of that does the same in a tenth of the time."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from ...arrays import torch as tensors
from ...graph.values import Unsupported
from ...graph.work import Lowered, Operand, Work
from ...planning.recordings import Recordings
from ...problem import Spec
from ...problem.views import Shape, dense_strides
from .examples import gradient_order
from .interpreter import Interpreter

WORTH_RECORDING = 2  # misses at one place; a recording takes about four times as long as lowering
Precisions = tuple[str, ...]


class Lowerer:
    """The graph's placeholders are tensors and then sizes, and its results lie in these `orders`. For each tensor that
    may change from call to call, `symbolic` says which of its sizes and then strides Dynamo expects to."""

    def __init__(self, graph: fx.Graph, orders: Sequence[Shape], symbolic: dict[int, list[bool]]) -> None:
        self._graph, self._orders, self._symbolic = graph, orders, symbolic
        self._recordings = Recordings()

    def translated(
        self, specs: Sequence[Spec], sizes: Sequence[int], needs: Sequence[bool], precisions: Precisions
    ) -> dict[fx.Node, Any]:
        """The value of each node, from the first placeholder on."""
        interpreter, placeholders = Interpreter(*precisions), self._graph.find_nodes(op="placeholder")
        for node, spec, need in zip(placeholders, specs, needs):
            interpreter.tensor(node, spec.shape, spec.dtype, need)
        interpreter.values.update(zip(placeholders[len(specs) :], sizes))
        for node in self._graph.nodes:
            if "dtype" in node.meta:
                interpreter.run(node, node.meta["dtype"])
        return interpreter.values

    def _lowered(
        self, specs: Sequence[Spec], sizes: Sequence[int], gradients: Sequence[Spec | None], precisions: Precisions
    ) -> Lowered:
        values = self.translated(specs, sizes, list(map(bool, gradients)), precisions)
        operands = list(map(Operand, values.values(), specs, gradients))
        variables = [values[node] for node in self._graph.output_node().all_input_nodes]
        results = [Spec(v.shape, v.dtype, dense_strides(v.shape, order)) for v, order in zip(variables, self._orders)]
        return Lowered(operands, list(zip(variables, results)))

    def differentiable(
        self, arrays: Sequence[Tensor], sizes: Sequence[int], needs: Sequence[bool], precisions: Precisions
    ) -> Lowered:
        gradients = [
            Spec(x.shape, x.dtype, dense_strides(x.shape, gradient_order(x))) if need else None
            for x, need in zip(arrays, needs)
        ]
        return self._lowered(list(map(tensors.spec, arrays)), sizes, gradients, precisions)

    def _work(self, arrays: Sequence[Tensor], precisions: Precisions, *numbers: Any) -> Work:
        """With `numbers` for the symbolic sizes and strides, and then for the region's own sizes."""
        specs, rest = list(map(tensors.spec, arrays)), iter(numbers)
        for i, mask in self._symbolic.items():
            spec, rank = specs[i], len(mask) // 2
            layout = [next(rest) if changes else n for n, changes in zip((*spec.shape, *spec.strides), mask)]
            specs[i] = Spec(layout[:rank], spec.dtype, layout[rank:], align=spec.align)
        return self._lowered(specs, list(rest), [None] * len(specs), precisions).forward

    def work(self, arrays: Sequence[Tensor], sizes: Sequence[int], precisions: Precisions, aligned: Hashable) -> Work:
        """`aligned` stands for the arrays' alignments."""
        fixed, numbers = list[int](), list[int]()
        for i, mask in self._symbolic.items():
            for n, changes in zip((*arrays[i].shape, *arrays[i].stride()), mask, strict=True):
                (numbers if changes else fixed).append(n)
        numbers += sizes
        work, place = self._recordings.replay((precisions, aligned, *fixed), numbers)
        if work is None:
            lower = partial(self._work, arrays, precisions)
            work = lower(*numbers)
            if self._recordings.count(place) == WORTH_RECORDING:
                self._recordings.record(place, numbers, lower, work, (Unsupported,))
        return work
