"""One reply, for a caller that waits for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from ..progress import Progress
from .generation import Generation
from .loop import EngineLoop
from .request import Event, Failed, Finished, PromptProgress, Token

QUIET_TOKENS = 64
"""A prompt with no more than this left after its first chunk shows no progress."""


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    """What was generated, without the end token."""
    finish_reason: str
    """`stop` at an end token or a stop string, and `length` at the limit or the context's end."""
    timings: dict[str, float]


class Reply:
    """It starts when it is first read, and is cancelled if it is dropped before its end."""

    def __init__(self, loop: EngineLoop, generation: Generation, progress: Progress) -> None:
        # The generator must not refer to `self`, or only the cycle collector could cancel it.
        self._seen: list[Token | Finished] = []
        self.pieces = _pieces(loop, generation, progress, self._seen)

    def complete(self) -> Completion:
        for _ in self.pieces:
            pass
        end = self._seen[-1]
        assert isinstance(end, Finished)
        tokens = [event.id for event in self._seen if isinstance(event, Token)]
        steps = len(tokens) + (end.reason == "end") - 1
        computed = end.prompt_tokens - end.cached_tokens
        timings = {
            "prompt_tokens": end.prompt_tokens,
            "reused_tokens": end.cached_tokens,
            "generated_tokens": len(tokens),
            "prefill_s": end.prefill_s,
            "decode_s": end.decode_s,
            "prefill_tps": computed / end.prefill_s if end.prefill_s else 0.0,
            "decode_tps": steps / end.decode_s if steps > 0 else 0.0,
            "drafted_tokens": end.drafted_tokens,
            "accepted_tokens": end.accepted_tokens,
        }
        reason = "stop" if end.reason in ("end", "stop") else "length"
        return Completion("".join(event.text for event in self._seen), tokens, reason, timings)


def _pieces(
    loop: EngineLoop, generation: Generation, progress: Progress, seen: list[Token | Finished]
) -> Iterator[str]:
    events: SimpleQueue[Event] = SimpleQueue()
    event, shown = None, False
    loop.submit(generation, events.put)
    try:
        while not isinstance(event, Finished):
            event = events.get()
            if isinstance(event, Failed):
                raise event.error
            loop.check_open()
            if isinstance(event, Token | Finished):
                seen.append(event)
                if event.text:
                    yield event.text
            elif isinstance(event, PromptProgress) and (
                shown or event.cached < event.processed < event.total - QUIET_TOKENS
            ):
                shown = True
                progress("Reading the prompt", event.processed, event.total)
    finally:
        if not isinstance(event, Finished | Failed):
            generation.cancel()
