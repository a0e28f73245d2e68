"""Splits a reply into reasoning, content and tool calls as it arrives."""

import re
from collections.abc import Mapping

from orlop.text.calls import CallReader
from orlop.text.events import Event, EventWriter
from orlop.text.formats import HARMONY, CallFormat, ReasoningFormat
from orlop.text.scanner import SPACES, Scanner, Step
from orlop.text.schemas import Schema

_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|start|>", *HARMONY.stops)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class ReplyParser:
    """The events join to the same reply however the text is divided. No text makes it raise.

    `tools` maps each offered name to the schema of its arguments. With none, nothing is a call.
    """

    def __init__(
        self,
        calls: CallFormat,
        tools: Mapping[str, Schema],
        reasoning: ReasoningFormat | None = None,
        *,
        in_reasoning: bool = False,
        continued: bool = False,
        hold_calls: bool = False,
        one_call: bool = False,
    ) -> None:
        self._format, self._tools, self._reasoning = calls, tools, reasoning
        self._scanner = Scanner()
        trim_start = reasoning is not None and not continued
        self._out = EventWriter(hold_calls=hold_calls, one_call=one_call, trim_start=trim_start)
        self._calls = CallReader(self._scanner, self._out, calls, tools)
        self._steps = self._messages() if calls is HARMONY else self._parts(in_reasoning)

    def push(self, text: str) -> list[Event]:
        self._scanner.feed(text)
        next(self._steps, None)
        return self._out.take()

    def finish(self) -> list[Event]:
        """Return what was held back. An open call ends with `complete=False`."""
        self._scanner.ended = True
        return self.push("")

    def _parts(self, in_reasoning: bool) -> Step[None]:
        scanner, out, format, reasoning = self._scanner, self._out, self._format, self._reasoning
        yield from scanner.span(SPACES, out.content)
        if reasoning and ((yield from scanner.take(reasoning.open)) or in_reasoning):
            yield from self._reason(reasoning)
        if self._tools and not format.trigger:
            yield from scanner.span(SPACES, out.content)
            if (yield from scanner.peek()) == "{":
                out.content((yield from self._calls.read("")))

        triggers = (format.trigger, format.short_open) if self._tools else ()
        noise = reasoning.noise if reasoning else ()
        opener = reasoning.open if reasoning and reasoning.reopens else ""
        markers = (*triggers, *noise, *format.stops, opener)
        while marker := (yield from scanner.before(markers, out.content)):
            if marker in triggers:
                out.content((yield from self._calls.read(marker)))
                continue
            yield from scanner.take(marker)
            if reasoning and marker == opener:
                yield from self._reason(reasoning)
        out.finish()

    def _reason(self, reasoning: ReasoningFormat) -> Step[None]:
        scanner, out, format = self._scanner, self._out, self._format
        trigger = format.trigger if self._tools and format.interrupts else ""
        calls = out.calls
        out.divide()
        while out.calls == calls:
            marker = yield from scanner.before((reasoning.close, trigger), out.reasoning)
            if marker in (reasoning.close, ""):
                break
            out.reasoning((yield from self._calls.read(marker)))
        yield from scanner.expect(reasoning.close)
        out.divide()

    def _messages(self) -> Step[None]:
        """Read gpt-oss's reply: messages, each with a header that gives a channel or a tool."""
        scanner, out = self._scanner, self._out
        while True:
            yield from scanner.span(SPACES, out.content)
            parts: list[str] = []
            if (yield from scanner.ahead(*_HEADER_STARTS)):
                out.divide()
                yield from scanner.until(("<|message|>",), parts.append)
            header = "".join(parts)
            recipient = _RECIPIENT.search(header)
            reasons = "<|channel|>analysis" in header
            if recipient and self._tools:
                out.content((yield from self._calls.read_json(recipient[1])))
                reasons = False
            marker = yield from scanner.before(
                _MESSAGE_ENDS, out.reasoning if reasons else out.content
            )
            if marker or reasons:
                out.divide()
            if not marker:
                return out.finish()
            if marker != "<|start|>":
                yield from scanner.take(marker)
