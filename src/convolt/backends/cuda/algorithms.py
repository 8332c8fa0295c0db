"""Every algorithm of the CUDA back end."""

from ...planning.relayout import RELAYOUT, RELAYOUT_ONCE
from ...planning.rewrites import REWRITES
from . import depthwise, hopper, normalisation, portable

ALGORITHMS = (
    *REWRITES,
    RELAYOUT,
    RELAYOUT_ONCE,
    *portable.ALGORITHMS,
    *depthwise.ALGORITHMS,
    *hopper.ALGORITHMS,
    *normalisation.ALGORITHMS,
)
