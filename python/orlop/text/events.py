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
