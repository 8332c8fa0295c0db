"""What a captured node is in the graph's operators. Each function takes its PyTorch namesake's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from ...graph.autodiff import Variable
from ...graph.operators import attention, convolution, elementwise, norms, reductions, resampling, shapes
from ...graph.values import MOST_AXES, Unsupported
from ...problem import ConvCall
from ...problem.views import Shape
from .formulas import Slot, formula


class Result(NamedTuple):
    """What PyTorch would give: its type, and the float32 precision of its convolutions and of its matrix products."""

    dtype: str
    convolutions: str = "full"
    products: str = "full"


WIDEST_FLASH_HEAD = 256
Translator = Callable[..., Any]
TRANSLATORS: dict[Any, Translator] = {}
KINDS: dict[Any, str] = {}  # "convolution" or "norm", for the functions that a region is made for


def translates(*targets: Any, kind: str | None = None) -> Callable[[Translator], Translator]:
    """A name stands for the tensor method and the function in `torch`."""

    def register(translator: Translator) -> Translator:
        for target in (
            *targets,
            *(getattr(torch, t) for t in targets if isinstance(t, str) and callable(getattr(torch, t, 0))),
        ):
            TRANSLATORS[target] = translator
            KINDS.update({target: kind} if kind else {})
        return translator

    return register


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def each(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * rank if len(values) == 1 else values


def batched(x: Variable, rank: int) -> None:
    require(len(x.shape) == rank + 2, "the input has no batch axis")


# Convolutions and products


def _convolve(
    rank: int, transposed: bool, result: Result, input: Variable, weight: Variable, bias: Any, *geometry: Any
) -> Variable:
    batched(input, rank)
    stride, padding, dilation, groups, extra = (x if isinstance(x, str) else each(x, rank) for x in geometry)
    call = ConvCall.parse(f"conv{rank}d", rank, transposed, stride, padding, dilation, groups[0], extra)
    precision = result.convolutions if result.dtype == "float32" or result.convolutions == "fastest" else "full"
    return convolution.convolve(call, input, weight, bias, result.dtype, precision)


def _conv(
    rank: int,
    result: Result,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Variable:
    return _convolve(rank, False, result, input, weight, bias, stride, padding, dilation, groups, 0)


def _conv_transpose(
    rank: int,
    result: Result,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Variable:
    return _convolve(rank, True, result, input, weight, bias, stride, padding, dilation, groups, output_padding)


def _channels_last_axis(input: Variable) -> tuple[Variable, Callable[[Variable], Variable]]:
    """For a layer that works on the last axis, if that holds a fused tensor's channels: the input with its channels
    back in place, and what turns a result again."""
    if len(input.shape) == 2:
        require(input.value.op != "input", "its input does not come from a fused layer")
        return input, lambda y: y
    back = input.value.turned
    require(back, "its last axis is not the channels of a fused layer")
    return shapes.permute(input, back or ()), lambda y: shapes.permute(y, input.value.detail)


@translates(F.linear)
def _linear(result: Result, input: Variable, weight: Variable, bias: Variable | None = None) -> Variable:
    x, turn = _channels_last_axis(input)
    require(len(x.shape) > 2 and len(weight.shape) == 2, "it is a plain matrix product")
    filter = shapes.reshape(weight, (*weight.shape, *[1] * (len(x.shape) - 2)))
    return turn(_conv(len(x.shape) - 2, result._replace(convolutions=result.products), x, filter, bias))


@translates(F.scaled_dot_product_attention)
def _attention(
    result: Result,
    query: Variable,
    key: Variable,
    value: Variable,
    attn_mask: Variable | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Variable:
    *batch, queries, width = query.shape
    heads, pairs, given = math.prod(batch), (queries, key.shape[-2]), (query, key, value)
    require(width > WIDEST_FLASH_HEAD, "PyTorch's flash kernels serve it")
    require(not any(x and x.needs_gradient for x in (*given, attn_mask)), "its gradient would keep all its scores")
    require(not (dropout_p or is_causal) and key.shape[:-2] == value.shape[:-2] == tuple(batch), "it is not plain")
    bias = None
    if attn_mask:
        whole = attn_mask.shape[-2:] == pairs and attn_mask.shape[:-2] in (
            tuple(batch),
            (1,) * len(attn_mask.shape[2:]),
        )
        require(whole and attn_mask.dtype != "bool", "its mask is boolean, or broadcasts in part")
        bias = attn_mask.value.reshape((math.prod(attn_mask.shape[:-2]), *pairs))
    q, k, v = (x.value.to(result.dtype).reshape((heads, *x.shape[-2:])) for x in given)
    precision = "fast" if result.dtype == "float32" and result.products != "full" else "full"
    attended = attention.attend(q, k, v, bias, width**-0.5 if scale is None else float(scale), precision)
    return Variable(attended.reshape((*batch, queries, value.shape[-1])))


# Norms


@translates(F.batch_norm, kind="norm")
def _batch_norm(
    result: Result,
    input: Variable,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    if not training:
        require(not (running_mean.needs_gradient or running_var.needs_gradient), "its statistics need a gradient")
        return norms.by_statistics(input, running_mean, running_var, weight, bias, eps, result.dtype)
    require(input.value.size > input.shape[1], "it has one value for each channel")
    running = running_mean and norms.Tracked(running_mean.value, running_var.value, float(momentum))
    require(not running or running.mean.op == running.variance.op == "input", "its running statistics are computed")
    return norms.over_pixels(input, weight, bias, float(eps), result.dtype, pooled=True, running=running)


@translates(F.instance_norm, kind="norm")
def _instance_norm(
    result: Result,
    input: Variable,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    if not use_input_stats:
        return _batch_norm(result, input, running_mean, running_var, weight, bias, eps=eps)
    require(not running_mean, "it tracks running statistics")
    require(math.prod(input.shape[2:]) > 1, "it has one value for each channel")
    return norms.over_pixels(input, weight, bias, float(eps), result.dtype)


@translates(F.group_norm, torch.group_norm, kind="norm")
def _group_norm(
    result: Result, input: Variable, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Variable:
    require(input.value.size > num_groups, "it has one value for each group")
    return norms.over_pixels(input, weight, bias, float(eps), result.dtype, width=input.shape[1] // num_groups)


@translates(F.layer_norm, kind="norm")
def _layer_norm(
    result: Result,
    input: Variable,
    normalized_shape: Shape,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    centre: bool = True,
) -> Variable:
    require(len(normalized_shape) == 1 and input.shape[-1] <= reductions.MOST_CHANNELS, "it spans too much")
    x, turn = _channels_last_axis(input)
    return turn(norms.over_channels(x, weight, bias, eps, result.dtype, centre))


@translates(F.rms_norm, torch.rms_norm, kind="norm")
def _rms_norm(
    result: Result, input: Variable, normalized_shape: Shape, weight: Any = None, eps: Any = None
) -> Variable:
    require(eps is not None or input.dtype == "float32", "its eps depends on PyTorch's version")
    return _layer_norm(result, input, normalized_shape, weight, None, 2.0**-23 if eps is None else eps, centre=False)


@translates(F.normalize, kind="norm")
def _normalize(result: Result, input: Variable, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Variable:
    require(p == 2, "it is not the Euclidean norm")
    return norms.unit_length(input, dim % len(input.shape), eps, result.dtype)


def _total(mean: bool, result: Result, input: Variable, dim: Any, keepdim: bool = False) -> Variable:
    axes = {axis % len(input.shape) for axis in each(dim, 1)}
    require(axes, "it sums everything")
    total = reductions.total(input, axes, result.dtype, mean)
    return shapes.reshape(total, [n for axis, n in enumerate(total.shape) if keepdim or axis not in axes])


translates("mean")(partial(_total, True))
translates("sum")(partial(_total, False))


def _root(squares: torch.Tensor) -> torch.Tensor:
    """With no gradient at zero, as a norm has none."""
    return torch.where(squares > 0, torch.where(squares > 0, squares, 1.0).sqrt(), squares)


@translates("norm")
def _norm(result: Result, input: Variable, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Variable:
    require(p == 2 and dim is not None, "it is not the Euclidean norm along some axes")
    wide = result._replace(dtype="float32")
    return by_formula(_root, result, _total(False, wide, by_formula(torch.square, wide, input), dim, keepdim))


@translates(torch.linalg.vector_norm)
def _vector_norm(result: Result, x: Variable, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Variable:
    return _norm(result, x, ord, dim, keepdim)


# Padding, upsampling and pooling


@translates(F.pad, torch._C._nn.pad)
def _pad(result: Result, input: Variable, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Variable:
    pairs = [*zip(pad[::2], pad[1::2]), *[(0, 0)] * len(input.shape)][: len(input.shape)][::-1]
    require(len(pairs) > 2 and not any((*pairs[0], *pairs[1])), "it pads the batch or the channels")
    return resampling.pad(input, tuple(pairs[2:]), "zeros" if mode == "constant" else mode, float(value or 0))


@translates(F.interpolate)
def _interpolate(
    result: Result,
    input: Variable,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Variable:
    old = input.shape[2:]
    scales = each(scale_factor, len(old))
    new = each(size, len(old)) if size is not None else tuple(math.floor(n * scale) for n, scale in zip(old, scales))
    if size is not None or recompute_scale_factor:
        scales = tuple(m / n for n, m in zip(old, new))
    if mode in ("nearest", "nearest-exact"):
        require(all(scale == int(scale) for scale in scales), "a factor is not a whole number")
        return resampling.nearest(input, tuple(map(int, scales)), result.dtype)
    require(mode in ("linear", "bilinear", "trilinear") and not antialias, f"its mode is {mode}")
    require(all(n != m or scale == 1 for n, m, scale in zip(old, new, scales)), "a factor changes no size")
    steps = [(n - 1) / max(m - 1, 1) if align_corners else 1 / scale for n, m, scale in zip(old, new, scales)]
    return resampling.linear(input, new, steps, bool(align_corners), result.dtype)


def _windows(
    rank: int, input: Variable, taps: Any, stride: Any, padding: Any, ceil_mode: bool
) -> list[resampling.Window]:
    batched(input, rank)
    windows = []
    for n, k, s, p in zip(input.shape[2:], *(each(value, rank) for value in (taps, stride or taps, padding))):
        size = (n + 2 * p - k + (s - 1) * ceil_mode) // s + 1
        windows.append(resampling.Window(size - ((size - 1) * s >= n + p), k, s, p))
    return windows


def _max_pool(
    rank: int,
    result: Result,
    input: Variable,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Variable:
    require(max(each(dilation, rank)) == 1 and not return_indices, "it is dilated, or returns indices")
    return resampling.max_pool(input, _windows(rank, input, kernel_size, stride, padding, ceil_mode))


def _avg_pool(
    rank: int,
    result: Result,
    input: Variable,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Variable:
    require(not divisor_override, "it has its own divisor")
    if each(kernel_size, rank) == input.shape[2:] and not any(each(padding, rank)):
        return _adaptive_avg_pool(rank, result, input, 1)
    windows = _windows(rank, input, kernel_size, stride, padding, ceil_mode)
    return resampling.average_pool(input, windows, count_include_pad, result.dtype)


def _adaptive_avg_pool(rank: int, result: Result, input: Variable, output_size: Any) -> Variable:
    batched(input, rank)
    sizes = list(zip(input.shape[2:], each(output_size, rank)))
    if all(new == 1 for _, new in sizes):
        return reductions.total(input, range(2, 2 + rank), result.dtype, mean=True)
    require(all(new and old % new == 0 for old, new in sizes), "its windows differ")
    return _avg_pool(rank, result, input, [old // new for old, new in sizes])


for _rank in 1, 2, 3:
    translates(getattr(F, f"conv{_rank}d"), kind="convolution")(partial(_conv, _rank))
    translates(getattr(F, f"conv_transpose{_rank}d"), kind="convolution")(partial(_conv_transpose, _rank))
    translates(getattr(F, f"max_pool{_rank}d"), getattr(torch, f"max_pool{_rank}d"))(partial(_max_pool, _rank))
    translates(getattr(F, f"avg_pool{_rank}d"))(partial(_avg_pool, _rank))
    translates(getattr(F, f"adaptive_avg_pool{_rank}d"))(partial(_adaptive_avg_pool, _rank))


# Elementwise functions


@translates(F.prelu, "prelu")
def _prelu(result: Result, input: Variable, weight: Variable) -> Variable:
    slopes = shapes.reshape(weight, (1, weight.value.size, *[1] * (len(input.shape) - 2)))
    return by_formula(torch.ops.aten._prelu_kernel.default, result, input, slopes)


@cache
def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def by_formula(function: Callable[..., Any], result: Result, *args: Any, **kwargs: Any) -> Variable:
    operands: list[Variable] = []

    def slot(argument: Any) -> Any:
        if not isinstance(argument, Variable):
            require(isinstance(argument, int | float | str | None), "it is not elementwise arithmetic")
            return argument
        operands.append(argument)
        return Slot(len(operands) - 1, argument.dtype == "bool")

    slots, named = tuple(map(slot, args)), tuple((name, slot(value)) for name, value in kwargs.items())
    rank = max((len(operand.shape) for operand in operands), default=MOST_AXES + 1)
    require(rank <= MOST_AXES, "it is not elementwise arithmetic on up to five axes")
    found, boolean = formula(function, slots, named, rank, any(operand.needs_gradient for operand in operands))
    require(boolean == (result.dtype == "bool"), "it changes its input's kind of type")
    return elementwise.apply(found, operands, result.dtype)


def translator(node: fx.Node) -> Translator:
    if node.target in TRANSLATORS:
        return TRANSLATORS[node.target]
    if isinstance(node.target, str):
        return partial(by_formula, _method(node.target))
    home = getattr(node.target, "__module__", None) or ""
    require(
        home in ("torch", "torch.nn.functional", "torch._C._nn", "_operator"), "it is not one of PyTorch's functions"
    )
    return partial(by_formula, node.target)
