"""What a step reads from the drive, in a stage whose experts exceed VRAM and host memory."""

from functools import lru_cache
from statistics import NormalDist

import numpy as np

from .memory import Figure

SHARES = np.linspace(0, 1, 513)
ANCHOR_SHARE = 0.25
"""The share of the experts at which the curve meets the VRAM cache's formula."""


def drive_miss_rate(drive_share: Figure, skew: float) -> Figure:
    """The share of expert uses that go to the drive, if it has the least used `drive_share`.

    Popularity is taken as log-normal. That follows published hit rates out to the rare experts
    that matter here, where the cache's formula is far too hopeful.
    """
    return np.interp(drive_share, SHARES, _curve(skew))


def popularity_sigma(skew: float) -> float:
    """The standard deviation of the logarithm of an expert's popularity."""
    normal, anchor = NormalDist(), max((1 - ANCHOR_SHARE) ** skew, 1e-12)
    return normal.inv_cdf(1 - ANCHOR_SHARE) - normal.inv_cdf(anchor)


@lru_cache(8)
def _curve(skew: float) -> list[float]:
    normal, sigma = NormalDist(), popularity_sigma(skew)
    return [0.0, *(normal.cdf(normal.inv_cdf(share) - sigma) for share in SHARES[1:-1]), 1.0]
