"""llama-server's own routes for raw prompts."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from ...engine.request import Finished, PromptProgress, Request, Token
from ...engine.sampling import resolve_sampling
from .. import generation
from ..conversation import Json
from ..fields import Fields
from ..service import Service
from . import reports
from .adapter import Adapter, Frame, Output
from .completions import Completions
from .infill import Infiller
from .raw import STOP_TYPES, RawAdapter


class Native(RawAdapter):
    label = "completion"

    def read(self, body: Fields) -> list[Request]:
        if body.get("echo", bool):
            raise body.refuse("echo", "has no place in this route's reply; use /v1/completions")
        self._fields = body.get("response_fields", list, [])
        if not all(isinstance(path, str) for path in self._fields):
            raise body.refuse("response_fields", "is unusable; send a list of names")
        count = generation.logprob_count(body, body.first("n_probs", "logprobs"))
        return self.read_prompts(body, count or None)

    def _chunk(self, index: int, text: str, tokens: list[int], entries: list[Json]) -> Json:
        reply, meter = self.replies[index], self.meters[index]
        chunk = {
            "index": index,
            "content": text,
            "tokens": tokens,
            "stop": reply.end is not None,
            "id_slot": meter.slot,
            "tokens_evaluated": len(self.requests[index].prompt),
            "tokens_predicted": len(reply.tokens),
            **({"completion_probabilities": entries} if entries else {}),
            **(meter.timings() if reply.end or self.times_tokens else {}),
        }
        if reply.end is None:
            return chunk
        chunk |= self._ending(index, reply.end)
        found = {path: reduce(_inside, path.split("/"), chunk) for path in self._fields}
        return {path: it for path, it in found.items() if it is not None} if found else chunk

    def _ending(self, index: int, end: Finished) -> Json:
        engine, request = self.service.engine, self.requests[index]
        settings = resolve_sampling(request.sampling, engine.file.metadata, engine.context) | {
            "seed": -1 if request.sampling.get("seed") is None else request.sampling["seed"],
            "n_predict": -1 if request.max_tokens is None else request.max_tokens,
            "stop": request.stop,
            "ignore_eos": request.ignore_eos,
            "n_probs": request.logprobs or 0,
            "stream": self.stream,
        }
        return {
            "model": self.service.name,
            "prompt": engine.tokenizer.decode(request.prompt),
            "generation_settings": settings,
            "has_new_line": any("\n" in text for text in self.replies[index].texts),
            "stop_type": STOP_TYPES[end.reason],
            "stopping_word": end.stop_text or "",
            "tokens_cached": end.cached_tokens,
            "truncated": end.reason == "context",
        }

    def write(self, index: int, event: Output) -> Iterator[Frame]:
        if isinstance(event, Token | Finished):
            for text, entries in self.record(index, event):
                if self.stream:
                    tokens = [event.id] if isinstance(event, Token) else []
                    yield self._chunk(index, text, tokens, entries)
        elif isinstance(event, PromptProgress) and self.shows_progress:
            yield self._chunk(index, "", [], []) | reports.progress(event)

    def whole(self) -> Json | list[Json]:
        results = [
            self._chunk(index, "".join(reply.texts), reply.tokens, reply.probabilities)
            for index, reply in enumerate(self.replies)
        ]
        return results if len(results) > 1 else results[0]


def _inside(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


class Infill(Native):
    label = "infill"

    def given_prompts(self, body: Fields) -> list[list[Any]]:
        """`prompt` is the start of the cursor's line."""
        return [[*_mixed(body, "input_prefix"), body.get("prompt", str, "")]]

    def requests_for(self, body: Fields, prompt: list[Any]) -> list[Request]:
        suffix = _mixed(body, "input_suffix")
        return Infiller(self.service).requests(body, prompt, suffix, self.choices)


def _mixed(body: Fields, name: str) -> list[Any]:
    return [body.raw(name)] if isinstance(body.raw(name), str) else body.need(name, list)


def either_completions(service: Service, body: Fields) -> Adapter:
    """Both APIs have `/completions`. Only llama-server's has `n_predict`, or needs no `model`."""
    is_openai = ("model" in body or "max_tokens" in body) and "n_predict" not in body
    return (Completions if is_openai else Native)(service, body)
