"""Plans a call for its arrays, remembers the `Program` and runs it."""

from .ahead import compile_launches, compile_programs
from .program import MOST_PROGRAMS, Program, effective, library_for, planned, program_for, remember, run

__all__ = [
    "MOST_PROGRAMS",
    "Program",
    "compile_launches",
    "compile_programs",
    "effective",
    "library_for",
    "planned",
    "program_for",
    "remember",
    "run",
]
