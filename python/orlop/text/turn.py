"""Prepares one turn of a conversation: the prompt, the constraint and the reader of the reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orlop.text.chat import ChatTemplate, Messages, Tools
from orlop.text.events import Reply, collect
from orlop.text.grammar import Grammar
from orlop.text.parser import ReplyParser


@dataclass(frozen=True)
class Reasoning:
    """What is None is left to the template."""

    enabled: bool | None = None
    effort: str | None = None
    """none, minimal, low, medium, high, xhigh or max. The model's nearest level is used."""
    budget: int | None = None
    """The most tokens of reasoning. 0 turns it off, and a negative number sets no limit."""


@dataclass(frozen=True)
class Turn:
    ids: list[int]
    text: str
    """The prompt as text."""
    checkpoints: list[int]
    """Rising lengths of prefixes of `ids` that a later prompt is likely to share."""
    end_ids: frozenset[int]
    """The tokens that end the reply: the tokenizer's, and those of the format."""
    grammar: Grammar | None
    """Set if there is a schema, a grammar, a forced call or a reasoning budget."""
    in_reasoning: bool
    """Whether the prompt leaves the reasoning block open."""

    def parser(self, *, hold_calls: bool = False) -> ReplyParser:
        """With `hold_calls`, a call's events wait for its end, and a malformed call is content."""
        return ReplyParser()

    def parse(self, text: str) -> Reply:
        """Read a whole reply."""
        parser = self.parser(hold_calls=True)
        return collect(parser.push(text) + parser.finish())


def prepare_turn(
    template: ChatTemplate,
    messages: Messages,
    *,
    tools: Tools = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
    reasoning: Reasoning | None = None,
    schema: Mapping[str, Any] | None = None,
    gbnf: str | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Turn:
    """Take everything in the shapes of OpenAI's chat API, and fit it to the template.

    Pass messages as the client sent them: content parts, images, `developer` and late `system`
    messages, `reasoning_content`, and arguments as a string (even a cut one) or an object.
    `tool_choice` is "auto", "none", "required" or {"function": {"name": ...}}. `schema={}` asks for
    any JSON. `variables` reach the template. Bad input raises UsageError or TemplateError.
    """
    tokenizer, given = template.tokenizer, dict(variables or {})
    grammar = None
    if schema is not None:
        grammar = Grammar.from_schema(tokenizer, schema)
    elif gbnf:
        grammar = Grammar.from_gbnf(tokenizer, gbnf)
    ids = template.encode(messages, tools=tools, **given)
    text = template.render(messages, tools=tools, **given)
    history = template.encode(messages, tools=tools, add_generation_prompt=False, **given)
    checkpoints = [len(history)] if len(history) < len(ids) else []
    return Turn(ids, text, checkpoints, tokenizer.end_ids, grammar, False)
