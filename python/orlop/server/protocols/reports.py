"""The counts, timings and probabilities that go out beside the text."""

import math
import time
from collections.abc import Sequence

from ... import __version__
from ...engine.request import Finished, Logprobs, PromptProgress, Token
from ...text import Tokenizer
from ..conversation import Json

FINGERPRINT = f"orlop-{__version__}"
MIN_LOGPROB = -9999.0
"""JSON has no minus infinity, and OpenAI writes this for it."""


class Meter:
    """Follows one request's events, so that its timings are known before its end."""

    def __init__(self) -> None:
        self.slot = -1
        self.tokens = 0
        self._prompt = PromptProgress(0, 0, 0, 0.0, -1)
        self._first_token = 0.0
        self._end: Finished | None = None

    def see(self, event: object) -> None:
        if isinstance(event, PromptProgress):
            self._prompt, self.slot = event, event.slot
        elif isinstance(event, Token):
            self.tokens += 1
            self._first_token = self._first_token or time.perf_counter()
        elif isinstance(event, Finished):
            self._end = event

    @property
    def decode_s(self) -> float:
        return time.perf_counter() - self._first_token if self.tokens else 0.0

    def timings(self) -> Json:
        """In llama-server's shape. The first token comes out of the prefill, and takes no step."""
        if (end := self._end) is None:
            cached, done, seconds = (
                self._prompt.cached,
                self._prompt.processed,
                self._prompt.seconds,
            )
            rates = _rates("prompt", done - cached, done - cached, seconds)
            rates |= _rates("predicted", self.tokens, self.tokens - 1, self.decode_s)
            return {"timings": {"cache_n": cached, **rates}}
        computed = end.prompt_tokens - end.cached_tokens
        steps = end.generated_tokens - (end.end_token is None)
        rates = _rates("prompt", computed, computed, end.prefill_s)
        rates |= _rates("predicted", end.generated_tokens, steps, end.decode_s)
        if end.drafted_tokens:
            rates |= {"draft_n": end.drafted_tokens, "draft_n_accepted": end.accepted_tokens}
        return {"timings": {"cache_n": end.cached_tokens, **rates}}


def _rates(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    known = timed_tokens > 0 and seconds > 0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1e3,
        f"{name}_per_token_ms": seconds * 1e3 / timed_tokens if known else 0.0,
        f"{name}_per_second": timed_tokens / seconds if known else 0.0,
    }


def usage(ends: Sequence[Finished], choices: int) -> Json:
    """`ends` has the replies to each prompt in a row. A prompt counts once for all of them."""
    prompt = sum(end.prompt_tokens for end in ends[::choices])
    generated = sum(end.generated_tokens for end in ends)
    cached = sum(end.cached_tokens for end in ends[::choices])
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
    }


def progress(event: PromptProgress) -> Json:
    counts = {"total": event.total, "cache": event.cached, "processed": event.processed}
    return {"prompt_progress": {**counts, "time_ms": round(event.seconds * 1e3)}}


def probabilities(
    token: int, logprobs: Logprobs | None, tokenizer: Tokenizer, post_sampling: bool = False
) -> list[Json]:
    """One entry, or none if the request asked for none."""

    def entry(id: int, logprob: float) -> Json:
        if post_sampling:
            return spelled(id, tokenizer) | {"prob": math.exp(logprob)}
        return spelled(id, tokenizer) | {"logprob": max(MIN_LOGPROB, logprob)}

    if logprobs is None:
        return []
    top = [entry(*pair) for pair in logprobs.top if not post_sampling or pair[1] > -math.inf]
    return [
        {**entry(token, logprobs.chosen), "top_probs" if post_sampling else "top_logprobs": top}
    ]


def spelled(token: int, tokenizer: Tokenizer) -> Json:
    spelling = tokenizer.token_bytes(token) if token < len(tokenizer) else b""
    return {"id": token, "token": spelling.decode(errors="replace"), "bytes": list(spelling)}
