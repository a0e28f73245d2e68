"""What a step costs with drafts in it, as measured, and so how many are worth checking."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median_low

import numpy as np

SAMPLES = 5
TRUSTED_SAMPLES = 2
"""The first step of a size also pays for its memory, so one sample says little."""
PLAIN_PERIOD = 100
"""Of so many steps, one goes without drafts, to keep the yardstick true."""
FORGET_STEPS = 2000
HOPEFUL_TOKEN = 0.12
"""What a drafted token is taken to add to a step, beyond the sizes that have been measured."""
MIN_GAIN = 1.04


class Prices:
    """Prices are multiples of a plain step of the same replies, so they hold at other depths."""

    def __init__(self, max_tokens: int) -> None:
        self._sizes = np.arange(max_tokens + 1)
        self._plain: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._plain_at: dict[int, int] = defaultdict(int)
        """Both go by the number of replies, which alternates when one sits steps out."""
        self._replies = self._steps = 0
        self._samples: dict[tuple[int, int], tuple[int, deque[float]]] = {}
        """By replies and drafted tokens: the latest step of that size, and its prices."""
        self._curve: list[float] | None = None

    @property
    def plain_s(self) -> float:
        return max(median_low(self._plain[self._replies]), 1e-9)

    def known(self, replies: int) -> bool:
        """False while a plain step has to be timed."""
        self._select(replies)
        fresh = self._steps - self._plain_at[replies] < PLAIN_PERIOD
        return len(self._plain[replies]) >= TRUSTED_SAMPLES and fresh

    def _select(self, replies: int) -> None:
        if replies != self._replies:
            self._replies, self._curve = replies, None

    def interrupt(self) -> None:
        """Other replies, at other depths, are to follow."""
        self._plain.clear()
        self._curve = None

    def count(self, replies: int, drafted: int, seconds: float) -> None:
        self._steps += 1
        self._select(replies)
        if drafted:
            _, prices = self._samples.get((replies, drafted), (0, deque(maxlen=SAMPLES)))
            prices.append(seconds / self.plain_s)
            self._samples[replies, drafted] = (self._steps, prices)
        else:
            self._plain[replies].append(seconds)
            self._plain_at[replies] = self._steps
        if drafted or self._steps % PLAIN_PERIOD == 0:
            self._curve = None

    def best(self, chances: Sequence[float], overhead: float = 0.0) -> tuple[int, float]:
        """How many of these drafted tokens to check, likeliest first, and the gain in speed.

        `overhead` is the price of drafting them.
        """
        curve = self._curve = self._curve or self._measured_curve()
        tokens, best = float(self._replies), (0, MIN_GAIN)
        for count, chance in enumerate(chances[: len(curve) - 1], 1):
            tokens += chance
            if (gain := tokens / self._replies / (curve[count] + overhead)) > best[1]:
                best = (count, gain)
        return best

    def _measured_curve(self) -> list[float]:
        oldest = self._steps - FORGET_STEPS
        self._samples = {size: entry for size, entry in self._samples.items() if entry[0] > oldest}
        points = {0: 1.0} | {
            drafted: max(median_low(prices), 1.0)
            for (replies, drafted), (_, prices) in sorted(self._samples.items())
            if replies == self._replies and len(prices) >= TRUSTED_SAMPLES
        }
        beyond = np.maximum(self._sizes - max(points), 0) * HOPEFUL_TOKEN / self._replies
        curve = np.interp(self._sizes, list(points), list(points.values())) + beyond
        return [float(price) for price in curve]
