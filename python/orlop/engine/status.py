"""What the engine reports about its slots."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass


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
    """The id of the request in progress, which the fields below describe."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    max_tokens: int = 0
    sampling: Mapping[str, object] | None = None
    speculative: bool = False
    """Whether replies may be drafted, which is the same for all slots."""


@dataclass(frozen=True)
class SlotFile:
    tokens: int
    file_bytes: int
    seconds: float
