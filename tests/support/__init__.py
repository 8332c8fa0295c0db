"""Runs calls into poisoned, guarded memory and compares every element with the float64 reference."""

from .checking import check, check_every_schedule, random, run
from .sites import SITES, Site

__all__ = ["SITES", "Site", "check", "check_every_schedule", "random", "run"]
