"""Parked sequences and checkpoints, which share one budget. The least recently used leaves."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from weakref import WeakSet

from .._core import Runtime, Saved
from .history import Checkpoint, History, Snapshot, common_length

MAX_PARKED = 256
"""Bounds the search for a prefix."""
FRESH_CHECKPOINTS = 3
"""Those of a sequence's latest turn, which are worth as much as the sequence itself."""


@dataclass(eq=False)
class Parked:
    snapshot: Snapshot
    used: int
    held: bool = False
    """A preempted request is waiting for it, so it is never evicted."""


class HostCache:
    def __init__(self, runtime: Runtime, budget_bytes: int, max_checkpoints: int) -> None:
        self.budget_bytes = budget_bytes
        self.parked: list[Parked] = []
        self.has_state = runtime.saved_bytes(1)[1] > 0
        self.takes_checkpoints = (
            self.has_state and max_checkpoints > 0 and runtime.saved_bytes(1)[1] <= budget_bytes
        )
        self._runtime = runtime
        self._max_checkpoints = max_checkpoints
        self._checkpoints: WeakSet[Checkpoint] = WeakSet()
        self._clock = itertools.count(1)

    def touch(self, *items: Parked | Checkpoint) -> None:
        for item in items:
            item.used = next(self._clock)

    def checkpoint(self, sequence: int, history: History) -> None:
        """Keep the state at the sequence's present end, if there is room."""
        length = len(history.tokens)
        if self.takes_checkpoints and length and self._state_at_end(history) is None:
            size = self._runtime.saved_bytes(length)[1]
            state = self._saving(lambda: self._runtime.save_state(sequence, False), size)
            self.add_checkpoint(history, length, state)

    def add_checkpoint(self, history: History, length: int, state: Saved | None) -> None:
        if state is not None and self.takes_checkpoints:
            checkpoint = Checkpoint(length, state, next(self._clock))
            self._checkpoints.add(checkpoint)
            history.add(checkpoint, self._max_checkpoints)

    def adopt(self, history: History, checkpoint: Checkpoint) -> None:
        """Bring a checkpoint from a file inside the budget."""
        if self.takes_checkpoints:
            self.add_checkpoint(history, checkpoint.length, self._adopted(checkpoint.state))

    def park(self, sequence: int, history: History, keep: Collection[object]) -> Parked | None:
        """Copy a sequence to the host, without evicting `keep`. None if it cannot fit.

        Pages that an earlier copy already has are shared with it, and do not cross the link.
        """
        size = sum(self._runtime.saved_bytes(len(history.tokens)))
        if size > self.budget_bytes:
            return None
        self.touch(*history.checkpoints[-FRESH_CHECKPOINTS:])
        common, base = self._closest(history)
        state = self._state_at_end(history)
        self.forget(history, keep)
        if self.has_state and state is None:
            state = self._saving(lambda: self._runtime.save_state(sequence, False), size, keep)
            if state is None:
                return None
        pages = self._saving(
            lambda: self._runtime.save_pages(sequence, base, common, False), size, keep
        )
        if pages is None and base is not None:
            # The rest of the earlier copy may be all that is in the way.
            base = None
            pages = self._runtime.save_pages(sequence, None, 0, False)
        if pages is None:
            return None
        spare = self._spare_entries(keep)
        if len(self.parked) >= MAX_PARKED and spare:
            self.parked.remove(min(spare, key=lambda entry: entry.used))
        self.parked.append(Parked(Snapshot(history, pages, state), next(self._clock)))
        self.touch(*history.checkpoints[-FRESH_CHECKPOINTS:])
        return self.parked[-1]

    def adopt_parked(self, snapshot: Snapshot) -> None:
        """Bring a sequence from outside the budget in, as the most recently used."""
        saved = snapshot.history
        history = replace(saved, checkpoints=[])
        for checkpoint in saved.checkpoints:
            self.adopt(history, checkpoint)
        pages = self._adopted(snapshot.pages)
        state = self._state_at_end(history) or self._adopted(snapshot.state)
        if pages is not None and (state is not None or not self.has_state):
            self.parked.append(Parked(Snapshot(history, pages, state), next(self._clock)))

    def _adopted(self, saved: Saved | None) -> Saved | None:
        return saved and self._saving(lambda: self._runtime.adopt(saved), saved.size_bytes)

    def forget(self, history: History, keep: Collection[object] = ()) -> None:
        """Drop the copies of a conversation's earlier turns."""
        for entry in self._spare_entries(keep):
            earlier = entry.snapshot.history
            common = common_length(earlier.tokens, history.tokens)
            if earlier.scope == history.scope and earlier.is_superseded(common):
                self.parked.remove(entry)

    def _closest(self, history: History) -> tuple[int, Saved | None]:
        copies = (e.snapshot for e in self.parked if e.snapshot.history.scope == history.scope)
        found = ((common_length(s.history.tokens, history.tokens), s.pages) for s in copies)
        common, pages = max(found, key=lambda pair: pair[0], default=(0, None))
        # Referring to a copy keeps all of it, which a short prefix does not repay.
        return (common, pages) if 4 * common >= len(history.tokens) else (0, None)

    def _state_at_end(self, history: History) -> Saved | None:
        last = history.checkpoints[-1] if history.checkpoints else None
        return last.state if last and last.length == len(history.tokens) else None

    def _spare_entries(self, keep: Collection[object]) -> list[Parked]:
        return [entry for entry in self.parked if not entry.held and entry not in keep]

    def _saving(
        self, save: Callable[[], Saved | None], size_bytes: int, keep: Collection[object] = ()
    ) -> Saved | None:
        while (saved := save()) is None:
            if size_bytes > self.budget_bytes or not self._evict_one(keep):
                break
        return saved

    def _evict_one(self, keep: Collection[object]) -> bool:
        spare: list[Parked | Checkpoint] = [c for c in self._checkpoints if c not in keep]
        spare += self._spare_entries(keep)
        victim = min(spare, key=lambda item: item.used, default=None)
        if isinstance(victim, Parked):
            self.parked.remove(victim)
        elif victim is not None:
            victim.state = None
            self._checkpoints.remove(victim)
        return victim is not None
