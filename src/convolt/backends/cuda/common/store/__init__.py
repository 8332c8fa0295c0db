"""From tensor-core accumulators to the result, for the Hopper and Ampere kernels, whose fragments lie alike.

epilogue    the store itself; with staging (shared memory) and coords (addresses)
expression  a fused network's elementwise steps; channel_sums is for a norm of each pixel
statistics  each channel's mean and spread, or sums
"""
