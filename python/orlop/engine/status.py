"""The engine's options, and what it reports about its slots."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ..errors import UsageError


@dataclass(frozen=True)
class Serving:
    cache_ram_mib: int | None = None
    """Host memory for idle sequences and checkpoints: 0 is off, and -1 has no cap. None takes
    what the plan leaves free, up to 8192."""
    checkpoints: int = 32
    """The most that one sequence keeps (--ctx-checkpoints)."""
    context_per_request: int | None = None
    """A cap below the pool's size (--kv-unified-per-slot)."""
    queue: int | None = None
    """The most requests that may wait for a slot."""

    def __post_init__(self) -> None:
        for label, value, least in (
            ("--cache-ram", self.cache_ram_mib, -1),
            ("--ctx-checkpoints", self.checkpoints, 0),
            ("--kv-unified-per-slot", self.context_per_request, 1),
            ("the queue's length", self.queue, 0),
        ):
            if value is not None and value < least:
                raise UsageError(f"{label} is {value}; give a whole number from {least}")


@dataclass(frozen=True)
class SlotView:
    id: int
    state: str
    """`empty`, `idle`, `prefill` or `decode`."""
    tokens: int
    """What its sequence holds."""
    cache_scope: Hashable = ""
    """Whose sequence it is."""
    request: int | None = None
    """The ticket's id. This and what follows describe the request in progress."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    max_tokens: int = 0
    sampling: Mapping[str, object] | None = None


@dataclass(frozen=True)
class SlotFile:
    tokens: int
    file_bytes: int
    seconds: float
