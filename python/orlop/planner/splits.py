"""The orders of cards and the splits that are worth sizing, found on estimates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations, permutations
from typing import NamedTuple

import numpy as np

from .cost import Times
from .estimate import Guess
from .fit import CALL_EFFORT, MISFIT_S, Fit, Fitter, misfit_s
from .memory import Figure
from .rules import LayerRange

Split = tuple[LayerRange, ...]
"""The stages in order, none of them empty. Only the first may be the CPU's."""

HOST_PRICE_S = 1e-5
"""Per byte, where host memory is short: enough to outweigh any gain in speed."""


class Entry(NamedTuple):
    score: Figure
    decode_s: Figure
    chunk_s: Figure
    chunk_bytes: Figure
    chunk_host_s: Figure
    lacking_bytes: Figure
    host_bytes: Figure
    least_host_bytes: Figure
    """What it could make do with, at some cost in speed."""


def neighbours(split: Split, gpus: Sequence[int], steps: Sequence[int]) -> Iterator[Split]:
    """Layers moved from one stage to another, two stages swapped, or a card added or changed."""
    stages = [(gpu, end - start) for gpu, start, end in split]
    if split[0][0] is not None:
        stages.insert(0, (None, 0))
    for giver, taker in permutations(range(len(stages)), 2):
        has = stages[giver][1]
        for count in sorted({min(step, has) for step in steps} - {0}):
            moved = list(stages)
            moved[giver] = (stages[giver][0], has - count)
            moved[taker] = (stages[taker][0], stages[taker][1] + count)
            yield to_split(moved)
    for a, b in combinations(range(1, len(stages)), 2):
        swapped = list(stages)
        swapped[a], swapped[b] = stages[b], stages[a]
        yield to_split(swapped)
    for gpu in gpus:
        if all(gpu != used for used, _ in stages):
            last, has = stages[-1]
            yield to_split([*stages[:-1], (last, has - 1), (gpu, 1)])
            for index in range(1, len(stages)):
                yield to_split([*stages[:index], (gpu, stages[index][1]), *stages[index + 1 :]])


def to_split(stages: Sequence[tuple[int | None, int]]) -> Split:
    """From each home with its number of layers."""
    ends = accumulate(count for _, count in stages)
    return tuple((gpu, end - n, end) for (gpu, n), end in zip(stages, ends, strict=True) if n)


def descend(
    split: Split, score: Callable[[Split], float], around: Callable[[Split], Iterator[Split]]
) -> Split:
    while True:
        better = min(around(split), key=score, default=split)
        if score(better) >= score(split):
            return split
        split = better


def cheapest_splits(scores: Mapping[int | None, Figure], gpus: Sequence[int]) -> list[Split]:
    """The least sum for each set of cards and each last card. `scores` go by start and end."""
    first = scores[None][0].copy()
    first[0] = 0
    # By set of cards: the least score up to each cut, and the card and cut that led there.
    reached: dict[tuple[int, ...], tuple[Figure, Figure, Figure]] = {(): (first, None, None)}

    def back(cards: tuple[int, ...], end: int) -> Split:
        if not cards:
            return ((None, 0, end),) if end else ()
        _, lasts, starts = reached[cards]
        return step_back(cards, cards[lasts[end]], int(starts[lasts[end], end]), end)

    def step_back(cards: tuple[int, ...], last: int, start: int, end: int) -> Split:
        return (*back(tuple(gpu for gpu in cards if gpu != last), start), (last, start, end))

    found = [back((), len(first) - 1)] if first[-1] < np.inf else []
    for count in range(1, len(gpus) + 1):
        for cards in combinations(gpus, count):
            before = [reached[tuple(g for g in cards if g != last)][0] for last in cards]
            totals = np.stack([b[:, None] + scores[g] for b, g in zip(before, cards, strict=True)])
            least, starts = totals.min(1), totals.argmin(1)
            reached[cards] = (least.min(0), least.argmin(0), starts)
            for index, last in reversed(list(enumerate(cards))):
                if least[index, -1] < np.inf:
                    found.append(step_back(cards, last, int(starts[index, -1]), len(first) - 1))
    return found


