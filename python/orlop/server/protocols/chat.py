"""OpenAI's chat completions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...engine.request import Finished, PromptProgress, Request, Token
from ...text.events import ToolCall
from ...text.turn import Reasoning
from .. import generation
from ..fields import Fields
from ..service import Conversation, note_dropped_tool
from ..settings import REASONING_FORMATS
from . import adapter
from .adapter import Frame, Json, TurnAdapter

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Chat(TurnAdapter):
    label = "chat"
    id_prefix = "chatcmpl-"

    @classmethod
    def conversation(cls, body: Fields) -> Conversation:
        body.need("messages", list)
        tools = []
        for tool in body.children("tools"):
            if (kind := tool.get("type", str, "function")) == "function":
                tool.child("function").need("name", str)
                tool.child("function").get("parameters", dict)
                tools.append({"type": "function", "function": tool.child("function").values})
            else:
                note_dropped_tool(kind[:40])
        adapter.check_forced_tool(body, ("function",))
        choice: str | Json | None
        if isinstance(body.raw("tool_choice"), dict):
            name = body.child("tool_choice").child("function").need("name", str)
            choice = {"type": "function", "function": {"name": name}}
        else:
            choice = body.choice("tool_choice", ("auto", "none", "required"))
        return Conversation(
            [_message(message) for message in body.children("messages")],
            tools,
            choice,
            body.get("parallel_tool_calls", bool, True),
            Reasoning(effort=body.get("reasoning_effort", str)),
            generation.schema(body.child("response_format")),
        )

    def read(self, body: Fields) -> list[Request]:
        self._shows_usage = body.child("stream_options").get("include_usage", bool, False)
        self._format = self.service.with_defaults(body).choice(
            "reasoning_format", REASONING_FORMATS
        )
        self._texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._tag_is_open = False
        count = generation.logprob_count(body, "top_logprobs") or 0
        wanted = body.get("logprobs", bool, False)
        return [replace(super().read(body)[0], logprobs=count if wanted else None)]

    def _object(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created}
        return {**head, "model": self.service.name, "choices": choices}

    def _chunk(self, delta: Json, **choice: object) -> Json:
        choices = [{"index": 0, "delta": delta, "finish_reason": None, **choice}]
        return self._object("chat.completion.chunk", choices)

    def opening(self) -> Iterable[Frame]:
        return [self._chunk({"role": "assistant", "content": None})]

    def write(self, index: int, event: PromptProgress | Token | Finished) -> Iterator[Frame]:
        yield from super().write(index, event)
        if isinstance(event, PromptProgress) and self.shows_progress:
            yield self._chunk({}) | adapter.progress(event)
        elif isinstance(event, Token) and event.logprobs:
            entries = adapter.probabilities(event, self.service.engine.tokenizer)
            self._logprobs += entries
            yield self._chunk({}, logprobs={"content": entries})

    def _text(self, key: str, text: str) -> Json:
        self._texts[key].append(text)
        return self._chunk({key: text})

    def reasoning(self, text: str) -> Iterator[Frame]:
        if self._format != "none":
            yield self._text("reasoning_content", text)
        if self._format in ("none", "deepseek-legacy"):
            yield self._text("content", text if self._tag_is_open else "<think>" + text)
            self._tag_is_open = True

    def _close_tag(self) -> Iterator[Frame]:
        if self._tag_is_open:
            self._tag_is_open = False
            yield self._text("content", "</think>")

    def content(self, text: str) -> Iterable[Frame]:
        return [*self._close_tag(), self._text("content", text)]

    def call(self, call: ToolCall) -> Iterable[Frame]:
        arguments = call.arguments or ("{}" if call.complete else "")
        self._calls.append(adapter.function_call(adapter.new_id("call_"), call.name, arguments))
        delta = {"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]}
        return [*self._close_tag(), self._chunk(delta)]

    @property
    def _finish_reason(self) -> str:
        return "length" if self.cut else "tool_calls" if self.called else "stop"

    def closing(self) -> Iterator[Frame]:
        timings = {"timings": adapter.timings(self.end)}
        yield from self._close_tag()
        yield self._chunk({}, finish_reason=self._finish_reason) | timings
        if self._shows_usage:
            usage = {"usage": adapter.usage([self.end])}
            yield self._object("chat.completion.chunk", []) | usage | timings
        yield adapter.DONE

    def whole(self) -> Json:
        content = "".join(self._texts["content"])
        message: Json = {"role": "assistant", "content": content or (None if self._calls else "")}
        if reasoning := "".join(self._texts["reasoning_content"]):
            message["reasoning_content"] = reasoning
        if self._calls:
            message["tool_calls"] = self._calls
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        choice["logprobs"] = {"content": self._logprobs} if self._logprobs else None
        totals = {"usage": adapter.usage([self.end]), "timings": adapter.timings(self.end)}
        return self._object("chat.completion", [choice]) | totals


def _message(given: Fields) -> Json:
    given.need("role", str)
    role = given.choice("role", ROLES)
    message: Json = {
        "role": "tool" if role == "function" else role,
        "content": adapter.text_of(given.parts("content")),
    }
    message |= {key: given.get(key, str) for key in ("name", "tool_call_id") if key in given}
    if reasoning := given.get(given.first("reasoning_content", "reasoning"), str):
        message["reasoning_content"] = reasoning
    if calls := given.children("tool_calls"):
        message["tool_calls"] = [
            adapter.function_call(
                call.get("id", str, ""),
                call.child("function").need("name", str),
                call.child("function").raw("arguments") or "{}",
            )
            for call in calls
        ]
    return message
