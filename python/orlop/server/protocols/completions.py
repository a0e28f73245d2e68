"""OpenAI's completions."""

import codecs
from collections.abc import Iterator
from dataclasses import replace

from ...engine.request import Finished, Logprobs, PromptLogprobs, PromptProgress, Request
from .. import generation
from ..conversation import Json
from ..fields import Fields
from . import adapter, reports
from .adapter import Frame, Output
from .raw import STOP_TYPES, RawAdapter

MAX_ECHOED_SCORES = 1 << 18


class Completions(RawAdapter):
    label = "completions"

    def read(self, body: Fields) -> list[Request]:
        self._shows_usage = body.child("stream_options").get("include_usage", bool, False)
        self._echoes = body.get("echo", bool, False)
        if self._echoes and body.raw("suffix"):
            raise body.refuse("echo", "and suffix conflict; send one of them")
        count = generation.logprob_count(body, body.first("logprobs", "n_probs"))
        requests = self.read_prompts(body, count)
        if self._echoes and count is not None:
            scores = sum(len(request.prompt) for request in requests) * (count + 1)
            if scores > MAX_ECHOED_SCORES:
                problem = f"would list over {MAX_ECHOED_SCORES} probabilities; ask for fewer"
                raise body.refuse("echo", problem)
        self._listings = [_Listing() for _ in requests]
        tokenizer = self.service.engine.tokenizer
        self._added_tokens = [
            len(request.prompt) - len(list(generation.token_ids(given, tokenizer)))
            for given, request in zip(self.prompts, requests[:: self.choices], strict=True)
            if self._echoes
        ]
        return [replace(it, prompt_logprobs=count if self._echoes else None) for it in requests]

    def _choice(self, index: int, text: str, logprobs: Json | None = None) -> Json:
        end = self.replies[index].end
        reason = end and ("length" if STOP_TYPES[end.reason] == "limit" else "stop")
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _chunk(self, index: int, text: str, entries: list[Json]) -> Json:
        chunk = self.envelope(
            "text_completion", [self._choice(index, text, self._listings[index].add(entries))]
        )
        timed = self.times_tokens or self.replies[index].end
        return chunk | (self.meters[index].timings() if timed else {})

    def _totals(self) -> Json:
        ends = [reply.end for reply in self.replies if reply.end]
        return reports.usage(ends, self.choices) | self.meters[len(ends) - 1].timings()

    def opening(self) -> Iterator[Frame]:
        for index, request in enumerate(self.requests):
            if self._echoes and request.prompt_logprobs is None:
                yield self._echo(index, None)

    def _echo(self, index: int, logprobs: list[Logprobs] | None) -> Json:
        """A start token that orlop added is left out. Nothing predicts a prompt's first token."""
        tokenizer, ids = self.service.engine.tokenizer, list(self.requests[index].prompt)
        added = self._added_tokens[index // self.choices]
        text = tokenizer.decode(ids[added:])
        entries: list[Json] = []
        if logprobs is not None:
            entries = [reports.spelled(ids[0], tokenizer) | {"logprob": None, "top_logprobs": None}]
            for token, each in zip(ids[1:], logprobs, strict=True):
                entries += reports.probabilities(token, each, tokenizer)
            entries = entries[added:]
            # SentencePiece puts a space before the text, which `decode` takes away again.
            spelling = b"".join(bytes(entry["bytes"]) for entry in entries)
            self._listings[index].offset = len(text) - len(spelling.decode(errors="replace"))
        self.replies[index].texts.append(text)
        return self._chunk(index, text, entries)

    def write(self, index: int, event: Output) -> Iterator[Frame]:
        if isinstance(event, PromptProgress):
            if self.shows_progress:
                yield self._chunk(index, "", []) | reports.progress(event)
        elif isinstance(event, PromptLogprobs):
            yield self._echo(index, list(event.logprobs))
        else:
            for text, entries in self.record(index, event):
                if isinstance(event, Finished) and self._echoes and event.end_token is not None:
                    # Harnesses score all entries but the last, which they take to be generated.
                    tokenizer = self.service.engine.tokenizer
                    entries = reports.probabilities(event.end_token, event.end_logprobs, tokenizer)
                if text or entries or isinstance(event, Finished):
                    yield self._chunk(index, text, entries)

    def closing(self) -> Iterator[Frame]:
        if self._shows_usage:
            yield self.envelope("text_completion", []) | self._totals()
        yield adapter.DONE

    def whole(self) -> Json:
        choices = [
            self._choice(index, "".join(reply.texts), self._listings[index].whole())
            for index, reply in enumerate(self.replies)
        ]
        return self.envelope("text_completion", choices) | self._totals()


class _Listing:
    """OpenAI's parallel lists, beside the `content` that llama-server sends in their place."""

    def __init__(self) -> None:
        self.offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._entries: list[Json] = []
        self._offsets: list[int] = []

    def add(self, entries: list[Json]) -> Json | None:
        """Return the lists for these entries alone."""
        for entry in entries:
            self._entries.append(entry)
            self._offsets.append(max(self.offset, 0))
            self.offset += len(self._utf8.decode(bytes(entry["bytes"])))
        return _listed(entries, self._offsets[len(self._offsets) - len(entries) :])

    def whole(self) -> Json | None:
        return _listed(self._entries, self._offsets)


def _listed(entries: list[Json], offsets: list[int]) -> Json | None:
    def likeliest(top: list[Json] | None) -> Json | None:
        return None if top is None else {it["token"]: it["logprob"] for it in reversed(top)}

    if not entries:
        return None
    return {
        "content": entries,
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry.get("logprob") for entry in entries],
        "top_logprobs": [likeliest(entry.get("top_logprobs")) for entry in entries],
        "text_offset": offsets,
    }
