"""One request inside the scheduler."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .request import Finished, Listener, Reason, Request

if TYPE_CHECKING:
    from .host_cache import Parked
    from .slots import Slot


class Decoder(Protocol):
    stopped: bool
    stop_text: str | None

    def push(self, token: int) -> str: ...
    def finish(self) -> str: ...


@dataclass(eq=False, slots=True)
class Task:
    """Other threads only read it, and call `cancel`."""

    request: Request
    listener: Listener
    tokens: "array[int]"
    """The prompt, then the reply so far."""
    limit: int
    """The most tokens to generate."""
    sampler: Any
    decoder: Decoder
    end_ids: frozenset[int]
    sampling: Mapping[str, object] = field(default_factory=dict)
    logits: NDArray[np.float32] | None = None
    """Gets a row for each token of the prompt."""

    id: int = 0
    """Rises with the order of arrival."""
    cancelled: bool = False
    wake: Callable[[], None] = lambda: None

    prompt_length: int = 0
    computed: int = 0
    cached: int = 0
    drafted: int = 0
    accepted: int = 0
    slot: "Slot | None" = None
    last_slot: int | None = None
    parked: "Parked | None" = None
    stops: list[int] = field(default_factory=list)
    """Where checkpoints are still to be taken, in order."""
    queued_at: float = 0.0
    started_at: float | None = None
    first_token_at: float | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def cancel(self) -> None:
        self.cancelled = True
        self.wake()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def replying(self) -> bool:
        """All that is left to compute is a token that it has generated."""
        return self.computed + 1 == len(self.tokens) > self.prompt_length

    @property
    def reusable(self) -> int:
        """The last token is always computed, because its logits are needed."""
        if self.logits is not None or not self.request.reuse:
            return self.computed
        return len(self.tokens) - 1

    def demand(self, reply_tokens: int) -> int:
        """Its length once it has generated so many more. The very last token takes no room."""
        return len(self.tokens) + max(min(self.limit - self.generated - 1, reply_tokens), 0)

    def finished(self, reason: Reason, end_token: int | None, now: float) -> Finished:
        text = self.decoder.finish()
        started = now if self.started_at is None else self.started_at
        first_token = now if self.first_token_at is None else self.first_token_at
        return Finished(
            reason="stop" if self.decoder.stopped else reason,
            text=text,
            stop_text=self.decoder.stop_text,
            end_token=end_token,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            generated_tokens=self.generated,
            queued_s=started - self.queued_at,
            prefill_s=first_token - started,
            decode_s=now - first_token,
            slot=self.last_slot,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
        )
