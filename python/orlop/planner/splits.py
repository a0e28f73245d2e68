"""The ways to give cards their roles, and to cut a model among an order of devices.

A split is a row of cuts, one more than there are devices, of which the CPU is the first. A device
between equal cuts has no layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations, permutations
from typing import NamedTuple

import numpy as np

from .memory import Figure
from .rules import Rules

FEW_CARDS = 4
"""With more, only the fastest card is tried as the last one, or beside expert cards."""
STEPS = (1, 2, 4, 12, 1 << 20)


class Team(NamedTuple):
    layers: tuple[int, ...]
    """The cards that may run layers, in order."""
    experts: tuple[int, ...] = ()
    never_streams: bool = False
    is_doubted: bool = False
    """Whether a dry run must show that a split can fit, before its layouts are tried."""


def teams(rules: Rules) -> Iterator[Team]:
    """Every team of one card or two, and the likely ones of more."""
    gpus = [gpu for gpu in rules.ranked_gpus if gpu not in rules.expert_gpus]
    if rules.shares:
        yield Team(tuple(rules.shares), rules.expert_gpus)
        return
    yield from (Team((gpu,), rules.expert_gpus) for gpu in gpus)
    if rules.expert_gpus:
        return
    if are_few := len(gpus) <= FEW_CARDS:
        yield from map(Team, permutations(gpus, 2))
    for main in gpus if are_few else gpus[:1]:
        others = [gpu for gpu in gpus if gpu != main]
        if len(others) > 1:
            yield Team(tuple(sorted([*others, main], key=rules.first_home)))
        for size in range(1, len(gpus) * rules.may_pick_roles):
            groups = combinations(others, size) if are_few else [tuple(others[:size])]
            yield from (Team((main,), cards) for cards in groups)


def every_split(cuts: Sequence[int], firsts: Sequence[int], cards: int) -> Figure:
    """For one card or two, each with a layer, after a CPU stage that ends at one of `firsts`."""
    middles = [(cut,) for cut in cuts[:-1]] if cards == 2 else [()]
    splits = [(0, a, *b, cuts[-1]) for a in firsts for b in middles if not b or a < b[0]]
    return np.array(splits, int).reshape(-1, cards + 2)


def shared_split(
    cuts: Sequence[int], first: int, shares: Mapping[int, float], homes: Mapping[int, int]
) -> Figure:
    """As near to these shares as layers and their `homes` allow. The last card has the output."""

    def nearest(at: float, before: list[int]) -> int:
        def strays(cut: int) -> int:
            return sum((layer < cut) != (gpu in before) for layer, gpu in homes.items())

        return min(cuts, key=lambda cut: (strays(cut), abs(cut - at)))

    count, whole = cuts[-1] - 1, sum(shares.values())
    wanted = [first + (count - first) * share / whole for share in accumulate(shares.values())]
    middles = [nearest(at, list(shares)[:cards]) for cards, at in enumerate(wanted[:-1], 1)]
    return np.array([0, first, *middles, cuts[-1]])


def descend(cuts: Sequence[int], starts: Figure, score: Callable[[Figure], Figure]) -> Figure:
    """The splits around the lowest point that moving layers from one device to another reaches."""
    values, devices = np.array(cuts), np.arange(starts.shape[1] - 1)
    givers, takers = np.array(list(permutations(devices, 2))).T
    moves = (devices == takers[:, None]) * 1 - (devices == givers[:, None])
    splits, best_s = starts, np.inf
    while (scores := score(splits)).min() < best_s:
        best, best_s = splits[scores.argmin()], scores.min()
        counts = np.diff(np.searchsorted(values, best))
        steps = np.minimum(np.array(STEPS)[:, None], counts[givers])
        near = (counts + steps[..., None] * moves).reshape(-1, len(devices))
        splits = values[np.insert(np.vstack([counts, near]).cumsum(1), 0, 0, axis=1)]
    return np.unique(splits, axis=0)
