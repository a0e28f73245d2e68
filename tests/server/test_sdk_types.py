"""Walks the SDKs' request types: whatever can be sent changes what the model gets, or is refused.

When a new release of an SDK adds a field, this fails until the field is obeyed, refused, or
listed here as one that cannot change the answer.
"""

import json
import re
from dataclasses import replace
from functools import cache
from typing import Literal, Required, get_args, get_origin

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import (
    get_type_hints,
    is_typeddict,
)

from orlop.errors import UsageError
from orlop.server import service as service_module
from orlop.server.fields import Fields
from orlop.server.protocols.chat import Chat
from orlop.server.protocols.completions import Completions
from orlop.server.protocols.messages import Messages
from orlop.server.protocols.responses import Responses
from server.scripted import HELLO

HARMLESS = {
    "chooses a model, or the account and the machines that run it": """
        model fallbacks fallback_credit_token billing_policy inference_geo service_tier speed user
        safety_identifier access_programs storage_routing server_timeout_minutes betas""",
    "only makes the answer come sooner": """
        cache_control prompt_cache_.* prediction eager_input_streaming""",
    "only labels something": r"""
        metadata diagnostics id \w+_id signature status phase caller async toolset_name
        annotations citations format\.name json_schema\.name messages\.(assistant|function)\.name
        function_call_output\.name(space)? tool_search_(call|output)\.execution
        output_text\.logprobs""",
    "only shapes the reply around the text": r"""
        stream stream_options include store thread resumption background_options
        reasoning\.(generate_)?summary display block_binding""",
    "shortens a history that would overflow, which gets its own error": r"""
        context_management truncation image\.context_compression ^image""",
    "limits a provider's tools": r"""
        max_tool_calls (reference|remove)\.mcp mcp_tool_reference\.server_name""",
    "defers a tool that is shown in its place anyway": r"""
        (tool_search_output|additional_tools|definition)\..*defer_loading""",
    "is another provider's sealed reasoning": r"redacted_thinking encrypted_content",
}
IS_HARMLESS = re.compile(
    "|".join(rf"(^|\.){name}($|\.)" for names in HARMLESS.values() for name in names.split())
)
IS_A_NOTE = re.compile(r'was left out|not available|\[\{"type"')
TURN = [{"role": "assistant", "content": "Hi"}, *HELLO]
FUNCTION, SPARE = {"name": "word", "description": "The first"}, {"name": "spare"}
CHAT = {"messages": HELLO, "tools": [{"function": SPARE}, {"function": FUNCTION}]}
MESSAGES = {"messages": HELLO, "tools": [SPARE, FUNCTION]}
RESPONSES = {
    "text": {"format": {"type": "json_object"}},
    "input": [*HELLO, {"type": "reasoning", "content": "Hm"}, *TURN],
    "tools": [SPARE, FUNCTION, {"type": "namespace", "name": "word", "tools": [SPARE]}],
}
TEXTS = {"name": ["word", "spare"], "arguments": ['{"a": 1}', '{"a": 2}']}
SCHEMAS = [{"type": "object", "title": title} for title in ("one", "another")]
PROTOCOLS = {
    "chat": (Chat, chat_create_params.CompletionCreateParamsStreaming, CHAT),
    "completions": (
        Completions,
        completion_create_params.CompletionCreateParamsStreaming,
        {"prompt": "Hello"},
    ),
    "responses": (Responses, response_create_params.ResponseCreateParamsStreaming, RESPONSES),
    "messages": (Messages, message_create_params.MessageCreateParamsStreaming, MESSAGES),
    "beta": (Messages, beta_message_create_params.MessageCreateParamsStreaming, MESSAGES),
}


def members(hint):
    """A type's alternatives, with `Required`, `Annotated` and unions undone."""
    origin, arguments = get_origin(hint), get_args(hint)
    name = getattr(origin, "__name__", "")
    if name in ("Required", "NotRequired", "Annotated"):
        return members(arguments[0])
    if name in ("Union", "UnionType"):
        return [member for argument in arguments for member in members(argument)]
    return [] if hint is type(None) else [hint]


def keys_of(kind):
    hints = get_type_hints(kind, include_extras=True)
    return {
        key: (hint, key in kind.__required_keys__ or get_origin(hint) is Required)
        for key, hint in hints.items()
    }


