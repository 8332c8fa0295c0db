"""Runs a region: compiles it for the shapes that it meets, and makes it one node of autograd's graph."""

import operator
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, fx

from ... import convolution, settings
from ...arrays import torch as tensors
from ...graph.compiled import Compiled
from ...graph.executable import Target
from ...graph.values import Unsupported, inverse
from ...graph.vetting import Unchecked
from ...problem import Spec
from ...problem.views import Shape
from ...settings import Options
from .. import aten, dropin
from ..autograd import intercepted, ordinary
from . import donation, observation
from .examples import autocast_at, example, memories, order_of, tensors_of
from .interpreter import name_of
from .lowerer import Lowerer, Precisions
from .partition import Cut, writes_in_place
from .rival import Rival
from .translation import KINDS

LIBRARY: Any = tensors
MOST_SHAPES = 256  # for which one region stays compiled
_RESHAPES: dict[Any, Any] = {"view": "reshape", "view_as": "reshape_as"}  # layouts inside may differ from PyTorch's
_PLAIN = frozenset(tensors.PLAIN)


@cache
def target_for(device: torch.device) -> Target | None:
    """None where a region runs as PyTorch's operators around our convolutions."""
    return Target.of(str(device), Rival(device)) if device.type == "cuda" and aten.serves(device) else None


