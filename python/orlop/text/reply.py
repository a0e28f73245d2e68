"""Turns generated tokens into text that can be sent as it arrives."""

import codecs
from collections.abc import Sequence

from orlop.text.tokenizer import Tokenizer


class ReplyDecoder:
    """The pieces join to the same text however the tokens divide it.

    Tokens in `end_ids` spell nothing. Whether they end the reply is the caller's decision.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        """Whether a stop string has been completed."""
        self.stop_text: str | None = None
        """That stop string."""
        self._tokenizer = tokenizer
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> str:
        """Return the text that this token makes certain."""
        if self.stopped or token in self._tokenizer.end_ids:
            return ""
        return self._release(self._utf8.decode(self._tokenizer.token_bytes(token)), final=False)

    def finish(self) -> str:
        """Return what was held back. A cut character becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, arrived: str, final: bool) -> str:
        text, self._held = self._held + arrived, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            # The stop that ends first wins, as it would if the text came a character at a time.
            end, start = min(found)
            self.stopped, self.stop_text = True, text[start:end]
            return text[:start]
        if not final:
            for start in range(len(text)):
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text
