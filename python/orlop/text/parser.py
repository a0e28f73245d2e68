"""Splits a reply into reasoning, content and tool calls as it arrives."""

import json

from orlop.text.events import ArgumentsDelta, CallEnd, CallStart, ContentDelta, Event
from orlop.text.scanner import Scanner, Step


class ReplyParser:
    """The events join to the same reply however the text is divided. No text makes it raise."""

    def __init__(self) -> None:
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._steps = self._read()

    def push(self, text: str) -> list[Event]:
        self._scanner.feed(text)
        next(self._steps, None)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        """Return what was held back. An open call ends with `complete=False`."""
        self._scanner.ended = True
        return self.push("")

    def _read(self) -> Step[None]:
        index = 0
        while (yield from self._scanner.until(("<tool_call>",), self._content)):
            parts: list[str] = []
            yield from self._scanner.until(("</tool_call>",), parts.append)
            try:
                call = json.loads("".join(parts))
                name, arguments = str(call["name"]), json.dumps(call["arguments"])
            except (ValueError, KeyError, TypeError):
                self._content("".join(parts))
                continue
            self._events += CallStart(index, name), ArgumentsDelta(index, arguments)
            self._events.append(CallEnd(index, True))
            index += 1

    def _content(self, text: str) -> None:
        self._events.append(ContentDelta(text))
