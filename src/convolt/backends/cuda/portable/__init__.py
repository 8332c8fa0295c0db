"""Triton kernels for every GPU from sm_75 on, and for any strides, sizes and types."""

from .fir_plan import FIR
from .gathers import DIRECT, GATHER
from .matrices import FLAT, GEMM, IMPLICIT_GEMM
from .summed_copy_plan import SUMMED_COPY

ALGORITHMS = (GATHER, SUMMED_COPY, GEMM, *IMPLICIT_GEMM, *FLAT, *DIRECT, FIR)
