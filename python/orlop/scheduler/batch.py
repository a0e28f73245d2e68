"""What one step is to compute, and what came of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple

from ..errors import Error
from .task import Reason, T


class Entry(NamedTuple, Generic[T]):
    task: T
    slot: int
    tokens: Sequence[int]
    outputs: int
    """So many of its last tokens get logits."""


class Batch(NamedTuple, Generic[T]):
    kind: Literal["prefill", "decode", "verify"]
    """Replies may take part in a prefill. To verify, each reply's token is followed by a draft."""
    entries: list[Entry[T]]

    @property
    def rows(self) -> int:
        return sum(len(entry.tokens) for entry in self.entries)

    def with_drafts(self, drafts: Mapping[T, Sequence[int]]) -> "Batch[T]":
        """Of a decode step. `drafts` has all of its tasks, or none."""
        if not drafts:
            return self
        entries = [
            Entry(task, slot, [*tokens, *drafts[task]], 1 + len(drafts[task]))
            for task, slot, tokens, _ in self.entries
        ]
        return Batch("verify", entries)


@dataclass(slots=True)
class Result:
    kept: int = 0
    """How many of the entry's tokens stay in its sequence: all but a draft's wrong end."""
    tokens: list[int] = field(default_factory=list)
    """What was generated."""
    end: Reason | Error | None = None


class Output(NamedTuple):
    results: list[Result]
    """One for each entry."""
    seconds: float
    error: Error | None = None
    """If the step failed, the runtime has forgotten its sequences. All others are sound."""
