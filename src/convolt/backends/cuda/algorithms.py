"""Every algorithm of the CUDA back end."""

from ...planning.rewrites import REWRITES

ALGORITHMS = (*REWRITES,)