def is_list(kind):
    return len(get_args(kind)) == 1 and get_origin(kind) is not Literal


def samples(kind, key=""):
    """Some values of a type that is no union. An object has its type, content and required keys."""
    if is_typeddict(kind):
        keys = keys_of(kind).items()
        needed = [(key, hint) for key, (hint, must) in keys if must or key in ("type", "content")]
        return [{key: all_samples(hint, key)[0] for key, hint in needed}]
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if key == "summary":
        return [[]]
    if is_list(kind):
        return [[value] for value in all_samples(get_args(kind)[0], key)]
    if kind is str:
        return TEXTS.get(key, [f"one {key}", f"another {key}"])
    plain = {bool: [True, False], int: [2, 3], float: [0.5, 0.25]}
    return plain.get(kind, [FUNCTION, SPARE] if key == "tools" else SCHEMAS)


def all_samples(hint, key=""):
    return [value for kind in members(hint) for value in samples(kind, key)]


class Walk:
    def __init__(self, outcome):
        self.outcome, self.ignored, self.visited = outcome, set(), 0

    def compare(self, path, bodies):
        self.visited += 1
        first = self.outcome(bodies[0])
        if first is not None and all(self.outcome(body) == first for body in bodies[1:]):
            self.ignored.add(path)

    def keys(self, kind, base, place, path):
        """`place` puts a value of `kind` into a whole body."""
        for key, (hint, _) in keys_of(kind).items():
            here, given = f"{path}.{key}".lstrip("."), base.get(key)
            if key in ("type", "role") or IS_HARMLESS.search(here):
                continue

            def put(value, key=key, given=given, here=here):
                if not path and isinstance(value, list) and isinstance(given, list):
                    value = [given[0], *value] if key == "tools" else [*given, *value, *TURN]
                elif here == "messages.assistant.content" and isinstance(value, list):
                    value = [*value, {"type": "text", "text": "So"}]
                return place({**base, key: value})

            # An object that is required or empty says nothing by itself, and is judged by its keys.
            if values := [it for it in all_samples(hint, key) if it not in (given, {})]:
                self.compare(here, [place(base), *map(put, values)])
            self.inside(hint, put, here)

    def inside(self, hint, place, path, without=None):
        for kind in members(hint):
            if is_list(kind):
                self.inside(get_args(kind)[0], lambda item: place([item]), path, place([]))
            elif is_typeddict(kind):
                (sample,) = samples(kind)
                here = ".".join(filter(None, (path, sample.get("type") or sample.get("role"))))
                if IS_HARMLESS.search(here) or here.count(".") > 7:
                    continue
                if without and sample.keys() - {"type", "role"}:
                    self.compare(here, [place(sample), without])
                outcome = self.outcome(place(sample))
                # What is refused, or replaced by a note, is so with all that it holds.
                if outcome is not None and not IS_A_NOTE.search(outcome[0]):
                    self.keys(kind, sample, place, here)


@pytest.fixture
def outcome_of(site, monkeypatch):
    """All that a body means to the model, or None if it is refused."""
    prepare, options = service_module.prepare_turn, {}

    def spy(template, messages, *, tools, check_length, **rest):
        options.update(rest, strict_tools=[tool["function"].get("strict") for tool in tools])
        return prepare(template, messages, tools=tools, **rest)

    def outcome(protocol, body):
        options.clear()
        try:
            adapter = protocol(site.site.host.service, Fields(body))
        except UsageError:
            return None
        requests = [replace(it, grammar=None, turn=None) for it in adapter.requests]
        echoed = [frame["choices"] for frame in adapter.opening() if "choices" in frame]
        return site.engine.detokenize(requests[0].prompt), requests, dict(options), echoed

    monkeypatch.setattr(service_module, "prepare_turn", spy)
    return outcome


@pytest.mark.parametrize("name", PROTOCOLS)
def test_nothing_is_dropped_in_silence(outcome_of, name):
    protocol, kind, base = PROTOCOLS[name]
    assert outcome_of(protocol, base) is not None
    read = cache(lambda text: outcome_of(protocol, json.loads(text)))
    walk = Walk(lambda body: read(json.dumps(body)))
    walk.keys(kind, base, lambda body: body, "")
    assert walk.visited >= (10 if name == "completions" else 50)
    assert not walk.ignored, "\n".join(sorted(walk.ignored))
