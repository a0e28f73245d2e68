"""How often drafts have been right lately."""

from collections.abc import Iterable
from itertools import accumulate
from operator import mul

PRIOR_WEIGHT = 2.0


class Odds:
    """The share of hits in about the last `memory` trials, which begins at `prior`."""

    def __init__(self, prior: float, memory: int) -> None:
        self.chance = prior
        self._weight, self._memory = PRIOR_WEIGHT, memory

    def count(self, hit: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.chance += (hit - self.chance) / self._weight


def in_a_row(chances: Iterable[float]) -> list[float]:
    """For each token of a draft, the chance that it and all before it are right."""
    return list(accumulate(chances, mul))
