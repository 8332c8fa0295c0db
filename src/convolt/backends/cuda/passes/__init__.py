"""Norm passes: generated kernels that take a tensor through registers once, and the kernels that finish their sums."""

from .pass_plan import CONV_MOMENTS, PASS

ALGORITHMS = (PASS, CONV_MOMENTS)
