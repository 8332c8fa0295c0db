"""Runs a launch's compiled PTX on host memory, a warp at a time.

Beyond computing the results, it refuses what a GPU would answer with a fault, a hang or an occasional wrong value:
accesses out of bounds or misaligned, deadlock, and shared memory or accumulators used while an asynchronous
operation owns them. To add an instruction, write one function under `@instruction` in the file of its kind.
"""

from . import arithmetic, matrices, synchronisation, tma, transfers  # noqa: F401  (they register the instructions)
from .launching import run
from .memory import Fault

__all__ = ["Fault", "run"]
