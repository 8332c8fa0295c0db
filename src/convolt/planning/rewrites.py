"""The rewrites that every back end shares."""

from .matrices import AS_GEMM
from .phases import PHASES
from .trivial import TRIVIAL

REWRITES = (TRIVIAL, PHASES, AS_GEMM)
