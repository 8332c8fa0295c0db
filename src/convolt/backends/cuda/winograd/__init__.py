"""Winograd's F(4, 3) on tensor cores, at precision="fastest": transform kernels around a float16 GEMM or convolution.

layer_plan    which axes to transform, and the pieces that fit the workspace
prologue_plan whether the pass before a layer rides in its input transform
transforms    the kernels into the points, and the launches of all transforms
output        the kernel out of the points, with the epilogue
ranges        the powers of two that keep every value inside float16's range
vectors       how those kernels address a view
"""

from ....planning import Algorithm
from ....problem import Conv, WithStatistics
from ....problem.winograd import FilterTransform
from . import layer_plan, prologue_plan, transforms_plan

ALGORITHMS = (
    Algorithm(
        "prologue",
        (Conv, WithStatistics),
        prologue_plan.propose,
        wraps=True,
        when="instead",
        takes_expressions=True,
        takes_channel_sums=True,
    ),
    Algorithm("winograd", Conv, layer_plan.propose, takes_expressions=True, takes_channel_sums=True),
    Algorithm("winograd", FilterTransform, transforms_plan.propose_filter),
)
