"""convolt in place of PyTorch's convolution."""

from .dropin import Observation, disable, enable, observe

__all__ = ["Observation", "disable", "enable", "observe"]
