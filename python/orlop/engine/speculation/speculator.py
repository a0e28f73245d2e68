"""Chooses each step's drafts: from which source, and how long."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

from ...errors import Error
from ...options.drafting import MIN_CONTEXT, Drafting
from ..generation import Generation
from .drafter import Drafter
from .lookup import Lookup, MatchOdds
from .odds import Odds, in_a_row
from .prices import Prices

log = logging.getLogger("orlop")

DRAFTER_PRIOR, DRAFTER_MEMORY = 0.7, 24
HOPEFUL_DRAFTER_STEP, HOPEFUL_READ = 0.1, 0.004
"""What a drafted token and a token of backlog cost, in plain steps, until one has been timed."""
HOPED_SAVING = 0.25
"""A backlog is read if it costs less than this part of the rest of the reply."""
USUAL_REPLY = 256
"""A reply is taken to go on for so many tokens, or for as many as it has, if those are more."""
TRIAL_SHARE = 0.008
"""The part of the time that may be lost in trying a drafter that has not been paying."""

Drafts = dict[Generation, list[int]]
Chances = dict[Generation, list[float]]


class Speculator:
    def __init__(self, options: Drafting, max_rows: int, drafter: Drafter | None = None) -> None:
        self._options, self._max_rows, self._drafter = options, max_rows, drafter
        self._prices = Prices(max_rows - 1)
        self._match_odds, self._drafter_odds = MatchOdds(), Odds(DRAFTER_PRIOR, DRAFTER_MEMORY)
        self._lookups: WeakKeyDictionary[Generation, Lookup] = WeakKeyDictionary()
        self._from_drafter: Drafts = {}
        self._drafting_s = self._trial_credit_s = 0.0

    def propose(
        self, tasks: Sequence[Generation], free_tokens: int, clock: Callable[[], float]
    ) -> Drafts:
        """A draft for every task, which may be empty, or none at all if a plain step is better."""
        self._from_drafter, self._drafting_s = {}, 0.0
        room = min(self._max_rows, free_tokens) - len(tasks)
        if room < 1 or not self._prices.known(len(tasks)):
            return {}
        most = min(room, self._options.max_tokens)
        limits = {task: min(most, task.limit - task.generated - 1) for task in tasks}
        # A draft can be checked only as fast as its masks come.
        limits |= {task: 0 for task in tasks if task.has_late_masks}
        chances = self._looked_up(limits) if self._options.lookup else {task: [] for task in tasks}
        if self._drafter is not None:
            self._from_drafter = self._ask_drafter(self._drafter, limits, chances, room, clock)
            chances |= {t: self._run(len(d)) for t, d in self._from_drafter.items() if d}

        ranked = _ranked(chances, room)
        count, _ = self._prices.best([chance for chance, _ in ranked])
        lengths = dict.fromkeys(tasks, 0)
        for _, task in ranked[:count]:
            lengths[task] += 1
        least = max(min(self._options.min_tokens, most), 1)
        drafts = {t: self._draft(t, n) if n >= least else [] for t, n in lengths.items()}
        return drafts if any(drafts.values()) else {}

    def observe(self, rows: Mapping[Generation, int], kept: Sequence[int]) -> None:
        """Call it right after every step, before the tasks count its rows."""
        if self._drafter is not None:
            self._drafter.observe(rows, kept)

    def learn(
        self, sampled: Mapping[Generation, Sequence[int]], drafted: int, seconds: float
    ) -> None:
        """After a step of replies alone, which checked `drafted` tokens."""
        self._prices.count(len(sampled), drafted, seconds)
        for task, draft in self._from_drafter.items():
            if not draft:
                self._drafter_odds.count(False)
            # A draft that was not worth checking still shows whether its first token was right.
            for guess, token in zip(draft, sampled[task], strict=False):
                self._drafter_odds.count(guess == token)
                if guess != token:
                    break
        if self._drafting_s:
            worth_s = sum(map(len, sampled.values())) / len(sampled) * self._prices.plain_s
            self._trial_credit_s += worth_s - seconds - self._drafting_s
        self._trial_credit_s = min(self._trial_credit_s + TRIAL_SHARE * seconds, 0.0)
        self._from_drafter, self._drafting_s = {}, 0.0

    def interrupt(self) -> None:
        """A prompt has run."""
        self._prices.interrupt()

    def _looked_up(self, limits: Mapping[Generation, int]) -> Chances:
        chances = {}
        for task, limit in limits.items():
            if task not in self._lookups:
                self._lookups[task] = Lookup(task.tokens, self._match_odds)
            self._lookups[task].follow()
            chances[task] = self._lookups[task].chances(limit)
        return chances

    def _run(self, count: int) -> list[float]:
        return in_a_row([self._drafter_odds.chance] * count)

    def _ask_drafter(
        self,
        drafter: Drafter,
        limits: Mapping[Generation, int],
        looked_up: Chances,
        room: int,
        clock: Callable[[], float],
    ) -> Drafts:
        """For the tasks where it promises more than lookup, as deep as that pays."""
        prices = self._prices
        tasks = [t for t in limits if sum(self._run(limits[t])) > sum(looked_up[t])]
        backlogs = {task: drafter.backlog(task) for task in tasks}
        tasks = [task for task in tasks if self._repays_reading(drafter, task, backlogs[task])]
        if not tasks:
            return {}
        timed = math.isfinite(drafter.step_s)
        price = drafter.step_s / prices.plain_s if timed else HOPEFUL_DRAFTER_STEP

        def gain(depth: int) -> float:
            chances = looked_up | {t: self._run(min(depth, limits[t])) for t in tasks if depth}
            # Each task catches up in a step of its own.
            overhead = price * (len(tasks) + depth - 1) if depth else 0.0
            return prices.best([chance for chance, _ in _ranked(chances, room)], overhead)[1]

        depth = max(range(max(limits.values()) + 1), key=gain)
        if not depth and self._trial_credit_s < 0 and not drafter.behind:
            return {}
        # Charging a hopeful drafter for its backlog would put off its trials for the whole reply.
        is_free = depth > 0 and any(backlogs[task] > MIN_CONTEXT for task in tasks)
        # Only a second token shows what one costs.
        depth = max(depth, 1 if timed and depth else 2, self._options.min_tokens)
        began = clock()
        try:
            drafts = drafter.draft({task: min(depth, limits[task]) for task in tasks}, clock)
        except Error as error:
            log.warning(f"Going on without the drafter, which failed: {error}")
            self._drafter, drafts = None, {}
        self._drafting_s = 0.0 if is_free else clock() - began
        return drafts

    def _repays_reading(self, drafter: Drafter, task: Generation, backlog: int) -> bool:
        timed = math.isfinite(drafter.read_s)
        price = drafter.read_s / self._prices.plain_s if timed else HOPEFUL_READ
        rest = min(task.limit - task.generated, max(task.generated, USUAL_REPLY))
        return price * backlog < HOPED_SAVING * rest

    def _draft(self, task: Generation, length: int) -> list[int]:
        if self._from_drafter.get(task):
            return self._from_drafter[task][:length]
        return self._lookups[task].draft(length)


def _ranked(chances: Chances, room: int) -> list[tuple[float, Generation]]:
    """Chances fall along a draft, so the likeliest tokens are always the drafts' beginnings."""
    tokens = [(chance, task) for task, run in chances.items() for chance in run]
    return sorted(tokens, key=lambda token: -token[0])[:room]
