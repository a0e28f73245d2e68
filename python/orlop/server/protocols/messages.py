"""Anthropic's messages, as Claude Code speaks them."""

import json
import re
from collections.abc import Iterable, Iterator

from ...engine.request import Request
from ...errors import Error
from ...text.events import ToolCall
from ...text.turn import Reasoning
from .. import generation
from ..faults import anthropic_error
from ..fields import Fields
from ..service import Conversation, note_dropped_tool
from . import adapter
from .adapter import Frame, Json, TurnAdapter

PINGS_SUFFICE_S = 120
"""Claude Code gives up on a stream of nothing but pings, so a longer silence gets empty deltas."""
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
# It changes from one conversation or request to the next, at the very start of the prompt.
_BILLING_LINE = re.compile(
    r"^x-anthropic-billing-header:(?:[ \t]*[\w-]+=[^;\s]*;?)*[ \t]*\n*", re.MULTILINE
)


class Messages(TurnAdapter):
    label = "messages"
    id_prefix = "msg_"
    named_events = True

    @classmethod
    def conversation(cls, body: Fields) -> Conversation:
        if not body.need("messages", list):
            raise body.refuse("messages", "is empty; send at least one")
        messages = list(_system(body.parts("system")))
        for message in body.children("messages"):
            message.need("role", str)
            role = message.choice("role", tuple(_READERS)) or ""
            messages += _READERS[role](message.parts("content"))

        tools = []
        for tool in body.children("tools"):
            if (kind := tool.get("type", str, "custom")) == "custom":
                parameters = tool.get("input_schema", dict)
                tools.append(adapter.function_tool(tool.need("name", str), tool, parameters))
            else:
                note_dropped_tool(kind[:40])
        choice, output = body.child("tool_choice"), body.child("output_config")
        named = TOOL_CHOICES[choice.choice("type", tuple(TOOL_CHOICES)) or "auto"]
        adapter.check_forced_tool(body, ("custom",))
        thinking = body.child("thinking")
        mode = thinking.get("type", str)
        return Conversation(
            messages,
            tools,
            named or {"type": "function", "function": {"name": choice.need("name", str)}},
            not choice.get("disable_parallel_tool_use", bool, False),
            Reasoning(
                None if mode is None else mode != "disabled",
                output.get("effort", str),
                thinking.get("budget_tokens", int),
            ),
            generation.schema(
                output.child("format") if "format" in output else body.child("output_format")
            ),
        )

    def read(self, body: Fields) -> list[Request]:
        self._blocks: list[Json] = []
        self._open: str | None = None
        self._texts: list[str] = []
        return super().read(body)

    def _message(self, content: list[Json], usage: Json, **ending: object) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.service.name}
        stops = {"stop_reason": None, "stop_sequence": None, **ending}
        return {**head, "content": content, **stops, "usage": usage}

    def opening(self) -> Iterable[Frame]:
        message = self._message([], _usage(len(self.turn.ids), 0, 0))
        return [{"type": "message_start", "message": message}]

    def _event(self, kind: str, **values: object) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **values}

    def _start(self, block: Json) -> Iterator[Frame]:
        yield from self._stop()
        self._blocks.append(dict(block))
        self._open = block["type"]
        yield self._event("start", content_block=block)

    def _stop(self) -> Iterator[Frame]:
        if self._open is None:
            return
        block = self._blocks[-1]
        if self._open != "tool_use":
            block[self._open], self._texts = "".join(self._texts), []
        if self._open == "thinking":
            block["signature"] = adapter.new_id("")
            delta = {"type": "signature_delta", "signature": block["signature"]}
            yield self._event("delta", delta=delta)
        self._open = None
        yield self._event("stop")

    def _append(self, kind: str, text: str) -> Iterator[Frame]:
        if self._open != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._start({"type": kind, kind: "", **unsigned})
        self._texts.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def reasoning(self, text: str) -> Iterable[Frame]:
        return self._append("thinking", text)

    def content(self, text: str) -> Iterable[Frame]:
        return self._append("text", text)

    def call(self, call: ToolCall) -> Iterator[Frame]:
        block = {"type": "tool_use", "id": adapter.new_id("toolu_"), "name": call.name, "input": {}}
        yield from self._start(block)
        if call.complete:
            self._blocks[-1]["input"] = json.loads(call.arguments or "{}")
        yield self._event(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments}
        )
        yield from self._stop()

    def keep_alive(self, silent_s: float) -> Iterable[Frame]:
        if silent_s < PINGS_SUFFICE_S:
            return [{"type": "ping"}]
        thinks_next = self.turn.in_reasoning and not self._blocks
        return self._append(self._open or ("thinking" if thinks_next else "text"), "")

    def _ending(self) -> Json:
        reason = "stop_sequence" if self.end.stop_text else "end_turn"
        reason = "max_tokens" if self.cut else "tool_use" if self.called else reason
        sequence = self.end.stop_text if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _final_usage(self) -> Json:
        return _usage(self.end.prompt_tokens, self.end.cached_tokens, self.end.generated_tokens)

    def closing(self) -> Iterator[Frame]:
        yield from self._stop()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._final_usage()}
        yield {"type": "message_stop"}

    def failure(self, error: Error) -> Iterable[Frame]:
        return [anthropic_error(error)]

    def whole(self) -> Json:
        return self._message(self._blocks, self._final_usage(), **self._ending())


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Clients add the three input counts up."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


def _system(blocks: list[Fields]) -> Iterator[Json]:
    if text := _BILLING_LINE.sub("", adapter.text_of(blocks)):
        yield {"role": "system", "content": text}


def _user(blocks: list[Fields]) -> Iterator[Json]:
    """Results must follow their calls at once, so the user's own text goes after them."""
    results = [block for block in blocks if block.raw("type") == "tool_result"]
    for result in results:
        text = adapter.text_of(result.parts("content"))
        mark = "Error: " if result.get("is_error", bool, False) else ""
        call_id = result.get("tool_use_id", str, "")
        yield {"role": "tool", "tool_call_id": call_id, "content": mark + text}
    if (text := adapter.text_of(blocks)) or not results:
        yield {"role": "user", "content": text}


def _assistant(blocks: list[Fields]) -> Iterator[Json]:
    message: Json = {"role": "assistant", "content": adapter.text_of(blocks)}
    for block in blocks:
        if block.raw("type") == "thinking" and (thought := block.get("thinking", str)):
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif block.raw("type") == "tool_use":
            call = (block.get("id", str, ""), block.need("name", str), block.get("input", dict, {}))
            message.setdefault("tool_calls", []).append(adapter.function_call(*call))
    yield message


_READERS = {"user": _user, "assistant": _assistant, "system": _system}
