"""Depthwise convolution near the speed of memory, for sm_80 and newer."""

from .algorithm import DEPTHWISE

ALGORITHMS = (DEPTHWISE,)