class Tables:
    """For one chunk size, the estimated time of every run of layers on every device."""

    def __init__(
        self,
        fitter: Fitter,
        gpus: Sequence[int],
        cuts: Sequence[int],
        chunk: int,
        frugal: bool,
        with_cpu: bool,
    ) -> None:
        """`frugal` stages take the least host memory that they can."""
        self.fitter, self.gpus, self.frugal = fitter, gpus, frugal
        self.request = fitter.request(chunk)
        self.end = cuts[-1]
        self._scores: dict[Split, float] = {}
        # By device, start and end: the fields of Entry.
        self._tables: dict[int | None, Figure] = {}
        rules, estimator = fitter.rules, fitter.estimator(chunk)
        owners = sum(cost.kv_bytes > 0 for cost in fitter.costs)
        allowed = rules.limits.kv_gpu_layers
        banned = 0.0 if allowed is None or allowed >= owners else 1 - allowed / owners
        starts, ends = np.array(cuts)[np.array(np.triu_indices(len(cuts), 1))]

        for gpu in (None, *gpus):
            if gpu is None:
                wanted = (starts == 0) & with_cpu
            else:
                wanted = (ends == self.end) | (len(gpus) > 1)
            wanted &= rules.allows(gpu, starts, ends)
            start, end = starts[wanted], ends[wanted]
            sums, options, least = estimator.sums(start, end), [], np.inf
            room_bytes = 0 if gpu is None else fitter.room_bytes(gpu)
            for guess in estimator.typical(sums, room_bytes, fitter.tier_room_bytes, banned):
                if gpu is None:
                    guess = Guess(guess.memory, *(estimator.on_cpu(sums) * n for n in (1, 0, 1)))
                times = fitter.times((gpu, start, end), chunk, guess.memory, guess.host_bytes)
                score = self.request.alone_s(times) + frugal * HOST_PRICE_S * guess.least_host_bytes
                score += misfit_s(guess.host_bytes - fitter.host_room_bytes, guess.lacking_bytes)
                least = np.minimum(least, guess.least_host_bytes + guess.lacking_bytes)
                figures = Entry(score, *times[1:], guess.lacking_bytes, guess.host_bytes, 0)
                options.append(np.stack(np.broadcast_arrays(*figures), -1))
                if gpu is None:
                    break
            stacked = np.stack(options)
            table = np.full((self.end + 1, self.end + 1, stacked.shape[-1]), np.inf)
            table[start, end] = stacked[stacked[..., 0].argmin(0), np.arange(len(start))]
            table[start, end, -1] = least
            self._tables[gpu] = table

    def splits(self) -> list[Split]:
        """The best few, if stages never worked at once."""
        scores = {gpu: np.ascontiguousarray(table[..., 0]) for gpu, table in self._tables.items()}
        return cheapest_splits(scores, self.gpus)

    def correct(self, fits: Sequence[Fit]) -> None:
        """Replace estimates by what the dry run found."""
        for fit in fits:
            host_bytes = fit.part.host_bytes
            score = fit.alone_s + self.frugal * HOST_PRICE_S * host_bytes
            score += misfit_s(host_bytes - self.fitter.host_room_bytes, fit.lacking_bytes)
            row = self._tables[fit.part.gpu][fit.part.span]
            least = host_bytes if fit.part.gpu is None else min(row[-1], host_bytes)
            row[:] = Entry(score, *fit.times[1:], fit.lacking_bytes, host_bytes, least)
        self._scores.clear()

    def _entries(self, split: Split) -> list[Entry]:
        return [Entry(*self._tables[gpu][start, end].tolist()) for gpu, start, end in split]

    def host_bytes(self, split: Split) -> float:
        return float(sum(entry.host_bytes for entry in self._entries(split)))

    def score(self, split: Split) -> float:
        if split not in self._scores:
            entries, score = self._entries(split), np.inf
            total = Entry(*map(sum, zip(*entries, strict=True)))
            if total.score < np.inf:
                stages = [Times(span[0], *e[1:5]) for span, e in zip(split, entries, strict=True)]
                over_bytes = total.least_host_bytes - self.fitter.host_room_bytes
                score = self.request.total_s(stages) + misfit_s(over_bytes, total.lacking_bytes)
            self._scores[split] = score
        return self._scores[split]

    def ranked(self, polished: int) -> list[Split]:
        """Best first. The first few are balanced for the pipeline, which `splits` cannot see."""
        self.fitter.effort += CALL_EFFORT << len(self.gpus)
        splits = sorted(self.splits(), key=self.score)
        steps = (1, 2, 4, 12)
        shared = [r for r in splits if len(r) > 1 and self.score(r) < 1e3 * MISFIT_S][:polished]
        better = [descend(r, self.score, lambda r: neighbours(r, self.gpus, steps)) for r in shared]
        alone = [((gpu, 0, self.end),) for gpu in self.gpus]
        found = (r for r in dict.fromkeys(alone + better + splits) if self.score(r) < np.inf)
        return sorted(found, key=self.score)
