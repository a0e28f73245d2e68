"""Prepares one turn of a conversation: the prompt, the constraint and the reader of the reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from orlop.errors import TemplateError
from orlop.text.chat import ChatTemplate, Messages, Tools
from orlop.text.dialect import EFFORTS, Dialect, Message, dialect_of
from orlop.text.events import Reply, collect
from orlop.text.formats import ReasoningFormat
from orlop.text.grammar import Grammar, Thinking, ToolChoice, reply_grammar
from orlop.text.history import describe_tools, fit_history
from orlop.text.masking import map_strings
from orlop.text.messages import plain_messages, plain_tools
from orlop.text.parser import ReplyParser
from orlop.text.schemas import check_data

_RESERVED = ("self", "messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


@dataclass(frozen=True)
class Reasoning:
    """What is None is left to the template's variables. Reasoning is on unless turned off."""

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
    """Set if there is a schema, a grammar, a forced or forbidden call, or a reasoning budget."""
    in_reasoning: bool
    """Whether the prompt leaves the reasoning block open."""
    _parser: Callable[..., ReplyParser] = field(repr=False, compare=False)

    def parser(self, *, hold_calls: bool = False) -> ReplyParser:
        """With `hold_calls`, a call's events wait for its end, and a malformed call is content."""
        return self._parser(hold_calls=hold_calls)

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
    check_length: Callable[[int], None] | None = None,
) -> Turn:
    """Take everything in the shapes of OpenAI's chat API, and fit it to the template.

    Pass messages as the client sent them: content parts, images, `developer` and late `system`
    messages, `reasoning_content`, and arguments as a string (even a cut one) or an object.
    `tool_choice` is "auto", "none", "required" or {"function": {"name": ...}}. `schema={}` asks for
    any JSON. `variables` reach the template. A last message from the assistant is continued.
    `check_length` gets the prompt's count of characters, and may raise to spare the tokenizer.
    Bad input raises UsageError or TemplateError.
    """
    tokenizer, dialect, reasoning = (
        template.tokenizer,
        dialect_of(template),
        reasoning or Reasoning(),
    )
    history, offered = plain_messages(messages), plain_tools(tools)
    choice = ToolChoice.read(offered, tool_choice, parallel_tool_calls)
    if gbnf and not choice.required:
        choice = ToolChoice({}, forbidden=bool(offered))
    settings = _variables(dialect, reasoning, variables or {})
    thinks, format = bool(settings["enable_thinking"]), dialect.reasoning

    mask = template.mask((history, offered, settings))
    history, hidden_tools = map_strings((history, offered), mask.hide)
    last = history[-1]
    continued = last["role"] == "assistant" and "tool_calls" not in last
    begun = history.pop()["content"] if continued else ""
    text = _render(template, dialect, history, hidden_tools, settings)
    state = _reasoning_state(text, format)
    if format and state == "open" and (begun or not thinks):
        text, state = text.rstrip() + format.close, "closed"
    answer_prefix = format.answer if format and not begun else ""
    if begun:
        text, state = text + (format.answer if format else "") + begun, "closed"
    if check_length:
        check_length(len(text))
    ids = template.encode_masked(text, mask)

    budget = reasoning.budget if (reasoning.budget or 0) > 0 else None
    if not thinks and not dialect.thinking_switch:
        budget = 0
    thinking = Thinking(format, state == "open", budget) if format and state != "closed" else None
    stops = (tokenizer.controls.get(stop) for stop in dialect.calls.stops)
    end_ids = tokenizer.end_ids | {id for id in stops if id is not None}
    grammar = reply_grammar(
        tokenizer,
        dialect.calls,
        choice,
        thinking,
        end_ids,
        schema=schema,
        gbnf=gbnf,
        prefix=answer_prefix,
    )

    parser = partial(
        ReplyParser,
        dialect.calls,
        choice.schemas,
        format,
        in_reasoning=state == "open",
        continued=bool(begun),
        one_call=not parallel_tool_calls,
    )
    checkpoints = _message_starts(ids, dialect)
    return Turn(ids, mask.reveal(text), checkpoints, end_ids, grammar, state == "open", parser)


def _variables(dialect: Dialect, reasoning: Reasoning, given: Mapping[str, Any]) -> dict[str, Any]:
    check_data(dict(given), "a template variable")
    variables = {key: value for key, value in given.items() if key not in _RESERVED}
    effort = reasoning.effort or variables.get("reasoning_effort")
    enabled = False if effort == "none" or reasoning.budget == 0 else reasoning.enabled
    if enabled is not None:
        variables["enable_thinking"] = variables["thinking"] = enabled
    variables.setdefault("enable_thinking", variables.get("thinking", True))
    if not variables["enable_thinking"] and not dialect.thinking_switch:
        effort = EFFORTS[0]
    if effort in EFFORTS and dialect.efforts:
        wanted = EFFORTS.index(effort)
        nearest = min(dialect.efforts, key=lambda level: abs(EFFORTS.index(level) - wanted))
        variables["reasoning_effort"] = nearest
    return variables


def _render(
    template: ChatTemplate,
    dialect: Dialect,
    history: list[Message],
    tools: list[dict[str, Any]],
    variables: dict[str, Any],
) -> str:
    if not tools or dialect.lists_tools:
        try:
            return template.render(fit_history(history, dialect), tools=tools, **variables)
        except TemplateError:
            # Templates that walk a schema fail on shapes that they did not expect.
            if not tools:
                raise
    described = fit_history(history, dialect, describe_tools(tools, dialect.calls))
    return template.render(described, **variables)


def _reasoning_state(prompt: str, format: ReasoningFormat | None) -> str:
    """Return "open", "closed", or "" if the model is left to decide."""
    end = prompt.rstrip()
    if format and end.endswith(format.open):
        return "open"
    return "closed" if format and end.endswith(format.close) else ""


def _message_starts(ids: list[int], dialect: Dialect) -> list[int]:
    tokens = np.array(ids)
    starts: set[int] = set()
    for opener in dialect.openers:
        candidates = np.flatnonzero(tokens == opener[0]).tolist()
        starts.update(at for at in candidates if tuple(ids[at : at + len(opener)]) == opener)
    return sorted(starts - {0, 1})
