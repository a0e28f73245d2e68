"""Keeps cached conversations while the model sleeps, in memory that belongs to no runtime."""

from dataclasses import dataclass, replace
from typing import Any

from .. import _core
from ..scheduler import Metrics, Scheduler
from ..scheduler.history import Checkpoint, Snapshot
from .slot_file import PIECE_BYTES


@dataclass
class Kept:
    snapshots: list[Snapshot]
    """The most recently used first."""
    size_bytes: int
    budget_bytes: int
    metrics: Metrics

    def move_into(self, scheduler: Scheduler[Any]) -> None:
        while self.snapshots:
            scheduler.cache.adopt_parked(self.snapshots.pop())


def park_all(scheduler: Scheduler[Any]) -> list[Snapshot]:
    """All that the host cache can hold, the most recently used first. No slot may be busy."""
    for slot in sorted(scheduler.slots.all, key=lambda slot: slot.used):
        if slot.history.tokens:
            scheduler.cache.park(slot.id, slot.history, ())
    parked = sorted(scheduler.cache.parked, key=lambda entry: -entry.used)
    return [entry.snapshot for entry in parked]


def detach(snapshots: list[Snapshot], metrics: Metrics) -> Kept:
    """Copies of those that fit the budget. Pages that were shared count for each."""
    kept, total_bytes, budget_bytes = [], 0, metrics.cache_budget_bytes
    for snapshot in snapshots:
        history = snapshot.history
        checkpoints = history.checkpoints_within(len(history.tokens))
        # The state at the end may be the last checkpoint's too.
        parts = {snapshot.pages, snapshot.state, *(c.state for c in checkpoints)} - {None}
        size_bytes = sum(part.size_bytes for part in parts if part)
        if total_bytes + size_bytes <= budget_bytes:
            total_bytes += size_bytes
            copies = {part: _copy(part) for part in parts if part}
            copied = [Checkpoint(c.length, c.state and copies[c.state]) for c in checkpoints]
            history = replace(history, checkpoints=copied)
            kept.append(
                Snapshot(history, copies[snapshot.pages], snapshot.state and copies[snapshot.state])
            )
    return Kept(kept, total_bytes, budget_bytes, metrics)


def _copy(saved: _core.Saved) -> _core.Saved:
    copy = _core.Saved(saved.size_bytes)
    for start in range(0, saved.size_bytes, PIECE_BYTES):
        copy.write(start, saved.read(start, PIECE_BYTES))
    return copy
