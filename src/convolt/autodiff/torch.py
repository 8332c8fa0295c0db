"""PyTorch's registration."""

from ..runtime import run as apply

__all__ = ["apply"]
