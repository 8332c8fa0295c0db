"""The call behind `gemm`."""

from itertools import zip_longest
from typing import NamedTuple

from ..errors import ArgumentError, ArgumentTypeError
from .calls import Operands, Resolved, broadcast, common_dtype, given, result_spec
from .records import Activation, Epilogue, Gemm
from .views import FLOAT8S, FLOATS, Shape, Spec, View, accumulator


class GemmCall(NamedTuple):
    """`alpha` is the number to scale by, unless an array of that name is among the operands."""

    alpha: float = 1.0
    beta: float = 1.0
    trans_a: bool = False
    trans_b: bool = False
    activation: Activation | None = None
    out_dtype: str | None = None

    @property
    def name(self) -> str:
        return "gemm"

    @property
    def operands(self) -> tuple[str, ...]:
        return ("a", "b", "c", "alpha", "bias")

    def result_shape(self, a: Shape, b: Shape) -> Shape:
        if len(a) < 2 or len(b) < 2:
            raise ArgumentError(f"gemm: a and b must have at least 2 axes, got shapes {a} and {b}")
        m, k = a[:-3:-1] if self.trans_a else a[-2:]
        depth, n = b[:-3:-1] if self.trans_b else b[-2:]
        if k != depth:
            raise ArgumentError(
                f"gemm: op(a) is {m} x {k}, so op(b) must have {k} rows, got {depth} x {n} "
                f"(a {a}, trans_a={self.trans_a}; b {b}, trans_b={self.trans_b})"
            )
        pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
        if any(p != q and 1 not in (p, q) for p, q in pairs):
            raise ArgumentError(f"gemm: the batch axes of a {a} and b {b} do not broadcast")
        return (*(q if p == 1 else p for p, q in pairs), m, n)

    def result_dtype(self, named: dict[str, Spec]) -> str:
        factors = {name: named[name] for name in "ab"}
        if all(spec.dtype in FLOAT8S for spec in factors.values()):
            dtype = "bfloat16"
        else:
            dtype = common_dtype("gemm", factors, FLOATS + FLOAT8S)
        if self.out_dtype not in (None, *FLOATS):
            raise ArgumentTypeError(f"gemm: out_dtype must be one of {', '.join(FLOATS)}, got {self.out_dtype}")
        result = self.out_dtype or dtype
        for name in {"c", "bias"} & named.keys():
            if named[name].dtype not in (dtype, result):
                common_dtype("gemm", {"result": Spec((), result), name: named[name]})
        if "alpha" in named and named["alpha"].dtype not in FLOATS:
            common_dtype("gemm", {"result": Spec((), accumulator(dtype)), "alpha": named["alpha"]})
        return result

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        named = given(self, specs, "a", "b")
        shape = self.result_shape(named["a"].shape, named["b"].shape)
        result = result_spec("gemm", Spec(shape, self.result_dtype(named)), out)
        views = {name: View.of(name, spec) for name, spec in named.items()} | {"output": View.of("output", result)}
        if "alpha" in views and views["alpha"].size != 1:
            raise ArgumentError(f"gemm: alpha must be a number or an array of one, got shape {views['alpha'].shape}")
        a = views["a"].swap(-1, -2) if self.trans_a else views["a"]
        b = views["b"].swap(-1, -2) if self.trans_b else views["b"]
        added = {name: broadcast("gemm", name, views[name], shape) for name in ("bias", "c") if name in views}
        alpha = views["alpha"].restrided(shape, [0] * len(shape)) if "alpha" in views else self.alpha
        residual = added.get("c") if self.beta else None
        epilogue = Epilogue(added.get("bias"), residual, self.activation, alpha, self.beta if residual else 1.0)
        a, b = (v.broadcast(shape[:-2] + v.shape[-2:]) for v in (a, b))
        problem = Gemm(a, b, views["output"], epilogue, precision)
        return Resolved(problem, tuple(view.buffer for view in views.values()), (result,))
