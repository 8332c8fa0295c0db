"""The derivatives of every call, as further calls. Nothing here knows a framework.

Arrays need only arithmetic, comparison, `shape`, `dtype`, `mT`, `reshape` and `sum`. None stands for zeros.
A framework `split`s a call, keeps the operands that `reads` names, and asks for `gradients` or `tangents`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import ArgumentTypeError
from ..problem import Activation, ConvCall, GemmCall, UnfoldCall
from ..problem.views import Shape

Array = Any
Differentiable = ConvCall | GemmCall | UnfoldCall
TENSORS = ("input", "weight", "output")  # a convolution's first three operands, by their names in `wanted`


class Framework(NamedTuple):
    """Differentiable operations. `apply` returns a tuple for a call with several results."""

    apply: Callable[[Any, Sequence[Array]], Any]
    where: Callable[[Array, Array, Any], Array]
    cast: Callable[[Array, Any], Array]
    broadcast: Callable[[Array, Shape], Array]


class Saved(NamedTuple):
    """A call that has run: its operands, their shapes, and its result if it has an activation."""

    call: Differentiable
    operands: Sequence[Array | None]
    shapes: Sequence[Any]
    result: Array | None = None


def activation_of(call: Differentiable) -> Activation | None:
    return getattr(call, "activation", None)


def split(call: Any) -> tuple[Any, Activation | None]:
    """The call to record, and the activation to apply after it if its slope cannot be told from its result."""
    activation = activation_of(call)
    if activation is None or (activation.name in ("relu", "leaky_relu", "sigmoid", "tanh") and activation.slope >= 0):
        return call, None
    return call._replace(activation=None), activation


def reads(call: Differentiable, needed: Sequence[bool]) -> list[bool]:
    """Which operands the `needed` gradients are made from: each factor of a product needs the others."""
    factors = {ConvCall: (0, 1, 2), GemmCall: (0, 1, 3), UnfoldCall: ()}[type(call)]
    return [i in factors and any(needed[j] for j in factors if j != i) for i in range(len(needed))]


def _through_activation(framework: Framework, saved: Saved, change: Array) -> Array:
    activation, y = activation_of(saved.call), saved.result
    if activation is None or y is None or change is None:
        return change
    if activation.name == "sigmoid":
        return change * (y * (1 - y))
    if activation.name == "tanh":
        return change * ((1 - y) * (1 + y))
    return framework.where(y > 0, change, change * activation.slope if activation.slope else 0)


def _one(size: Any) -> bool:
    """A traced size counts as larger: to test one that depends on data would fail."""
    return isinstance(size, int) and size == 1


def _sum_to(array: Array, shape: Shape) -> Array:
    """The adjoint of broadcasting."""
    lead = len(array.shape) - len(shape)
    axes = tuple(i for i, n in enumerate(array.shape) if i < lead or (_one(shape[i - lead]) and not _one(n)))
    return array.sum(axes).reshape(shape) if axes else array


def _add(total: Array | None, term: Array | None) -> Array | None:
    return term if total is None else total if term is None else total + term


def _refuse_float8(call: ConvCall, operands: Sequence[Array | None]) -> None:
    if call.scaled or any(operand is not None and operand.dtype.itemsize == 1 for operand in operands):
        raise ArgumentTypeError(f"{call.name}: a float8 convolution has no gradients; detach its arrays")


def _pass(framework: Framework, saved: Saved, wanted: tuple[str, ...], tensors: Sequence[Array | None]) -> Any:
    """The same convolution, without its epilogue, solved for other tensors; only those that it reads are passed."""
    call: Any = saved.call
    call = call._replace(
        wanted=wanted,
        activation=None,
        input_shape=saved.shapes[0] or call.input_shape,
        weight_shape=saved.shapes[1] or call.weight_shape,
    )
    read = [any(want != name and (want != "bias" or name == "output") for want in wanted) for name in TENSORS]
    return framework.apply(call, [tensor if used else None for tensor, used in zip(tensors, read)] + [None, None])


def _per_channel(bias: Array, call: ConvCall) -> Array:
    return bias.reshape(bias.shape[0], *[1] * call.rank)


def _convolution(
    framework: Framework, saved: Saved, call: ConvCall, cotangents: Sequence[Array], needed: Sequence[bool]
) -> list[Array | None]:
    """sum(output * conv(input, weight)) is linear in each of the three, and each pass is its derivative by one.

    So a pass's gradient for an operand is the pass for that operand, with the cotangent in the result's place.
    """
    _refuse_float8(call, saved.operands)
    grads: list[Array | None] = [None] * 5
    for want, cotangent in zip(call.wanted, cotangents):
        if cotangent is None:
            continue
        if want == "bias":
            if needed[2]:
                grads[2] = _add(grads[2], framework.broadcast(_per_channel(cotangent, call), saved.shapes[2]))
            continue
        tensors = [cotangent if name == want else tensor for name, tensor in zip(TENSORS, saved.operands)]
        asked = {name: i for i, name in enumerate((*TENSORS, "bias")) if needed[i] and name != want}
        for wanted in [tuple(asked)] if want == "output" and asked else [(name,) for name in asked]:
            found = _pass(framework, saved, wanted, tensors)
            for name, grad in zip(wanted, found if len(wanted) > 1 else [found]):
                grads[asked[name]] = _add(grads[asked[name]], grad)
        if needed[4]:
            grads[4] = _sum_to(cotangent, saved.shapes[4])
    return grads


def _gemm(
    framework: Framework, saved: Saved, call: GemmCall, cotangent: Array, needed: Sequence[bool]
) -> list[Array | None]:
    a, b, _, alpha, _ = saved.operands

    def product(factor: Array, turned: Array, swap: bool, shape: Shape) -> Array:
        """alpha * factor.mT @ turned, or its transpose, summed over the batch axes that `shape` lacks."""
        dtype = turned.dtype if factor.dtype.itemsize == 1 else factor.dtype
        pair = [framework.cast(matrix, dtype) for matrix in ((turned, factor) if swap else (factor, turned))]
        if len(turned.shape) > 2 and _one(math.prod(shape[:-2])):  # one long sum, with no product for each batch entry
            pair = [matrix.reshape(math.prod(matrix.shape[:-1]), matrix.shape[-1]) for matrix in pair]
            return framework.apply(GemmCall(call.alpha, trans_a=True), [*pair, None, alpha, None]).reshape(shape)
        return _sum_to(framework.apply(GemmCall(call.alpha, trans_a=True), [*pair, None, alpha, None]), shape)

    grads: list[Array | None] = [None] * 5
    if needed[0]:
        grads[0] = product(b if call.trans_b else b.mT, cotangent.mT, not call.trans_a, saved.shapes[0])  # type: ignore[union-attr]
    if needed[1]:
        grads[1] = product(a.mT if call.trans_a else a, cotangent, call.trans_b, saved.shapes[1])  # type: ignore[union-attr]
    if needed[2] and call.beta:
        grads[2] = _sum_to(cotangent if call.beta == 1 else cotangent * call.beta, saved.shapes[2])
    if needed[3]:
        wide = "float64" if cotangent.dtype.itemsize == 8 else "float32"
        unscaled = framework.apply(call._replace(activation=None, out_dtype=wide), [a, b, None, None, None])
        grads[3] = (unscaled * cotangent).sum().reshape(saved.shapes[3])
    if needed[4]:
        grads[4] = _sum_to(cotangent, saved.shapes[4])
    return grads


def gradients(
    framework: Framework, saved: Saved, cotangents: Sequence[Array | None], needed: Sequence[bool]
) -> list[Array | None]:
    """For each operand that is `needed`, its gradient. Where a GEMM mixes types, the framework must cast it."""
    call = saved.call
    cotangents = [_through_activation(framework, saved, cotangent) for cotangent in cotangents]
    if isinstance(call, ConvCall):
        return _convolution(framework, saved, call, cotangents, needed)
    if cotangents[0] is None:
        return [None] * len(needed)
    if isinstance(call, GemmCall):
        return _gemm(framework, saved, call, cotangents[0], needed)
    size = None if call.output_size else tuple(saved.shapes[0][-len(call.kernel_size) :])
    return [framework.apply(call._replace(output_size=size), cotangents)]


def _varied(operands: Sequence[Array | None], changes: Sequence[Array | None], which: int) -> list[Array | None]:
    return [change if i == which else operand for i, (operand, change) in enumerate(zip(operands, changes))]


def tangents(framework: Framework, saved: Saved, changes: Sequence[Array]) -> list[Array]:
    """Each result's change, by the product rule, given all the operands and a change (not None) for each."""
    call, operands = saved.call, saved.operands
    if isinstance(call, UnfoldCall):
        return [framework.apply(call, changes)]
    linear = call._replace(activation=None)
    if isinstance(call, GemmCall):
        a, b, _, alpha, _ = operands
        da, db, dc, dalpha, dbias = changes
        total = framework.apply(linear, [da, b, dc, alpha, dbias]) + framework.apply(linear, [a, db, None, alpha, None])
        totals = [total if alpha is None else total + framework.apply(linear, [a, b, None, dalpha, None])]
    else:
        _refuse_float8(call, operands)
        totals = []
        for want in call.wanted:
            factors = [2] if want == "bias" else [i for i, name in enumerate(TENSORS) if name != want]
            terms = [_pass(framework, saved, (want,), _varied(operands, changes, i)[:3]) for i in factors]
            total = _add(sum(terms[1:], terms[0]), changes[4])
            totals.append(total if changes[3] is None else total + _per_channel(changes[3], call))
    return [_through_activation(framework, saved, total) for total in totals]
