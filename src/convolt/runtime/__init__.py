"""Plans a call for its arrays, remembers the `Program` and runs it."""

from .ahead import compile_launches, compile_programs
from .cache import MOST_PROGRAMS, effective, library_for, planned, programs, remember, run
from .program import Program
from .tuning import tune

__all__ = [
    "MOST_PROGRAMS",
    "Program",
    "compile_launches",
    "compile_programs",
    "effective",
    "library_for",
    "planned",
    "programs",
    "remember",
    "run",
    "tune",
]
