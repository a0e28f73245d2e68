"""Raw prompts: OpenAI's completions, and llama-server's own route."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...engine.request import Finished, PromptProgress, Request, Token
from .. import generation
from ..fields import Fields
from . import adapter
from .adapter import Adapter, Frame, Json

MAX_PROMPTS = 32
STOP_TYPES = {"end": "eos", "stop": "word", "limit": "limit", "context": "limit"}


@dataclass
class Output:
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    probabilities: list[Json] = field(default_factory=list)
    characters: int = 0
    """Of the tokens in `probabilities`."""


class RawAdapter(Adapter):
    def read_prompts(self, body: Fields, logprobs: int | None) -> list[Request]:
        """A list that holds an id is one prompt, and any other list is several."""
        given = body.raw("prompt")
        if not isinstance(given, str | list) or given == []:
            raise body.refuse("prompt", "is missing or unusable; send a string, or token ids")
        several = isinstance(given, list) and not any(type(item) is int for item in given)
        prompts: list[Any] = list(given) if several else [given]
        if len(prompts) > MAX_PROMPTS:
            raise body.refuse("prompt", f"holds over {MAX_PROMPTS} prompts; send them separately")
        self.outputs = [Output() for _ in prompts]
        self.ends: dict[int, Finished] = {}
        items = (prompt if isinstance(prompt, list) else [prompt] for prompt in prompts)
        return [replace(self.service.raw_request(body, it), logprobs=logprobs) for it in items]

    def record(self, index: int, event: Token | Finished) -> list[Json]:
        """Returns the token's probabilities, if they were asked for."""
        output = self.outputs[index]
        output.texts.append(event.text)
        if isinstance(event, Finished):
            self.ends[index] = event
            return []
        entries = adapter.probabilities(event, self.service.engine.tokenizer)
        output.tokens.append(event.id)
        output.probabilities += entries
        return entries


class Completions(RawAdapter):
    label = "completions"
    id_prefix = "cmpl-"

    def read(self, body: Fields) -> list[Request]:
        self._shows_usage = body.child("stream_options").get("include_usage", bool, False)
        return self.read_prompts(body, generation.logprob_count(body, "logprobs"))

    def _object(self, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": "text_completion", "created": self.created}
        return {**head, "model": self.service.name, "choices": choices}

    def _choice(self, index: int, text: str, entries: list[Json], offset: int = 0) -> Json:
        end = self.ends.get(index)
        reason = end and ("length" if STOP_TYPES[end.reason] == "limit" else "stop")
        logprobs = _listed(entries, offset) if entries else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _totals(self) -> Json:
        ends = list(self.ends.values())
        return {"usage": adapter.usage(ends), "timings": adapter.timings(ends[-1])}

    def write(self, index: int, event: PromptProgress | Token | Finished) -> Iterator[Frame]:
        if isinstance(event, PromptProgress):
            if self.shows_progress:
                yield self._object([self._choice(index, "", [])]) | adapter.progress(event)
            return
        entries, output = self.record(index, event), self.outputs[index]
        chunk = self._object([self._choice(index, event.text, entries, output.characters)])
        output.characters += sum(len(entry["token"]) for entry in entries)
        if isinstance(event, Finished):
            yield chunk | {"timings": adapter.timings(event)}
        elif event.text or entries:
            yield chunk

    def closing(self) -> Iterator[Frame]:
        if self._shows_usage:
            yield self._object([]) | self._totals()
        yield adapter.DONE

    def whole(self) -> Json:
        choices = [
            self._choice(index, "".join(output.texts), output.probabilities)
            for index, output in enumerate(self.outputs)
        ]
        return self._object(choices) | self._totals()


def _listed(entries: list[Json], offset: int) -> Json:
    """OpenAI's parallel lists, beside the `content` that llama-server sends in their place."""
    tokens = [entry["token"] for entry in entries]
    return {
        "content": entries,
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in reversed(entry["top_logprobs"])}
            for entry in entries
        ],
        "text_offset": list(itertools.accumulate(map(len, tokens[:-1]), initial=offset)),
    }


class Native(RawAdapter):
    label = "completion"
    id_prefix = "cmpl-"

    def read(self, body: Fields) -> list[Request]:
        return self.read_prompts(body, generation.logprob_count(body, "n_probs") or None)

    def _chunk(self, index: int, text: str, tokens: list[int], entries: list[Json]) -> Json:
        chunk = {
            "index": index,
            "content": text,
            "tokens": tokens,
            "stop": index in self.ends,
            "tokens_evaluated": len(self.requests[index].prompt),
            "tokens_predicted": len(self.outputs[index].tokens),
        }
        if entries:
            chunk["completion_probabilities"] = entries
        if end := self.ends.get(index):
            chunk |= {
                "model": self.service.name,
                "stop_type": STOP_TYPES[end.reason],
                "stopping_word": end.stop_text or "",
                "tokens_cached": end.cached_tokens,
                "truncated": end.reason == "context",
                "id_slot": end.slot,
                "timings": adapter.timings(end),
            }
        return chunk

    def write(self, index: int, event: PromptProgress | Token | Finished) -> Iterator[Frame]:
        if not isinstance(event, PromptProgress):
            tokens = [event.id] if isinstance(event, Token) else []
            yield self._chunk(index, event.text, tokens, self.record(index, event))
        elif self.shows_progress:
            yield self._chunk(index, "", [], []) | adapter.progress(event)

    def whole(self) -> Json | list[Json]:
        results = [
            self._chunk(index, "".join(output.texts), output.tokens, output.probabilities)
            for index, output in enumerate(self.outputs)
        ]
        return results if len(results) > 1 else results[0]
