"""OpenAI's responses, as Codex speaks them: what goes out."""

import json
from collections.abc import Iterable, Iterator

from ...engine.request import Finished, PromptProgress, PromptTooLongError, Request, Token
from ...errors import Error
from ...text.events import ToolCall
from ..faults import openai_error, status_of
from ..fields import Fields
from ..service import Conversation
from . import adapter
from .adapter import Frame, Json, TurnAdapter
from .responses_input import Toolbox, read_conversation

PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")


class Responses(TurnAdapter):
    label = "responses"
    id_prefix = "resp_"
    named_events = True
    streams_overflow = True

    @classmethod
    def conversation(cls, body: Fields) -> Conversation:
        return read_conversation(body)

    def read(self, body: Fields) -> list[Request]:
        self._toolbox = Toolbox(body)
        self._echo = {name: body.raw(name) for name in ECHOED} | {
            "tool_choice": body.raw("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls", bool, True),
        }
        self._sequence = 0
        self._items: list[Json] = []
        self._open: Json | None = None
        self._texts: list[str] = []
        self._tokens = self._reasoning_tokens = self._tokens_placed = 0
        return super().read(body)

    def _response(self, status: str, **values: object) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.service.name,
            "status": status,
            "output": list(self._items),
            "error": None,
            "incomplete_details": None,
            "store": False,
            "tools": [],
            **self._echo,
            **values,
        }

    def _event(self, kind: str, **values: object) -> Json:
        self._sequence += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence - 1, **values}

    def _item_event(self, kind: str, **values: object) -> Json:
        return self._event(kind, output_index=len(self._items), **values)

    def _part_event(self, item: Json, kind: str, **values: object) -> Json:
        return self._item_event(kind, item_id=item["id"], content_index=0, **values)

    def opening(self) -> Iterator[Frame]:
        yield self._event("created", response=self._response("in_progress"))

    def keep_alive(self, silent_s: float) -> Iterator[Frame]:
        """Codex's idle timer counts only events that it can parse."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def write(self, index: int, event: PromptProgress | Token | Finished) -> Iterator[Frame]:
        self._tokens += isinstance(event, Token)
        return super().write(index, event)

    def _append(self, kind: str, text: str) -> Iterator[Frame]:
        if kind == "reasoning":
            self._reasoning_tokens += self._tokens - self._tokens_placed
        self._tokens_placed = self._tokens
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            # Codex skips an item that lacks one of these lists.
            own: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            item_id = adapter.new_id("rs_" if kind == "reasoning" else "msg_")
            self._open = {
                "id": item_id,
                "type": kind,
                "status": "in_progress",
                "content": [],
                **own,
            }
            yield self._item_event("output_item.added", item=self._open)
            yield self._part_event(self._open, "content_part.added", part=_part(kind, ""))
        self._texts.append(text)
        yield self._part_event(self._open, f"{PARTS[kind]}.delta", delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[Frame]:
        if (item := self._open) is None:
            return
        text, self._texts, self._open = "".join(self._texts), [], None
        part = _part(item["type"], text)
        yield self._part_event(item, f"{part['type']}.done", text=text, logprobs=[])
        yield self._part_event(item, "content_part.done", part=part)
        yield self._done(item | {"status": status, "content": [part]})

    def _done(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._items.append(item)
        return event

    def reasoning(self, text: str) -> Iterable[Frame]:
        return self._append("reasoning", text)

    def content(self, text: str) -> Iterable[Frame]:
        return self._append("message", text)

    def call(self, call: ToolCall) -> Iterator[Frame]:
        if not call.complete:
            # Codex runs every call item, whatever its status.
            return
        yield from self._close("completed")
        tool = self._toolbox.find(call.name)
        kind, key, text = "function_call", "arguments", call.arguments or "{}"
        if tool.custom:
            raw = json.loads(text).get("input", text)
            kind, key, text = "custom_tool_call", "input", raw if isinstance(raw, str) else text
        item = {"id": adapter.new_id("ctc_" if tool.custom else "fc_"), "type": kind}
        item |= {"call_id": adapter.new_id("call_"), "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        yield self._item_event("output_item.added", item=item | {key: "", "status": "in_progress"})
        yield self._item_event(f"{kind}_{key}.delta", item_id=item["id"], delta=text)
        whole = {"item_id": item["id"], "name": tool.name, key: text}
        yield self._item_event(f"{kind}_{key}.done", **whole)
        yield self._done(item | {key: text, "status": "completed"})

    def closing(self) -> Iterator[Frame]:
        yield from self._close("incomplete" if self.cut else "completed")
        try:
            response = self.whole()
        except PromptTooLongError as error:
            yield from self.failure(error)
        else:
            yield self._event(response["status"], response=response)

    def failure(self, error: Error) -> Iterator[Frame]:
        details = openai_error(error)["error"]
        if not isinstance(error, PromptTooLongError):
            # Codex retries on a code that it does not know.
            details["code"] = "invalid_prompt" if status_of(error) < 500 else "server_error"
        fault = {"code": details["code"], "message": details["message"]}
        yield self._event("failed", response=self._response("failed", error=fault))

    def whole(self) -> Json:
        end, context = self.end, self.service.engine.context
        total = end.prompt_tokens + end.generated_tokens
        if end.reason == "context":
            # Only this answer makes Codex compact.
            raise PromptTooLongError("the context is full; shorten it", total, context, context)
        usage = {
            "input_tokens": end.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens},
            "output_tokens": end.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": total,
        }
        if self.cut:
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)


def _part(kind: str, text: str) -> Json:
    notes: Json = {"annotations": []} if kind == "message" else {}
    return {"type": PARTS[kind], "text": text, **notes}
