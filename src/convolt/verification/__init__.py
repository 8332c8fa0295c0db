"""Checks of the kernels on the user's own device and compiler."""
