"""What a reply is made of: as events while it streams, and as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ContentDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Only this call's `ArgumentsDelta` events come between this and its `CallEnd`."""

    index: int
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    index: int
    complete: bool
    """Whether the deltas join to a JSON object. A cut or malformed call is never closed up."""


Event = ReasoningDelta | ContentDelta | CallStart | ArgumentsDelta | CallEnd


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    complete: bool = True


@dataclass(frozen=True, slots=True)
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def collect(events: Iterable[Event]) -> Reply:
    """Join the events of a finished reply."""
    reasoning, content, calls, arguments, name = [], [], [], [], ""
    for event in events:
        match event:
            case ReasoningDelta(text):
                reasoning.append(text)
            case ContentDelta(text):
                content.append(text)
            case CallStart():
                name = event.name
            case ArgumentsDelta():
                arguments.append(event.text)
            case CallEnd():
                calls.append(ToolCall(name, "".join(arguments), event.complete))
                arguments.clear()
    return Reply("".join(reasoning), "".join(content), calls)


class EventWriter:
    """Numbers the calls, and drops the white space that only separates the parts of a reply."""

    def __init__(self, *, hold_calls: bool, one_call: bool, trim_start: bool) -> None:
        self.calls = 0
        """How many calls have ended."""
        self._hold_calls, self._one_call = hold_calls, one_call
        self._events: list[Event] = []
        self._call: list[Event] | None = None
        """Where the open call's events go."""
        self._spaces: list[str] = []
        self._trimming = trim_start
        self._kinds: set[type] = set()

    def take(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def reasoning(self, text: str) -> None:
        self._text(ReasoningDelta, text)

    def content(self, text: str) -> None:
        self._text(ContentDelta, text)

    def divide(self) -> None:
        """End one part of the reply."""
        self._spaces.clear()
        self._trimming = True

    def finish(self) -> None:
        """White space at the end of the content is part of it."""
        if self._spaces:
            self._events.append(ContentDelta("".join(self._spaces)))

    def start_call(self, name: str) -> None:
        self._call = [] if self._hold_calls or self._surplus else self._events
        self._call.append(CallStart(self.calls, name))

    def arguments(self, text: str) -> None:
        if text and self._call is not None:
            self._call.append(ArgumentsDelta(self.calls, text))

    def end_call(self, complete: bool = True) -> None:
        call, self._call = self._call or [], None
        if not self._surplus:
            self._events += call if self._hold_calls else []
            self._events.append(CallEnd(self.calls, complete))
        self.calls += 1
        self.divide()

    def break_call(self, cut: bool) -> bool:
        """Give up the open call, if any. Return False if its text must be sent as text instead."""
        if self._call is None or (self._hold_calls and not cut):
            self._call = None
            return False
        self.end_call(complete=False)
        return True

    @property
    def _surplus(self) -> bool:
        return self._one_call and self.calls > 0

    def _text(self, kind: type[ReasoningDelta | ContentDelta], text: str) -> None:
        if self._trimming:
            if not (text := text.lstrip()):
                return
            self._trimming = False
            # Two parts of one kind would otherwise run together.
            text = "\n\n" * (kind in self._kinds) + text
        if body := text.rstrip():
            self._events.append(kind("".join(self._spaces) + body))
            self._spaces.clear()
            self._kinds.add(kind)
        if len(body) < len(text):
            self._spaces.append(text[len(body) :])
