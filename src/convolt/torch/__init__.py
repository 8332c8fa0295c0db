"""convolt in place of PyTorch's convolution, and fused with the layers that follow it."""

from .dropin import Observation, disable, enable, observe
from .fusion import fuse, fused

__all__ = ["Observation", "disable", "enable", "fuse", "fused", "observe"]
