"""Works out the constraint on one reply of a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from orlop.errors import UsageError
from orlop.text.formats import CallFormat
from orlop.text.grammar.calls import prefixed, reply_grammars
from orlop.text.grammar.compiler import Grammar, check_schema
from orlop.text.grammar.gbnf import gbnf_rules
from orlop.text.grammar.matcher import Thinking
from orlop.text.schemas import Schema
from orlop.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolChoice:
    schemas: Mapping[str, Schema]
    """The parameters of each tool that may be called."""
    required: bool = False
    parallel: bool = True
    forbidden: bool = False
    """Whether the prompt shows tools, though none may be called."""

    @classmethod
    def read(cls, tools: list[dict[str, Any]], choice: Any, parallel: bool) -> Self:
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        if isinstance(choice, Mapping):
            function = choice.get("function", choice)
            name = function.get("name") if isinstance(function, Mapping) else None
            if not isinstance(name, str) or name not in schemas:
                raise UsageError(
                    f"tool_choice names {name!r}, which is not a tool; add it to tools"
                )
            return cls({name: schemas[name]}, required=True, parallel=False)
        if choice not in (None, "auto", "none", "required", "any"):
            raise UsageError(
                f"tool_choice is {choice!r}; use auto, none, required or name a function"
            )
        if choice == "none":
            return cls({}, forbidden=bool(tools))
        required = choice in ("required", "any")
        if required and not schemas:
            raise UsageError("tool_choice requires a call, but there are no tools; pass some")
        return cls(schemas, required, parallel)


def reply_grammar(
    tokenizer: Tokenizer,
    format: CallFormat,
    choice: ToolChoice,
    thinking: Thinking | None,
    end_ids: frozenset[int],
    *,
    schema: Schema | None = None,
    gbnf: str | None = None,
    prefix: str = "",
) -> Grammar | None:
    """Return None if any reply will do. `prefix` comes before an answer that is not a call."""
    if thinking and choice.schemas and format.interrupts:
        thinking = replace(thinking, exit=format.trigger)
    larks: Iterable[str] = ()
    if schema is not None and gbnf:
        raise UsageError("there is both a JSON schema and a grammar; pass only one")
    if schema is not None:
        check_schema(schema)
    if choice.required or schema is not None:
        larks = reply_grammars(
            tokenizer,
            format,
            choice.schemas,
            parallel=choice.parallel,
            schema=None if choice.required else schema,
            prefix=prefix,
        )
    elif gbnf:
        larks = [prefixed(tokenizer, prefix, gbnf_rules(gbnf))]
    # The tools stay in the prompt when calls are forbidden, or the cache would be lost.
    trigger = tokenizer.encode_inside(format.trigger, special=True)
    banned = frozenset(trigger if choice.forbidden and len(trigger) == 1 else ())
    if larks or banned or (thinking and thinking.budget is not None):
        return Grammar(tokenizer, larks, thinking, end_ids=end_ids, banned=banned)
    return None
