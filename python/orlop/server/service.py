"""The loaded model as the protocols see it: a conversation or a prompt in, a request out."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from ..engine import Engine
from ..engine.request import PromptTooLongError, Request
from ..errors import TemplateError, UsageError
from ..text.grammar import Grammar
from ..text.turn import Reasoning, Turn, prepare_turn
from . import generation
from .fields import Fields
from .settings import Settings

log = logging.getLogger("orlop")

REPLY_ROOM_TOKENS = 256
ALWAYS_COUNTED_CHARACTERS = 1 << 21
HOPELESS_CHARACTERS_PER_TOKEN = 32
TYPICAL_CHARACTERS_PER_TOKEN = 4
CONSTRAINTS = ("grammar", "json_schema")


@dataclass
class Conversation:
    """What each chat protocol is translated to: the shapes of OpenAI's chat API."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = field(default_factory=Reasoning)
    schema: Mapping[str, Any] | None = None


@lru_cache(maxsize=64)
def note_dropped_tool(kind: str) -> None:
    """Says it once, since a client sends its tools on every turn."""
    log.warning(f"A tool of type {kind!r} was dropped: orlop runs no tools itself.")


class Service:
    def __init__(self, engine: Engine, settings: Settings, trained_context: int) -> None:
        self.engine = engine
        self.settings = settings
        self.trained_context = trained_context
        self.started = int(time.time())
        self.name = settings.aliases[0] if settings.aliases else engine.file.paths[0].name

    def check_defaults(self) -> None:
        """Some flags can only be checked against the vocabulary. This also warms the template."""
        self.raw_request(Fields({}), [0])
        self.turn(Fields({}), Conversation([{"role": "user", "content": "Hello"}]))

    def turn(
        self,
        body: Fields,
        conversation: Conversation,
        check_length: Callable[[int], None] | None = None,
    ) -> Turn:
        try:
            template = self.engine.template
        except TemplateError as error:
            cause = str(error).rpartition(";")[0]
            raise TemplateError(f"{cause}; use /v1/completions or --chat-template-file") from None
        fields = self.with_defaults(body)
        schema, gbnf = self._constraint(body, conversation.schema)
        variables = {
            **self.settings.defaults.get("chat_template_kwargs", {}),
            **body.get("chat_template_kwargs", dict, {}),
        }
        return prepare_turn(
            template,
            conversation.messages,
            tools=conversation.tools,
            tool_choice=conversation.tool_choice,
            parallel_tool_calls=conversation.parallel_tool_calls,
            reasoning=self._reasoning(fields, body, conversation.reasoning),
            schema=schema,
            gbnf=gbnf,
            variables=variables,
            check_length=check_length,
        )

    def turn_request(self, body: Fields, conversation: Conversation) -> tuple[Request, Turn]:
        request = self._request(body)
        texts = (message.get("content") for message in conversation.messages)
        characters = sum(len(text) for text in texts if isinstance(text, str))
        self._refuse_hopeless(request, characters, len(conversation.messages))
        # Only the template knows which of the tools, calls and reasoning reach the prompt.
        turn = self.turn(body, conversation, partial(self._refuse_hopeless, request))
        request = replace(
            request,
            prompt=turn.ids,
            stop_ids=turn.end_ids,
            checkpoints=turn.checkpoints,
            grammar=turn.grammar.matcher() if turn.grammar else None,
        )
        return request, turn

    def raw_request(self, body: Fields, prompt: Sequence[Any]) -> Request:
        """`prompt` mixes text and ids. One that starts with text gets the start token."""
        request, tokenizer = self._request(body), self.engine.tokenizer
        lengths = [len(item) for item in prompt if isinstance(item, str)]
        self._refuse_hopeless(request, sum(lengths), len(prompt) - len(lengths))
        ids = list(generation.token_ids(list(prompt), tokenizer))
        if prompt and isinstance(prompt[0], str):
            ids = self.with_start_token(ids)
        if not ids:
            raise UsageError("the prompt is empty; send at least one token")
        if len(ids) > self.engine.context:
            # The engine would say so only after a request's other prompts had been counted.
            raise self._too_long(request, len(ids))
        schema, gbnf = self._constraint(body, generation.schema(body.child("response_format")))
        grammar = None
        if schema is not None:
            grammar = Grammar.from_schema(tokenizer, schema)
        elif gbnf:
            grammar = Grammar.from_gbnf(tokenizer, gbnf)
        return replace(request, prompt=ids, grammar=grammar.matcher() if grammar else None)

    def with_start_token(self, ids: list[int]) -> list[int]:
        first = self.engine.tokenizer.bos_id
        wanted = self.engine.tokenizer.add_bos and ids[:1] != [first]
        return [first, *ids] if wanted and first is not None else ids

    def with_defaults(self, body: Fields) -> Fields:
        return Fields({**self.settings.defaults, **body.values})

    def _request(self, body: Fields) -> Request:
        generation.refuse_unimplemented(body)
        fields = self.with_defaults(body)
        slot = fields.get("id_slot", int, -1)
        return Request(
            prompt=(),
            max_tokens=generation.max_tokens(fields),
            sampling=generation.sampling(fields),
            stop=generation.stops(fields),
            logit_bias=generation.logit_bias(fields, self.engine.tokenizer),
            ignore_eos=fields.get("ignore_eos", bool, False),
            reuse=fields.get("cache_prompt", bool, True),
            slot=None if slot < 0 else slot,
            reply_room=REPLY_ROOM_TOKENS,
        )

    def _constraint(
        self, body: Fields, schema: Mapping[str, Any] | None
    ) -> tuple[Mapping[str, Any] | None, str | None]:
        """A request's own constraint, of either kind, replaces the command line's."""
        own = schema is not None or any(body.raw(name) not in (None, "") for name in CONSTRAINTS)
        fields = body if own else Fields(self.settings.defaults)
        schema = fields.get("json_schema", dict) if schema is None else schema
        gbnf = fields.get("grammar", str) or None
        if schema is not None and gbnf:
            raise UsageError("there is both a grammar and a JSON schema; give one of them")
        return schema, gbnf

    def _reasoning(self, fields: Fields, body: Fields, asked: Reasoning) -> Reasoning:
        enabled, effort, budget = asked.enabled, asked.effort, asked.budget
        if enabled is None:
            enabled = body.child("chat_template_kwargs").get("enable_thinking", bool)
        if enabled is None and effort is None:
            enabled = self.settings.defaults.get("enable_thinking")
        if budget is None:
            budget = fields.get(fields.first("thinking_budget_tokens", "reasoning_budget"), int)
        return Reasoning(enabled, effort or fields.get("reasoning_effort", str), budget)

    def _refuse_hopeless(self, request: Request, characters: int, tokens: int = 0) -> None:
        """Counting tens of megabytes would take many seconds, so their length is estimated."""
        context = self.engine.context
        limit = max(ALWAYS_COUNTED_CHARACTERS, context * HOPELESS_CHARACTERS_PER_TOKEN)
        if characters + tokens * HOPELESS_CHARACTERS_PER_TOKEN > limit:
            raise self._too_long(request, max(characters // TYPICAL_CHARACTERS_PER_TOKEN, tokens))

    def _too_long(self, request: Request, tokens: int) -> PromptTooLongError:
        context = self.engine.context
        limit = request.longest_prompt(context)
        return PromptTooLongError(
            "the prompt is longer than the context; shorten it", tokens, limit, context
        )
