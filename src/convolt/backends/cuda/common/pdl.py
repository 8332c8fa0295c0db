"""Programmatic dependent launch: on sm_90 and later, a kernel's preamble overlaps the tail of the kernel before."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel before, then let the next one start its own wait."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
