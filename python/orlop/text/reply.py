"""Turns generated tokens into text that can be sent as it arrives."""

import codecs
from collections.abc import Sequence

from orlop.text.parser import ReplyParser
from orlop.text.tokenizer import Tokenizer


class ReplyDecoder:
    """The pieces join to the same text however the tokens divide it.

    Tokens in `end_ids` spell nothing. Whether they end the reply is the caller's decision. With a
    `parser` of its own, it heeds a stop string only in the answer, and not in reasoning or a call.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), parser: ReplyParser | None = None
    ) -> None:
        self.stopped = False
        """Whether a stop string has been completed."""
        self.stop_text: str | None = None
        """That stop string."""
        self._tokenizer = tokenizer
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._parser = parser if self._stops else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._released = 0
        """How many characters came before `_held`."""
        self._matches: list[tuple[int, int]] = []
        """The end and start of each stop string that the parser has yet to reach."""

    def push(self, token: int, may_stop: bool = True) -> str:
        """Return the text that this token makes certain.

        Without `may_stop`, a stop string that ends in this token is ordinary text.
        """
        if self.stopped or token in self._tokenizer.end_ids:
            return ""
        return self._release(self._utf8.decode(self._tokenizer.token_bytes(token)), may_stop)

    def finish(self) -> str:
        """Return what was held back. A cut character becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._release(self._utf8.decode(b"", final=True), may_stop=True, final=True)

    def _release(self, arrived: str, may_stop: bool, final: bool = False) -> str:
        text, offset, parser = self._held + arrived, self._released, self._parser
        if parser:
            parser.push(arrived)
            if final:
                parser.finish(cut=False)
        for stop in self._stops if may_stop else ():
            at = max(len(self._held) - len(stop) + 1, 0)
            while (at := text.find(stop, at) + 1) > 0:
                self._matches.append((offset + at - 1 + len(stop), offset + at - 1))
        # The stop that ends first wins, as it would if the text came a character at a time.
        self._matches.sort()
        while self._matches and (final or not parser or self._matches[0][0] <= parser.settled):
            end, start = self._matches.pop(0)
            if not parser or parser.is_answer(start, end):
                self.stopped, self.stop_text = True, text[start - offset : end - offset]
                return text[: start - offset]
        certain = len(text) if final else self._begun_stop(text)
        certain = min([certain, *(start - offset for _, start in self._matches)])
        self._held, self._released = text[certain:], offset + certain
        return text[:certain]

    def _begun_stop(self, text: str) -> int:
        """Return where the end of `text` starts to spell a stop string."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest, 0), len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                return start
        return len(text)
