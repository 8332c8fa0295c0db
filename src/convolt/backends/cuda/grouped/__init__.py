"""Convolution with small groups on tensor cores, in place in either layout, for sm_80 and newer.

grouped_kernel   the two kernels, over `pipeline_kernel` (tile scheduler, stages) and `copy_kernel` (tiles, fragments)
tables           the loads and MMAs that they unroll
grouped_plan     launches the cheapest of the `configs` for a problem that `layers` serves, by `costs`
"""

from .grouped_plan import GROUPED

ALGORITHMS = (GROUPED,)
