"""The addition that ends a tensor-core instruction."""

import numpy as np


def accumulated(total, product):
    """total + product. Tensor cores round a float32 sum towards zero, so a long one shrinks."""
    nearest = total + product
    if nearest.dtype != np.float32:
        return nearest
    beyond = (np.abs(nearest) > np.abs(total.astype(np.float64) + product)) & np.isfinite(nearest)
    return (nearest.view(np.int32) - beyond).view(np.float32)
