"""Follows a reply token by token: free reasoning within its budget, then a constrained answer."""

import codecs
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from orlop.text.formats import ReasoningFormat
from orlop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

Bitmask = NDArray[np.uint32]
"""Token `t` is allowed if bit `t % 32` of word `t // 32` is set. Ids past the end are not."""

_MAX_GAP_TOKENS = 2


@dataclass(frozen=True)
class Thinking:
    """The reasoning that may come before the answer."""

    format: ReasoningFormat
    opened: bool
    """Whether the prompt has opened it."""
    budget: int | None = None
    """The tokens of reasoning after which it is closed for the model."""
    exit: str = ""
    """The start of a tool call, if that ends reasoning too."""


class _Phase(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    ANSWER = auto()


class Matcher:
    """Call `mask` before sampling each token, and `accept` after."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        answer: "LLMatcher | None",
        thinking: Thinking | None,
        end_ids: frozenset[int],
        banned: frozenset[int],
    ) -> None:
        self.error: str | None = None
        """Why the reply cannot go on: a refused token, or a grammar that grew too costly."""
        self._tokenizer, self._thinking = tokenizer, thinking
        self._end_ids, self._banned = end_ids, banned
        self._pristine = answer
        self._answer = answer.deep_copy() if answer else None
        self._answer_open = True
        """Whether the tokens so far can still be the answer, and not only an opening marker."""
        self._phase = _Phase.ANSWER
        if thinking:
            self._phase = _Phase.REASONING if thinking.opened else _Phase.UNDECIDED
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._seen = ""
        """The reply's start while undecided, and its last characters while reasoning."""
        self._spent = 0
        self._forced: deque[int] = deque()
        # Models put line breaks around reasoning, which no grammar of an answer expects.
        gaps = ("\n", "\n\n") if thinking and not thinking.format.resume else ()
        self._gaps = {tokenizer.encode_inside(gap)[0] for gap in gaps}
        self._gaps_left = _MAX_GAP_TOKENS
        self._check_budget()

    @property
    def complete(self) -> bool:
        """Whether the grammar is satisfied and only an end token can follow."""
        answering = self._phase is _Phase.ANSWER and not self.error
        return answering and self._answer is not None and self._answer.is_stopped()

    def mask(self) -> Bitmask | None:
        """Return the tokens that may come next, never none of them, or None if all may."""
        words = np.zeros((len(self._tokenizer) + 31) // 32, np.uint32)
        if self._forced:
            return _flip(words, [self._forced[0]])
        if self._answer is None or self._phase is _Phase.REASONING:
            # A reply that owes an answer may not end inside its reasoning.
            refused = self._banned | (self._end_ids if self._answer else frozenset())
            padding = range(len(self._tokenizer), 32 * len(words))
            return _flip(~words, [*refused, *padding]) if refused else None
        if self._answer_open:
            words |= np.frombuffer(self._answer.compute_bitmask(), np.uint32)[: len(words)]
        extra = self._gaps.copy() if self._gaps_left else set()
        if self._thinking and self._phase is _Phase.UNDECIDED:
            extra.add(self._encode(self._thinking.format.open[len(self._seen) :])[0])
        return words | _flip(np.zeros_like(words), extra)

    def accept(self, token: int) -> bool:
        """Take the sampled token. After False, `error` is set and the reply must end."""
        if self.error:
            return False
        if not 0 <= token < len(self._tokenizer):
            self.error = f"there is no token {token}"
        elif self._forced:
            if token != self._forced.popleft():
                self.error = f"token {token} does not close the reasoning"
        elif self._thinking and self._phase is _Phase.REASONING:
            self._reason(token, self._thinking)
        elif self._gaps_left and token in self._gaps and not self._fits([token]):
            self._gaps_left -= 1
        elif self._thinking and self._phase is _Phase.UNDECIDED:
            self._decide(token, self._thinking)
        else:
            self._answer_with([token])
        return self.error is None

    def _decide(self, token: int, thinking: Thinking) -> None:
        """The opening marker and the answer may start alike, so both are followed."""
        self._seen, opener = (self._seen + self._spell(token)).lstrip(), thinking.format.open
        if self._seen.startswith(opener):
            self._answer = self._pristine.deep_copy() if self._pristine else None
            self._phase, self._seen, self._answer_open = _Phase.REASONING, "", True
            self._gaps_left = _MAX_GAP_TOKENS
            self._check_budget()
        elif not opener.startswith(self._seen) or self._mid_character or token in self._end_ids:
            self._phase = _Phase.ANSWER
            self._answer_with([token])
        elif self._fits([token]) or not self._seen:
            self._answer_with([token])
        else:
            self._answer_open, self._gaps_left = False, 0

    def _reason(self, token: int, thinking: Thinking) -> None:
        format, text = thinking.format, self._seen + self._spell(token)
        self._spent += 1
        self._seen = text[1 - max(len(format.close), len(thinking.exit)) :]
        if format.close in text:
            self._phase = _Phase.ANSWER
            self._forced += self._encode(format.resume)
            # The token that ends the marker may run on into the answer.
            if rest := text.partition(format.close)[2].lstrip():
                self._answer_with(self._encode(rest))
        elif thinking.exit and thinking.exit in text and self._fits(self._call_in(text, thinking)):
            self._phase = _Phase.ANSWER
            self._answer_with(self._call_in(text, thinking))
        else:
            self._check_budget()

    def _call_in(self, text: str, thinking: Thinking) -> list[int]:
        return self._encode(text[text.index(thinking.exit) :])

    def _check_budget(self) -> None:
        thinking = self._thinking
        if not thinking or thinking.budget is None or self._phase is not _Phase.REASONING:
            return
        # A character has at most three more bytes.
        if self._spent >= thinking.budget + 3 * self._mid_character:
            format = thinking.format
            self._forced += self._encode("\n" * bool(self._gaps) + format.close + format.resume)
            self._phase = _Phase.ANSWER

    def _fits(self, ids: list[int]) -> bool:
        answer = self._answer
        return answer is None or (self._answer_open and answer.validate_tokens(ids) == len(ids))

    def _answer_with(self, ids: list[int]) -> None:
        self._gaps_left = 0
        if self._answer is None or (self.complete and self._end_ids.issuperset(ids)):
            return
        if not self._answer_open or not self._answer.consume_tokens(ids):
            self.error = self._answer.get_error().partition("\n")[0] or "the grammar refuses it"

    @property
    def _mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def _spell(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_inside(text, special=True)


def _flip(words: Bitmask, tokens: Iterable[int]) -> Bitmask:
    for token in tokens:
        words[token // 32] ^= np.uint32(1 << token % 32)
    return words
