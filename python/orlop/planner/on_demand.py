"""What a prompt chunk waits for if it asks for its experts, as decode does, and streams none.

Only the experts that its tokens pick leave the host. The link takes the busiest of them and the CPU
the rest, so that both finish together, and the GPU waits for both.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from .drive import popularity_sigma
from .memory import Figure, running

DEFAULT_ROWS, PICKS_WITH_CPU, PICKS_WITHOUT = 256, 16, 2
"""The runtime always asks up to these rows, or up to so many picks for each expert if fewer."""
BINS = 128
SHARES = np.linspace(0, 1, BINS + 1)


class Roads(NamedTuple):
    """Seconds for each byte of an expert."""

    link_s: float
    cpu_s: float
    """For one token. Infinite if the CPU takes no share."""
    cpu_row_s: float
    """For each further token."""
    memory_s: float
    """What both roads together cannot beat."""


def default_rows(experts: int, used: int, cpu_share: bool) -> int:
    return min((PICKS_WITH_CPU if cpu_share else PICKS_WITHOUT) * experts // used, DEFAULT_ROWS)


def picked_share(rarest_share: Figure, mean_picks: float, skew: float) -> Figure:
    """Of all experts, those that are picked at all and are among the `rarest_share`."""
    return np.interp(rarest_share, SHARES, running(-np.expm1(-_picks(mean_picks, skew))) / BINS)


def wait_s_per_byte(missing_share: Figure, mean_picks: float, skew: float, roads: Roads) -> Figure:
    """Over the bytes of all experts, where VRAM lacks the rarest `missing_share` of them."""
    return np.interp(missing_share, SHARES, _curve(mean_picks, skew, roads))


@lru_cache(256)
def _curve(mean_picks: float, skew: float, roads: Roads) -> Figure:
    picks = _picks(mean_picks, skew)
    picked = -np.expm1(-picks)
    read = running(picked)
    if roads.cpu_s == np.inf:
        return read * roads.link_s / BINS
    cpu_s = running(picked * roads.cpu_s + (picks - picked) * roads.cpu_row_s)
    # By how many are missing, and how many of those the CPU takes.
    link_s = np.maximum(read[:, None] - read, 0) * roads.link_s
    return np.maximum(np.maximum(link_s, cpu_s).min(1), read * roads.memory_s) / BINS


@lru_cache(256)
def _picks(mean_picks: float, skew: float) -> Figure:
    """The tokens that pick an expert, for each bin of experts from the rarest up."""
    normal = NormalDist()
    scores = np.array([normal.inv_cdf((n + 0.5) / BINS) for n in range(BINS)])
    weights = np.exp(popularity_sigma(skew) * scores)
    return mean_picks * weights / weights.mean()
