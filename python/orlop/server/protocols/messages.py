"""Anthropic's messages, as Claude Code speaks them: what goes out."""

import json
from collections.abc import Iterable, Iterator

from ...engine.request import Request
from ...errors import Error
from ...text.events import ContentDelta, ReasoningDelta
from ..conversation import Json
from ..faults import anthropic_error
from ..fields import Fields
from . import adapter
from .adapter import Frame, TurnAdapter
from .messages_input import read_conversation
from .reply import CallClosed, CallDelta, CallOpened, Piece

PINGS_SUFFICE_S = 120
"""Claude Code gives up on a stream of nothing but pings, so a longer silence gets empty deltas."""


class Messages(TurnAdapter):
    label = "messages"
    id_prefix = "msg_"
    named_events = True
    conversation = staticmethod(read_conversation)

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

    def _arguments(self, text: str) -> Json:
        return self._event("delta", delta={"type": "input_json_delta", "partial_json": text})

    def say(self, index: int, piece: Piece) -> Iterator[Frame]:
        match piece:
            case ReasoningDelta(text):
                yield from self._append("thinking", text)
            case ContentDelta(text):
                yield from self._append("text", text)
            case CallOpened(tool):
                head = {"type": "tool_use", "id": adapter.new_id("toolu_"), "name": tool.name}
                yield from self._start({**head, "input": {}})
            case CallDelta(text):
                yield self._arguments(text)
            case CallClosed(text, complete):
                self._blocks[-1]["input"] = json.loads(text) if complete else {}
                yield from self._stop()

    def keep_alive(self, silent_s: float) -> Iterable[Frame]:
        if silent_s < PINGS_SUFFICE_S:
            return [{"type": "ping"}]
        if self._open == "tool_use":
            return [self._arguments("")]
        thinks_next = self.turn.in_reasoning and not self._blocks
        return self._append(self._open or ("thinking" if thinks_next else "text"), "")

    def _ending(self) -> Json:
        (reply,) = self.replies
        reason = "stop_sequence" if reply.end.stop_text else "end_turn"
        reason = "max_tokens" if reply.cut else "tool_use" if reply.called else reason
        sequence = reply.end.stop_text if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _final_usage(self) -> Json:
        end = self.replies[0].end
        return _usage(end.prompt_tokens, end.cached_tokens, end.generated_tokens)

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
