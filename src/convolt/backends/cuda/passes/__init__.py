"""Norm passes: generated kernels that take a tensor through registers once, and the kernels that finish their sums."""

from .epilogue_plan import CONV_PASS
from .pass_plan import PASS

ALGORITHMS = (PASS, CONV_PASS)
