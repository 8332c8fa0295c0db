"""From a problem, a device description and a list of algorithms to a schedule. No GPU library is imported here."""

from .memory import Layout, lay_out
from .planner import Algorithm, Device, NoFit, Planner, Schedule, Step, chain, names_of

__all__ = ["Algorithm", "Device", "Layout", "NoFit", "Planner", "Schedule", "Step", "chain", "lay_out", "names_of"]
