"""Triton kernels for every GPU from sm_75 on, and for any strides, sizes and types."""

from .gathers import DIRECT, GATHER

ALGORITHMS = (GATHER, DIRECT)
