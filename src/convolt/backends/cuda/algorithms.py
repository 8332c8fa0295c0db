"""Every algorithm of the CUDA back end."""

from ...planning.planner import taking_expressions
from ...planning.rewrites import REWRITES
from ...planning.rewrites.relayout import RELAYOUT, RELAYOUT_ONCE
from . import ampere, depthwise, grouped, hopper, multi_tensor, passes, portable, winograd
from .stream_k import STREAM_K
from .thin import THIN

ALGORITHMS = (
    *REWRITES,
    *taking_expressions(RELAYOUT, RELAYOUT_ONCE, STREAM_K, *portable.ALGORITHMS),
    *depthwise.ALGORITHMS,
    *grouped.ALGORITHMS,
    *taking_expressions(*hopper.ALGORITHMS, *ampere.ALGORITHMS),
    *passes.ALGORITHMS,
    *multi_tensor.ALGORITHMS,
    THIN,
    *winograd.ALGORITHMS,  # after the direct kernels, whose cost tells it whether to try
)
