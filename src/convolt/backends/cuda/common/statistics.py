"""Where a convolution whose epilogue takes statistics leaves them."""

from ....planning import Schedule
from ....problem import View
from ..jit.launch import Launch, Written

NAME = "statistics"


def statistics_of(schedule: Schedule) -> View:
    """The pieces that a schedule for a `WithStatistics` leaves in its workspace, for a later step to merge."""
    passed = (value for step in schedule.steps if isinstance(step, Launch) for value in step.flat.passed)
    return next(value.view for value in passed if isinstance(value, Written) and value.view.buffer.name == NAME)
