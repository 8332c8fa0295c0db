"""The command line."""

import typer

from . import bench
from .common import plain_errors

app = typer.Typer(
    help="Convolution and GEMM as CUDA, CPU and WebGPU kernels written in Python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback()(lambda: None)
app.command()(plain_errors(bench.bench))
