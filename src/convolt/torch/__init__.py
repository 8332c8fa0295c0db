"""convolt in place of PyTorch's convolution, and fused with the layers that follow it."""

from ..errors import MissingExtraError

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise MissingExtraError("convolt.torch", "torch") from error

from .dropin import Observation, disable, enable, observe
from .explanation import explain, fused
from .fusion import fuse, unfuse

__all__ = ["Observation", "disable", "enable", "explain", "fuse", "fused", "observe", "unfuse"]
