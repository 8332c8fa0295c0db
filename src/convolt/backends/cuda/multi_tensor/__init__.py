"""Many independent gathers in one launch, on sm_80 and newer: a network's weights, or its weight gradients."""

from .gathers_plan import MULTI_TENSOR

ALGORITHMS = (MULTI_TENSOR,)
