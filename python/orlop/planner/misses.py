"""What a layer waits for the experts that miss the cache.

A layer misses only a few, and each takes one road whole, so the link and the CPU seldom finish
together. A lone miss leaves one of them idle.
"""

import math
from functools import lru_cache

import numpy as np

from .memory import Figure

MISS_SHARES = np.linspace(0, 1, 129)


def wait_s_per_byte(
    miss_share: Figure, picks: int, link_gbs: float, cpu_gbs: float, shared_gbs: float
) -> Figure:
    """The mean wait over the bytes of all `picks`, each of which misses with this chance."""
    return np.interp(miss_share, MISS_SHARES, _curve(picks, link_gbs, cpu_gbs, shared_gbs))


@lru_cache(64)
def _curve(picks: int, link_gbs: float, cpu_gbs: float, shared_gbs: float) -> Figure:
    misses, fetched = np.ogrid[: picks + 1, : picks + 1]
    waits = np.maximum(fetched / link_gbs, (misses - fetched) / cpu_gbs)
    both_roads = (fetched > 0) & (fetched < misses)
    waits = np.maximum(waits, both_roads * misses / shared_gbs).min(axis=1)
    return _chances(picks) @ waits / picks / 1e9


@lru_cache(8)
def _chances(picks: int) -> Figure:
    """Of each number of misses, for each of MISS_SHARES."""
    misses, share = np.arange(picks + 1), MISS_SHARES[:, None]
    ways = np.array([float(math.comb(picks, count)) for count in range(picks + 1)])
    return ways * share**misses * (1 - share) ** (picks - misses)
