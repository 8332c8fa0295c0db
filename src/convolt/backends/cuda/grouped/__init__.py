"""Convolution with small groups on tensor cores, in place in either layout, for sm_80 and newer."""

from .algorithm import GROUPED

ALGORITHMS = (GROUPED,)
