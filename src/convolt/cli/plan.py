"""`convolt plan`."""

from typing import Annotated

import typer
from typer import Argument, Option

import convolt

from .. import settings
from ..bench import report
from ..bench.cases import PASSES
from ..bench.lists import sizes, type_name
from ..errors import ArgumentError
from ..plans import Plan, request
from ..problem import ConvCall, Spec, arguments
from ..runtime import Program
from .common import chosen_backend, console, layout_name, one_of

CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_WINDOW = ("stride", "padding", "dilation")
TAKES = {
    **dict.fromkeys(CONVOLUTIONS[:3], (*_WINDOW, "groups", "activation")),
    **dict.fromkeys(CONVOLUTIONS[3:], (*_WINDOW, "groups", "activation", "output_padding")),
    "depthwise_conv2d": (*_WINDOW, "activation"),
    "gemm": ("trans_a", "trans_b", "activation"),
    "im2col": _WINDOW,
    "col2im": (*_WINDOW, "output_size"),
}
Text = str | None


def plan(
    function: Annotated[str, Argument(help=f"One of {', '.join(TAKES)}.")],
    input: Annotated[str, Argument(help="The first array's shape, such as 8,64,56,56.")],
    weight: Annotated[str, Argument(help="The second array's shape; for im2col and col2im, the filter's size.")],
    stride: Annotated[Text, Option(help="One number, or one for each axis.")] = None,
    padding: Annotated[Text, Option(help="Numbers, valid, same or causal.")] = None,
    dilation: Text = None,
    groups: Text = None,
    output_padding: Text = None,
    output_size: Annotated[Text, Option(help="For col2im.")] = None,
    activation: Text = None,
    trans_a: Annotated[bool, Option("--trans-a")] = False,
    trans_b: Annotated[bool, Option("--trans-b")] = False,
    direction: Annotated[str, Option("--pass", help="fwd, dgrad or wgrad.")] = "fwd",
    dtype: str = "float32",
    layout: Annotated[str, Option(help="Channels first or last.")] = "first",
    target: Annotated[Text, Option(help="sm_80, sm_90, ..., cpu or webgpu; by default the best present.")] = None,
    precision: Annotated[Text, Option(help="full, fast or fastest.")] = None,
    algorithm: Text = None,
    workspace_limit: Annotated[int | None, Option(help="In bytes.")] = None,
    candidates: Annotated[bool, Option("--candidates", help="List the other algorithms and tiles too.")] = False,
    ptx: Annotated[bool, Option("--ptx", help="Print only the kernels' text.")] = False,
) -> None:
    """Say what would run for a shape, and why. It needs no GPU."""
    name = one_of("the function", function.replace("-", "_"), list(TAKES))
    typed = dict(zip(_WINDOW, (stride, padding, dilation)), groups=groups, activation=activation)
    typed |= {"output_padding": output_padding, "output_size": output_size}
    given = {key: sizes(value) for key, value in (typed | {"trans_a": trans_a, "trans_b": trans_b}).items() if value}
    if extra := [key for key in given if key not in TAKES[name]]:
        raise ArgumentError(f"{name} takes no --{extra[0].replace('_', '-')}")
    if name == "col2im" and not output_size:
        raise ArgumentError("col2im needs --output-size")

    def spec(key: str, text: str) -> Spec:
        shape = arguments.shape(name, key, sizes(text))
        return Spec(shape, type_name(dtype), channels_last=layout_name(layout) == "last" and name != "gemm")

    if "col" in name:
        call, specs = request(getattr(convolt, name), spec("input", input), kernel_size=sizes(weight), **given)
    else:
        call, specs = request(getattr(convolt, name), spec("input", input), spec("weight", weight), **given)
    if (direction := one_of("--pass", direction, list(PASSES))) != "fwd":
        if not isinstance(call, ConvCall) or activation:
            raise ArgumentError(f"--pass {direction} is for convolutions with no activation")
        call, specs = call.backward([PASSES[direction]], specs[0], specs[1], call.resolve(specs).results[0])
    options = settings.Options().updated(precision=precision, algorithm=algorithm, workspace_limit=workspace_limit)
    if target is None:
        options = options._replace(backend=chosen_backend(None))
    planned = Plan(Program(call, specs, options, target and target.strip().lower()))
    typer.echo(planned.ptx() if ptx else planned)
    if candidates and not ptx:
        table = report.table("algorithm", "category", "tiles", "estimated us", "workspace", words=3)
        for s in planned.program.candidates(exhaustive=True):
            table.add_row(s.algorithm, s.category, report.tiles(s), f"{s.cost:.1f}", str(s.workspace))
        console.print(table)
