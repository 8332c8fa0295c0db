"""Every algorithm of the CUDA back end."""

from ...planning.rewrites import REWRITES
from . import portable

ALGORITHMS = (*REWRITES, *portable.ALGORITHMS)
