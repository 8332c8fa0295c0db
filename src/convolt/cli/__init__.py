"""The command line."""

import typer

from . import bench, check, demo, plan, refit, run
from .common import plain_errors

app = typer.Typer(
    help="Convolution and GEMM as CUDA, CPU and WebGPU kernels written in Python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in demo.demo, plan.plan, bench.bench, check.check, refit.refit:
    app.command()(plain_errors(command))
app.command(context_settings={"allow_interspersed_args": False})(plain_errors(run.run))
