"""OpenAI's responses, as Codex speaks them: what goes out."""

import json
from collections.abc import Iterator

from ...engine.request import PromptProgress, PromptTooLongError, Request
from ...errors import Error
from ...text.events import ContentDelta, ReasoningDelta
from .. import generation
from ..conversation import Json, Tool
from ..faults import openai_error, status_of
from ..fields import Fields
from . import adapter, reports
from .adapter import Frame, Output, TurnAdapter
from .reply import CallClosed, CallDelta, CallOpened, Piece
from .responses_input import read_conversation

PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
CALL_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}
ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")


class Responses(TurnAdapter):
    label = "responses"
    id_prefix = "resp_"
    named_events = True
    streams_overflow = True
    shows_cut_calls = False
    conversation = staticmethod(read_conversation)

    def logprob_count(self, body: Fields) -> int | None:
        count = generation.logprob_count(body, "top_logprobs")
        included = "message.output_text.logprobs" in body.get("include", list, [])
        return (count or 0) if included else count or None

    def read(self, body: Fields) -> list[Request]:
        self._echo = {name: body.raw(name) for name in ECHOED} | {
            "tool_choice": body.raw("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls", bool, True),
        }
        self._sequence = 0
        self._items: list[Json] = []
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._output_index = -1
        self._reasoning_tokens = self._tokens_placed = 0
        return super().read(self.service.thread_tools.restore(body))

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
        timed = self.times_tokens and kind.endswith(".delta")
        values |= self.meters[0].timings() if timed else {}
        return {"type": f"response.{kind}", "sequence_number": self._sequence - 1, **values}

    def _item_event(self, kind: str, **values: object) -> Json:
        return self._event(kind, output_index=self._output_index, **values)

    def _part_event(self, item: Json, kind: str, **values: object) -> Json:
        return self._item_event(kind, item_id=item["id"], content_index=0, **values)

    def opening(self) -> Iterator[Frame]:
        yield self._event("created", response=self._response("in_progress"))

    def keep_alive(self, silent_s: float) -> Iterator[Frame]:
        """Codex's idle timer counts only events that it can parse."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def write(self, index: int, event: Output) -> Iterator[Frame]:
        yield from super().write(index, event)
        if isinstance(event, PromptProgress) and self.shows_progress:
            response = self._response("in_progress")
            yield self._event("in_progress", response=response, **reports.progress(event))

    def say(self, index: int, piece: Piece) -> Iterator[Frame]:
        tokens, logprobs = self.meters[index].tokens, self.take_logprobs(index)
        new_tokens, self._tokens_placed = tokens - self._tokens_placed, tokens
        match piece:
            case ReasoningDelta(text):
                self._reasoning_tokens += new_tokens
                yield from self._append("reasoning", text, [])
            case ContentDelta(text):
                yield from self._append("message", text, logprobs)
            case CallOpened(tool):
                yield from self._close("completed")
                self._call = _call_item(tool)
                yield self._added(self._call)
            case CallDelta(text) if key := CALL_KEYS.get(kind := self._call["type"]):
                yield self._item_event(f"{kind}_{key}.delta", item_id=self._call["id"], delta=text)
            # Codex runs every call that is done, whatever its status, so a broken one never is.
            case CallClosed(text, complete=True):
                yield from self._finish_call(self._call, text)

    def _added(self, item: Json) -> Json:
        self._output_index += 1
        return self._item_event("output_item.added", item=item)

    def _done(self, item: Json) -> Json:
        self._items.append(item)
        return self._item_event("output_item.done", item=item)

    def _append(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Frame]:
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            # Codex skips an item that lacks one of these lists.
            own: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            head = {"id": adapter.new_id("rs_" if kind == "reasoning" else "msg_"), "type": kind}
            self._open = {**head, "status": "in_progress", "content": [], **own}
            yield self._added(self._open)
            yield self._part_event(self._open, "content_part.added", part=_part(kind, "", []))
        self._texts.append(text)
        self._logprobs += logprobs
        yield self._part_event(self._open, f"{PARTS[kind]}.delta", delta=text, logprobs=logprobs)

    def _close(self, status: str) -> Iterator[Frame]:
        if (item := self._open) is None:
            return
        text, logprobs = "".join(self._texts), self._logprobs
        self._texts, self._logprobs, self._open = [], [], None
        part = _part(item["type"], text, logprobs)
        yield self._part_event(item, f"{part['type']}.done", text=text, logprobs=logprobs)
        yield self._part_event(item, "content_part.done", part=part)
        yield self._done(item | {"status": status, "content": [part]})

    def _finish_call(self, item: Json, text: str) -> Iterator[Frame]:
        if key := CALL_KEYS.get(item["type"]):
            whole = {"item_id": item["id"], "name": item["name"], key: text}
            yield self._item_event(f"{item['type']}_{key}.done", **whole)
        arguments = {key: text} if key else {"arguments": json.loads(text)}
        yield self._done(item | arguments | {"status": "completed"})

    def closing(self) -> Iterator[Frame]:
        yield from self._close("incomplete" if self.replies[0].cut else "completed")
        try:
            response = self.whole()
        except PromptTooLongError as error:
            yield from self.failure(error)
        else:
            yield self._event(response["status"], response=response, **self.meters[0].timings())

    def failure(self, error: Error) -> Iterator[Frame]:
        details = openai_error(error)["error"]
        if not isinstance(error, PromptTooLongError):
            # Codex retries on a code that it does not know.
            details["code"] = "invalid_prompt" if status_of(error) < 500 else "server_error"
        fault = {"code": details["code"], "message": details["message"]}
        yield self._event("failed", response=self._response("failed", error=fault))

    def whole(self) -> Json:
        end, context = self.replies[0].end, self.service.engine.context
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
        if self.replies[0].cut:
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)


def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
    notes: Json = {"annotations": [], "logprobs": logprobs} if kind == "message" else {}
    return {"type": PARTS[kind], "text": text, **notes}


def _call_item(tool: Tool) -> Json:
    item = {"call_id": adapter.new_id("call_"), "status": "in_progress"}
    if tool.kind == "tool_search":
        own: Json = {"type": "tool_search_call", "execution": "client", "arguments": {}}
        return {"id": adapter.new_id("tsc_"), **own, **item}
    prefix, kind = (
        ("ctc_", "custom_tool_call") if tool.kind == "custom" else ("fc_", "function_call")
    )
    item |= {"name": tool.name, CALL_KEYS[kind]: ""}
    item |= {"namespace": tool.namespace} if tool.namespace else {}
    return {"id": adapter.new_id(prefix), "type": kind, **item}