class Frozen:
    """A model's packed weights, which all its regions and shapes share."""

    def __init__(self) -> None:
        self._shared: dict[torch.device, WeakValueDictionary[Hashable, Tensor]] = defaultdict(WeakValueDictionary)
        self._found: WeakKeyDictionary[Compiled, dict[Hashable, Any]] = WeakKeyDictionary()

    def clear(self) -> None:
        self._found.clear()

    def constants(self, compiled: Compiled, arrays: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
        """The copies and their addresses."""
        found, key = self._found.setdefault(compiled, {}), tuple(map(id, weights))
        if key not in found:
            copies = compiled.constants(LIBRARY, arrays, self._shared[arrays[0].device])
            found[key] = copies, [copy.data_ptr() for copy in copies], weights  # which keeps their ids theirs
        return found[key][:2]


def _copied(cut: Cut, inputs: Sequence[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for i, node in enumerate(cut.nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        target = _RESHAPES.get(node.target, node.target)
        copies[node] = graph.create_node(node.op, target, args, kwargs, f"step_{i}")
        copies[node].meta["dtype"] = name_of(tensors_of(node)[0].dtype)
    graph.output([copies[node] for node in cut.outputs])
    return graph


def laid_out(tensor: Tensor, order: Shape) -> Tensor:
    turned = tensor.permute(order)
    return tensor if turned.is_contiguous() else turned.contiguous().permute(inverse(order)).clone()


def _symbolic(tensor: Tensor) -> list[bool]:
    return [not isinstance(n, int) for n in (*tensor.shape, *tensor.stride())]


def _is_fixed(node: fx.Node) -> bool:
    tensor = example(node)
    static = not any(_symbolic(tensor))
    return static and node.op == "placeholder" and (isinstance(tensor, torch.nn.Parameter) or tensor.ndim == 1)


class Region:
    """Takes `tensors` and then `sizes`, in the order of the nodes that `arguments` gives."""

    def __init__(
        self,
        cut: Cut,
        changes: Mapping[str, Any],
        frozen: Callable[[], Frozen | None] = lambda: None,
        guarded: bool = True,
    ) -> None:
        nodes = self.arguments(cut)
        self.graph, self.count = _copied(cut, nodes), sum(bool(tensors_of(node)) for node in nodes)
        self.orders = [order_of(example(node)) for node in cut.outputs]
        self.tracked = [nodes.index(node) for node in cut.tracked]
        self.overwritten = [i for i, node in enumerate(nodes) if node in cut.exposed]
        self.exposed = {i for i, node in enumerate(cut.outputs, self.count) if node in cut.exposed}
        self.dropped: list[int] = []  # see `donation`
        self._changes, self._frozen = {**changes, "strict": False}, frozen
        examples = [example(node) for node in nodes[: self.count]]
        self._parameters = [i for i, tensor in enumerate(examples) if isinstance(tensor, torch.nn.Parameter)]
        # Dynamo's guards hold the shapes and strides of parameters and buffers; those of the others are looked at.
        self._varying = [i for i in range(self.count) if not (guarded and _is_fixed(nodes[i]))]
        self._lowerer = Lowerer(self.graph, self.orders, {i: _symbolic(examples[i]) for i in self._varying})
        self.autocast = autocast_at(cut.nodes[0])
        self._float32 = next((i for i, tensor in enumerate(examples) if tensor.dtype is torch.float32), None)
        written = set().union(*(memories(node) for node in cut.nodes if writes_in_place(node)))
        self._written = [i for i, node in enumerate(nodes) if memories(node) & written]
        self._compiled: dict[Hashable, Compiled | None] = {}
        self._latest: tuple[list[int], Hashable] = [], True  # addresses, and how they are aligned
        self._module: fx.GraphModule | None = None
        self._our_convolutions = True
        self._lock = threading.Lock()

    @staticmethod
    def arguments(cut: Cut) -> list[fx.Node]:
        return sorted(cut.inputs, key=lambda node: not tensors_of(node))

    def options(self) -> Options:
        return _changed(dropin.in_force() or settings.current(), *self._changes.items())

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        arrays, sizes = list(arguments[: self.count]), arguments[self.count :]
        recorded = torch.is_grad_enabled() and any(array.requires_grad for array in arrays)
        for i in self.overwritten if recorded else ():
            arrays[i] = arrays[i].clone()
        compiled, addresses = self.prepared(arrays, sizes, recorded)
        if compiled is None:
            return self.unfused(arguments)
        if recorded:  # launched first, so that the GPU works while autograd goes through the operands
            made = compiled.forward(LIBRARY, arrays[0], list(arrays), addresses)
            return _Function.apply(self, compiled, sizes, made, *arrays)
        if frozen := self._frozen():
            copies, places = frozen.constants(compiled, arrays, [arrays[i] for i in self._parameters])
            arrays += copies
            addresses += places
        donation.donate(arrays, self.dropped)
        return compiled.forward(LIBRARY, arguments[0], arrays, addresses)

    def prepared(self, arrays: Sequence[Tensor], sizes: Sequence[int], needs: Any) -> tuple[Compiled | None, list[int]]:
        """`needs` says which arrays need a gradient; True stands for those that require one."""
        target, options = target_for(arrays[0].device), self.options()
        if target is None or options.tune or not _PLAIN.issuperset(map(type, arrays)) or intercepted():
            return None, []
        addresses = list(map(Tensor.data_ptr, arrays))
        latest, aligned = self._latest
        if addresses != latest:
            aligned = not reduce(operator.or_, addresses) & 15 or tuple(address & 15 for address in addresses)
            self._latest = addresses.copy(), aligned
        float32 = arrays[self._float32 or 0]
        precisions = tuple(options.precision or tensors.precision(float32, gemm) for gemm in (False, True))
        layouts = [(arrays[i].shape, arrays[i].stride(), arrays[i].is_neg()) for i in self._varying]
        key = target, options, precisions, needs, aligned, *sizes, *layouts
        if key not in self._compiled:
            with self._lock:
                if len(self._compiled) >= MOST_SHAPES:
                    del self._compiled[next(iter(self._compiled))]
                needs = _each(needs, arrays)
                self._compiled[key] = self._compile(arrays, sizes, needs, target, options, precisions, aligned)
        compiled = self._compiled.get(key)
        if dropin.observers and compiled:
            specs = list(map(tensors.spec, arrays))
            translate = partial(self._lowerer.translated, specs, sizes, _each(needs, arrays), precisions)
            observation.show_forward(
                compiled, translate, str(arrays[0].device), options._replace(precision=precisions[0])
            )
        return compiled, addresses

    def _compile(
        self,
        arrays: Sequence[Tensor],
        sizes: Sequence[int],
        needs: Sequence[bool],
        target: Target,
        options: Options,
        precisions: Precisions,
        aligned: Hashable,
    ) -> Compiled | None:
        try:
            if any(map(Tensor.is_neg, arrays)):
                raise Unsupported("a tensor is a negated view")
            if any(needs):
                return Compiled(self._lowerer.differentiable(arrays, sizes, needs, precisions), (), target, options)
            work = self._lowerer.work(arrays, sizes, precisions, aligned)
            return Compiled(work, self._parameters if self._frozen() else (), target, options)
        except Unsupported as error:
            if isinstance(error, Unchecked) and options.precision != "full":  # which PyTorch might not keep to
                self._our_convolutions, self._module = False, None
            reason = str(error)
        except (AssertionError, LookupError, RecursionError) as error:  # nothing has run yet, so the model still can
            reason = f"planning it failed with {error!r}; please report this"
        shapes = ", ".join(str(tuple(arrays[i].shape)) for i in self._varying)
        warnings.warn(f"convolt: a part of the model runs unfused on inputs {shapes}: {reason}", stacklevel=1)
        return None

    def unfused(self, arguments: Sequence[Any]) -> list[Tensor]:
        """By PyTorch's operators and, unless a check has failed, our convolutions. Running statistics may be None."""
        if self._module is None:
            graph = fx.Graph()
            graph.output(graph.graph_copy(self.graph, {}))
            for node in graph.nodes:
                if KINDS.get(node.target) == "convolution" and self._our_convolutions:
                    node.target = getattr(convolution, node.target.__name__)  # type: ignore[union-attr]
            self._module = fx.GraphModule({}, graph)
        with settings.using(self.options()), torch.autocast(*self.autocast):
            results = self._module.forward(*(x.clone() if i in self._written else x for i, x in enumerate(arguments)))
        return list(map(laid_out, results, self.orders))

    def unfused_gradients(
        self, arrays: Sequence[Any], sizes: Sequence[int], given: Sequence[Tensor | None], options: Options
    ) -> dict[int, Any]:
        """From a second forward pass, which autograd follows, so that they can be differentiated in turn.

        `options` are those of the first: this may run on another thread.
        """
        recorded = torch.is_grad_enabled()
        with torch.enable_grad(), settings.using(options):
            # Views, so that an operand that was computed from another is not differentiated twice.
            views: list[Any] = [None if i in self.tracked else array.view_as(array) for i, array in enumerate(arrays)]
            results = self.unfused([*views, *sizes])
        outputs, seeds = zip(*((y, dy) for y, dy in zip(results, given) if dy is not None and y.requires_grad))
        wanted = [i for i, view in enumerate(views) if view is not None and view.requires_grad]
        found = torch.autograd.grad(
            outputs, [views[i] for i in wanted], seeds, create_graph=recorded, allow_unused=True
        )
        return dict(zip(wanted, found))


def _each(needs: bool | Sequence[bool], arrays: Sequence[Tensor]) -> Sequence[bool]:
    return [needs and array.requires_grad for array in arrays] if isinstance(needs, bool) else needs


@cache
def _changed(options: Options, *changes: tuple[str, Any]) -> Options:
    return options._replace(**dict(changes))


def run_backward(compiled: Compiled, saved: list[Tensor], given: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """The operands' gradients by their numbers. `saved` is used up."""
    present = [tensors.plain(gradient) for gradient in given if gradient is not None]
    if not present:
        return {}
    if dropin.observers:
        observation.show_backward(compiled)
    layouts = iter(present)
    specs = tuple(None if gradient is None else _spec(next(layouts)) for gradient in given)
    try:
        run, reached = compiled.backward(specs)
    except Unsupported as error:  # the kernels for the usual layouts have passed their check
        warnings.warn(f"convolt: gradients are copied into their results' layouts: {error}", stacklevel=1)
        run, reached = compiled.backward(compiled.usual)
        pairs = [(LIBRARY.empty(spec, present[0])[0], dy) for spec, dy in zip(compiled.usual, given) if spec]
        present = [copy.zero_() if dy is None else copy.copy_(dy) for copy, dy in pairs]
    saved += present
    return dict(zip(reached, run(LIBRARY, present[0], saved, list(map(Tensor.data_ptr, saved)))))


def _spec(gradient: Tensor) -> Spec:
    return Spec(gradient.shape, gradient.dtype, gradient.stride(), align=tensors.spec(gradient).align)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, compiled: Compiled, sizes: Any, made: list[Tensor], *arrays: Tensor) -> Any:
        everything, results = (*arrays, *made), made[: len(region.orders)]
        ctx.save_for_backward(
            *(everything[i].clone() if i in region.exposed else everything[i] for i in compiled.saved)
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result, needs in zip(results, compiled.differentiable) if not needs))
        # Only a second derivative needs the other operands, so changing them in place must not fail the first.
        ctx.others = {i: arrays[i] for i in compiled.unsaved}
        ctx.versions = {i: array._version for i, array in ctx.others.items() if not array.is_inference()}
        ctx.region, ctx.compiled, ctx.sizes, ctx.options = region, compiled, sizes, region.options()
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        saved = list(ctx.saved_tensors)
        if torch.is_grad_enabled() or not ordinary(given):
            found = _differentiably(ctx, saved, given)
        else:
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
                ctx.others = None
            found = run_backward(ctx.compiled, saved, given)
        return None, None, None, None, *map(found.get, range(ctx.region.count))


def _differentiably(ctx: Any, saved: Sequence[Tensor], given: Sequence[Tensor | None]) -> dict[int, Any]:
    if any(ctx.others[i]._version != version for i, version in ctx.versions.items()):
        raise RuntimeError("convolt: a tensor that a second derivative of a fused model needs was changed in place")
    known = dict(zip(ctx.compiled.saved, saved)) | ctx.others
    return ctx.region.unfused_gradients([known[i] for i in range(ctx.region.count)], ctx.sizes, given, ctx.options)


dropin.hide_from_dynamo(_Function.backward)
