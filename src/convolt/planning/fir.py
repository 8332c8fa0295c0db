"""What the back ends' FIR kernels serve."""

from ..problem import Conv, Epilogue

LONGEST = 2**30  # of an axis, so that a position plus a tap fits in 32 bits


def is_fir(problem: Conv) -> bool:
    """One filter slides over one channel, a step at a time, along rows that are contiguous."""
    return (
        problem.role == "forward"
        and problem.w.shape[:3] == problem.stride == problem.dilation == (1, 1, 1)
        and problem.dtype == problem.y.dtype in ("float32", "float64")
        and problem.padding_mode == "zeros"
        and problem.epilogue == Epilogue()
        and all(view.vector(-1) for view in (problem.x, problem.y))
        and all(max(axis.size, axis.out + axis.taps, abs(axis.before)) < LONGEST for axis in problem.axes)
    )
