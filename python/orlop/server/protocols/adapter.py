"""What the protocols have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from ...engine.request import Finished, PromptProgress, PromptTooLongError, Request, Token
from ...errors import Error
from ...text import Tokenizer, events
from ...text.turn import Turn
from ..faults import openai_error
from ..fields import Fields
from ..service import Conversation, Service

Json = dict[str, Any]
Frame = Json | bytes
"""An event of a stream, or bytes that are sent as they are."""
DONE = b"data: [DONE]\n\n"
TEXT_PARTS = ("text", "input_text", "output_text")


class Adapter(ABC):
    """Reads one body into engine requests, and writes their events as frames.

    An unstreamed reply is written in the same way and then taken `whole`, so the two agree.
    """

    label: ClassVar[str]
    id_prefix: ClassVar[str]
    named_events: ClassVar[bool] = False
    streams_overflow: ClassVar[bool] = False

    def __init__(self, service: Service, body: Fields) -> None:
        self.service = service
        self.stream = body.get("stream", bool, False)
        self.shows_progress = body.get("return_progress", bool, False)
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.requests: list[Request] = []
        self.overflow: PromptTooLongError | None = None
        try:
            self.requests = self.read(body)
        except PromptTooLongError as error:
            self.overflow = error

    @abstractmethod
    def read(self, body: Fields) -> list[Request]:
        """Runs on a worker thread."""

    def opening(self) -> Iterable[Frame]:
        """Sent while the request is still queued."""
        return ()

    @abstractmethod
    def write(self, index: int, event: PromptProgress | Token | Finished) -> Iterable[Frame]:
        """`index` counts the requests."""

    def closing(self) -> Iterable[Frame]:
        return ()

    def keep_alive(self, silent_s: float) -> Iterable[Frame]:
        """`silent_s` is the time since anything but a keep-alive was sent."""
        return [b":\n\n"]

    def failure(self, error: Error) -> Iterable[Frame]:
        return [openai_error(error)]

    @abstractmethod
    def whole(self) -> Json | list[Json]: ...


class TurnAdapter(Adapter):
    """A protocol that sends a conversation, and gets reasoning, text and tool calls back."""

    turn: Turn
    end: Finished

    @classmethod
    @abstractmethod
    def conversation(cls, body: Fields) -> Conversation: ...

    def read(self, body: Fields) -> list[Request]:
        request, self.turn = self.service.turn_request(body, self.conversation(body))
        # A call is held until its end, so that one which does not parse can still be text.
        self._parser = self.turn.parser(hold_calls=True)
        self._call: list[events.Event] = []
        self.called = False
        return [request]

    def write(self, index: int, event: PromptProgress | Token | Finished) -> Iterator[Frame]:
        if isinstance(event, PromptProgress):
            return
        pieces = self._parser.push(event.text)
        if isinstance(event, Finished):
            self.end = event
            pieces += self._parser.finish()
        for piece in pieces:
            match piece:
                case events.ReasoningDelta(text) if text:
                    yield from self.reasoning(text)
                case events.ContentDelta(text) if text:
                    yield from self.content(text)
                case events.CallStart() | events.ArgumentsDelta():
                    self._call.append(piece)
                case events.CallEnd():
                    (call,), self._call = events.collect([*self._call, piece]).calls, []
                    self.called |= call.complete
                    yield from self.call(call)

    @property
    def cut(self) -> bool:
        return self.end.reason in ("limit", "context")

    @abstractmethod
    def reasoning(self, text: str) -> Iterable[Frame]: ...

    @abstractmethod
    def content(self, text: str) -> Iterable[Frame]: ...

    @abstractmethod
    def call(self, call: events.ToolCall) -> Iterable[Frame]: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def text_of(parts: Iterable[Fields]) -> str:
    """What the model cannot read becomes a note: an error would repeat on every later turn."""
    texts = []
    for part in parts:
        kind = part.get("type", str, "text")
        if kind in TEXT_PARTS:
            texts.append(part.get("text", str, ""))
        elif kind == "refusal":
            texts.append(part.get("refusal", str, ""))
        elif kind == "document" and part.child("source").raw("type") == "text":
            texts.append(part.child("source").get("data", str, ""))
        elif "image" in kind:
            texts.append("[An image was left out: this model reads text only.]")
        elif any(word in kind for word in ("audio", "video", "file", "document")):
            texts.append("[An attachment was left out: this model reads text only.]")
    return "\n".join(filter(None, texts))


def check_forced_tool(body: Fields, own_kinds: tuple[str, ...]) -> None:
    """Refuse to force a tool of a kind that only a provider runs, since those are dropped."""
    tools, choice = body.children("tools"), body.raw("tool_choice")
    if isinstance(choice, dict):
        given = body.child("tool_choice")
        choice = given.get("type", str)
        if choice == "allowed_tools":
            tools, choice = given.children("tools"), given.raw("mode")
        elif "name" in given and choice in ("tool", *own_kinds):
            tools = [tool for tool in tools if tool.raw("name") == given.raw("name")]
            choice = "required"
        elif choice not in (None, "auto", "none", "any", "tool", *own_kinds):
            tools, choice = [given], "required"
    kinds = [tool.get("type", str, own_kinds[0]) for tool in tools]
    if choice in ("required", "any") and kinds and set(kinds).isdisjoint(own_kinds):
        raise body.refuse(
            "tool_choice",
            f"forces a tool of type {kinds[0][:40]!r}, which only a provider can run and orlop "
            "drops; offer a function that your client runs, or let the choice be auto",
        )


def function_tool(name: str, tool: Fields, parameters: Json | None) -> Json:
    function: Json = {"name": name, "description": tool.get("description", str, "")}
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def function_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def timings(end: Finished) -> Json:
    computed = end.prompt_tokens - end.cached_tokens
    # The first token comes out of the prefill, and an end token takes a step of its own.
    steps = max(end.generated_tokens - (end.end_token is None), 0)
    drafts = {"draft_n": end.drafted_tokens, "draft_n_accepted": end.accepted_tokens}
    return {
        "cache_n": end.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": end.prefill_s * 1e3,
        "prompt_per_second": computed / end.prefill_s if end.prefill_s else 0.0,
        "predicted_n": end.generated_tokens,
        "predicted_ms": end.decode_s * 1e3,
        "predicted_per_second": steps / end.decode_s if end.decode_s else 0.0,
        **(drafts if end.drafted_tokens else {}),
    }


def usage(ends: list[Finished]) -> Json:
    prompt = sum(end.prompt_tokens for end in ends)
    generated = sum(end.generated_tokens for end in ends)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in ends)},
    }


def progress(event: PromptProgress) -> Json:
    counts = {"total": event.total, "cache": event.cached, "processed": event.processed}
    return {"prompt_progress": {**counts, "time_ms": round(event.seconds * 1e3)}}


def probabilities(token: Token, tokenizer: Tokenizer) -> list[Json]:
    """One entry, or none if the request asked for none."""

    def entry(id: int, logprob: float) -> Json:
        spelling = tokenizer.token_bytes(id) if id < len(tokenizer) else b""
        text = spelling.decode(errors="replace")
        # JSON has no minus infinity, and OpenAI writes this for it.
        return {"id": id, "token": text, "bytes": list(spelling), "logprob": max(-9999.0, logprob)}

    if token.logprobs is None:
        return []
    top = [entry(*pair) for pair in token.logprobs.top]
    return [{**entry(token.id, token.logprobs.chosen), "top_logprobs": top}]
