"""Checks of the kernels on the user's own device and compiler."""

from ..runtime import Program


def vet(program: Program, insist: bool) -> None:
    """Leave a CUDA program with a schedule that passes the check before first use."""
    from . import first_use  # which needs Triton

    first_use.vet(program, insist)
