"""The one epilogue of every shader: scale, bias, residual, activation, one rounding, and the store."""

from collections.abc import Sequence

from ...problem import View
from ...problem.iteration_space import Access
from .code import Code

_LOGISTIC = "fn logistic(x: f32) -> f32 { let e = exp(-abs(x)); return select(1.0, e, x < 0.0) / (1.0 + e); }"

# WGSL has no erf. The normal tail is exp(-x^2 / 2) times a minimax polynomial in t, so its error is relative.
_GELU = """let t = 1.0 / (1.0 + 0.3125 * min(abs(x), 16.0));
  let high = ((0.029905286 * t - 0.11193139) * t + 0.09673338) * t + 0.038206473;
  let series = (((high * t + 0.0812885) * t + 0.1174703) * t + 0.12357348) * t + 0.124754004;
  let tail = exp(-0.5 * x * x) * t * series;
  return x * select(1.0 - tail, tail, x < 0.0);"""

# WGSL's tanh promises only an absolute error. The exponential's formula cancels near zero, where a polynomial is used.
_TANH = """let s = x * x;
  let near = x + x * s * (((0.015640317 * s - 0.05223101) * s + 0.13313518) * s - 0.33332622);
  let e = exp(-2.0 * abs(x));
  return select(select(1.0 - e, e - 1.0, x < 0.0) / (1.0 + e), near, s < 0.36);"""

_ACTIVATIONS = {
    "relu": "return select(x, 0.0, x < 0.0);",
    "leaky_relu": "return select(x, x * SLOPE, x < 0.0);",
    "gelu": _GELU,
    "gelu_tanh": "return x * logistic(1.5957691216 * (x + 0.044715 * x * x * x));",
    "silu": "return x * logistic(x);",
    "sigmoid": "return logistic(x);",
    "tanh": _TANH,
}


class Finisher:
    """Stores sums one at a time, or with `vector`, four neighbours at a time."""

    def __init__(self, code: Code, vector: bool) -> None:
        space = code.space
        bias, residual, activation, alpha, beta, *_ = space.epilogue
        self.code, self.activated = code, activation is not None
        self.result = code.bind(space.result, vector)
        self.added = [
            (access, code.bind(access), "" if weight == 1 else f"{code.real(weight)} * ")
            for view, weight in ((bias, 1), (residual, beta))
            if view
            for access in [space.beside_result(view)]
        ]
        if isinstance(alpha, View):
            scale = code.bind(space.beside_result(alpha))
            self.scale = code.let(f"f32({scale.name}[{code.number(scale.origin)}])") + " * "
        else:
            self.scale = "" if alpha == 1 else f"{code.real(alpha)} * "
        if activation:
            body = _ACTIVATIONS[activation.name].replace("SLOPE", code.real(activation.slope))
            code.declarations += [_LOGISTIC, f"fn activate(x: f32) -> f32 {{\n  {body}\n}}"]

    @property
    def places(self) -> list[tuple[Access, int]]:
        """The result and what is added to it, each with the offset of its view in its binding."""
        return [(self.code.space.result, self.result.origin), *((a, bound.origin) for a, bound, _ in self.added)]

    def store(self, guards: Sequence[str], sums: Sequence[str], offsets: Sequence[Sequence[str]]) -> None:
        """`offsets[i][j]` is where the element for `sums[j]` lies in the binding of `places[i]`."""
        code, values = self.code, []
        for j, value in enumerate(sums):
            value = self.scale + value
            for i, (_, bound, weight) in enumerate(self.added, 1):
                value += f" + {weight}{code.let(f'f32({bound.name}[{offsets[i][j]}])')}"
            values.append(f"activate({value})" if self.activated else value)
        if len(sums) == 4:
            statement = f"{self.result.name}[({offsets[0][0]}) >> 2] = {self.result.type}(vec4f({', '.join(values)}));"
        else:
            statement = f"{self.result.name}[{offsets[0][0]}] = {self.result.type}({values[0]});"
        code.line(f"if {' & '.join(guards)} {{ {statement} }}" if guards else statement)
