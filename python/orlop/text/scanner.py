"""Reads text that is still arriving.

A reading step is a generator that yields when it needs more text. No step decides on less text than
would settle the matter, so results do not depend on how the text is divided.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from orlop.text.special import any_of

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

SPACES = re.compile(r"\s*")


@functools.lru_cache(256)
def _search(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Return patterns for a whole marker and for one begun at the end, and the longest length."""
    begun = any_of(marker[:end] for marker in markers for end in range(1, len(marker)))
    return any_of(markers), re.compile(begun.pattern + r"\Z"), max(map(len, markers), default=0)


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        """Whether all the text has been fed."""
        self.cut: bool | None = None
        """Whether a limit ended the text, and not the model. None if that is unknown."""
        self.tags_read_ahead = 0
        """Counted by the readers of tagged calls, which limit it for the whole reply."""
        self._fed = io.StringIO(newline="")
        self._text = ""
        """What has been fed, from the position `_start`. It has been read up to `_at`."""
        self._start = self._at = 0

    def feed(self, text: str) -> None:
        self._fed.seek(0, io.SEEK_END)
        self._fed.write(text)
        self._start, self._text, self._at = self.position, self._text[self._at :] + text, 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    @property
    def position(self) -> int:
        return self._start + self._at

    def seek(self, position: int) -> None:
        """Go to a position in the text that has been fed."""
        if position < self._start:
            self._fed.seek(position)
            self._start, self._text = position, self._fed.read()
        self._at = position - self._start

    def since(self, position: int) -> str:
        self._fed.seek(position)
        return self._fed.read(self.position - position)

    def rest(self) -> Step[str]:
        """Wait for the end of the text, and return all that is left without reading it."""
        while not self.ended:
            yield
        return self._text[self._at :]

    def peek(self) -> Step[str]:
        """Return the next character without reading it, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Step[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def ahead(self, *markers: str) -> Step[str]:
        """Return the longest of `markers` that comes next, without reading it, or ""."""
        whole, begun, _ = _search(markers)
        while not self.ended and (self._at == len(self._text) or begun.match(self._text, self._at)):
            yield
        match = whole.match(self._text, self._at)
        return match[0] if match else ""

    def take(self, *markers: str) -> Step[str]:
        marker = yield from self.ahead(*markers)
        self._at += len(marker)
        return marker

    def expect(self, words: str) -> Step[bool]:
        """Read `words`, with any white space, or none, before each. A cut word is read too."""
        for word in words.split():
            yield from self.span(SPACES)
            if not (yield from self.take(word)):
                if self.ended and word.startswith(self._text[self._at : self._at + len(word)]):
                    self._at = len(self._text)
                return False
        return True

    def span(self, run: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Read a run of one class of characters. With a `sink`, it gets them as they come."""
        parts: list[str] = []
        while True:
            match = run.match(self._text, self._at)
            self._advance(match.end() if match else self._at, sink or parts.append)
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def before(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Give `sink` the text before the first marker. Return it unread, or "" at the end."""
        whole, begun, longest = _search(markers)
        while True:
            text, tail = self._text, max(self._at, len(self._text) - longest)
            match = whole.search(text, self._at)
            partial = None if self.ended else begun.search(text, tail)
            if match and not (partial and partial.start() <= match.start()):
                self._advance(match.start(), sink)
                return match[0]
            self._advance(partial.start() if partial else len(text), sink)
            if self.ended:
                return ""
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Like `before`, but read the marker too."""
        marker = yield from self.before(markers, sink)
        self._at += len(marker)
        return marker

    def _advance(self, end: int, sink: Sink) -> None:
        text, self._at = self._text[self._at : end], end
        if text:
            sink(text)
