"""One reply, from its prompt to its end."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from .. import _core
from ..progress import Progress
from ..text import ReplyDecoder
from .sequence import SharedSequence


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    """What was generated, without the end token."""
    finish_reason: str
    """`stop` at an end token or a stop string, and `length` at the limit or the context's end."""
    timings: dict[str, float]


class Reply:
    """Generates as it is read. It holds no lock between pieces, so it can be dropped."""

    def __init__(
        self,
        sequence: SharedSequence,
        prompt: list[int],
        limit: int,
        sampler: _core.Sampler,
        decoder: ReplyDecoder,
        end_ids: frozenset[int],
        progress: Progress,
    ) -> None:
        self._sequence = sequence
        self._tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._sampler = sampler
        self._progress = progress
        self._text: list[str] = []
        self._finish_reason = "length"
        self._reused = 0
        self._step_seconds: list[float] = []
        self.pieces = self._generate(limit, decoder, end_ids)

    def _generate(
        self, limit: int, decoder: ReplyDecoder, end_ids: frozenset[int]
    ) -> Iterator[str]:
        self._sampler.accept(self._tokens)
        for _ in range(limit):
            token = self._next_token()
            if token in end_ids:
                self._finish_reason = "stop"
                break
            self._tokens.append(token)
            yield from self._record(decoder.push(token))
            if decoder.stopped:
                self._finish_reason = "stop"
                break
        yield from self._record(decoder.finish())

    def _record(self, piece: str) -> Iterator[str]:
        if piece:
            self._text.append(piece)
            yield piece

    def _next_token(self) -> int:
        began = time.perf_counter()
        token, reused = self._sequence.next_token(self._tokens, self._sampler, self._progress)
        if not self._step_seconds:
            self._reused = reused
        self._step_seconds.append(time.perf_counter() - began)
        return token

    def complete(self) -> Completion:
        """Generate whatever is left, with no other thread in between."""
        with self._sequence.turn():
            for _ in self.pieces:
                pass
        tokens = self._tokens[self._prompt_length :]
        prefill_s, steps = sum(self._step_seconds[:1]), self._step_seconds[1:]
        timings = {
            "prompt_tokens": self._prompt_length,
            "reused_tokens": self._reused,
            "generated_tokens": len(tokens),
            "prefill_s": prefill_s,
            "decode_s": sum(steps),
            "prefill_tps": (self._prompt_length - self._reused) / prefill_s if prefill_s else 0.0,
            "decode_tps": len(steps) / sum(steps) if steps else 0.0,
        }
        return Completion("".join(self._text), tokens, self._finish_reason, timings)
