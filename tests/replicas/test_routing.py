"""Which requests share a replica, and how the application reads its arguments. It needs no Ray."""

import json
import sys
from types import SimpleNamespace

import pytest

from orlop import replicas
from orlop.errors import UsageError
from orlop.replicas.affinity import conversation

LATER = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Go on"}]


def name(body, path="/v1/chat/completions", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return conversation("POST", path, headers, data)


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def marked(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


TURNS = {
    "chat, with the time in its system prompt": lambda topic: [
        {"messages": [system("It is noon."), user(topic)]},
        {"messages": [system("It is one."), user(topic), *LATER]},
    ],
    "messages, whose cache mark moves": lambda topic: [
        {"system": "Be brief.", "messages": [user(marked(topic))]},
        {"system": "Be brief.", "messages": [user(topic), *LATER]},
    ],
    "responses": lambda topic: [
        {"input": topic},
        {"input": [user([{"type": "input_text", "text": topic}]), {"type": "function_call"}]},
    ],
    "a cache key, which outlasts compaction": lambda topic: [
        {"prompt_cache_key": topic, "input": "Begin"},
        {"prompt_cache_key": topic, "input": "A summary"},
    ],
    "raw text": lambda topic: [{"prompt": topic * 1024}, {"prompt": [topic * 1024 + "and on"]}],
    "token ids": lambda topic: [{"prompt": [len(topic)] * 256}, {"prompt": [[len(topic)] * 300]}],
}


@pytest.mark.parametrize("kind", TURNS)
def test_the_turns_of_a_conversation_share_a_name_that_others_lack(kind):
    one, other = ({name(turn) for turn in TURNS[kind](topic)} for topic in ("Salt", "Pepper"))
    assert (len(one), len(other), len(one | other | {""})) == (1, 1, 3)


def test_a_session_header_decides_for_every_route():
    session = {"x-session-id": "mine"}
    found = name({"messages": [user("Salt")]}, **session)
    assert found == name(b"{", **session) == conversation("GET", "/slots", session, b"")
    assert found != name({"messages": [user("Salt")]}, **{"x-session-id": "yours"})


def test_views_and_slots_stay_with_one_replica():
    assert conversation("GET", "/metrics", {}, b"") == name({}, "/slots/0") != ""


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", {}, {"messages": 3}, {"messages": [user(3)]}, {"prompt": {}}],
)
def test_any_replica_may_refuse_a_bad_request(body):
    assert name(body) == ""


def test_a_name_does_not_quote_the_prompt():
    assert int(name({"messages": [user("A secret \ud800")]}), 16)


def test_the_command_line_reaches_the_deployment(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "orlop.replicas.deployments", SimpleNamespace(bind=lambda *a: a)
    )
    line = "'my model.gguf' -t 6 --api-key secret -a big --temp 0.1"
    settings, _, count, resources = replicas.app({"serve": line, "replicas": "3"})
    assert (settings.access.keys, settings.aliases) == (("secret",), ("big",))
    assert settings.defaults["temperature"] == 0.1
    assert (count, resources) == (3, {"num_gpus": 1, "num_cpus": 6})


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "no model is named"),
        ({"serve": "m.gguf", "replica": 2}, "replica is no argument"),
        ({"serve": "m.gguf", "replicas": 0}, "1 or more"),
        ({"serve": "m.gguf", "gpus": 0.5}, "whole number"),
        ({"serve": "m.gguf --port 9000"}, "Ray decides --port"),
        ({"serve": "m.gguf --context-shift"}, "--context-shift"),
        ({"serve": "m.gguf -c many"}, "orlop serve --help"),
        ({"serve": "'m.gguf"}, "quotation"),
        ({"serve": "m.gguf"}, "extra `ray`"),
    ],
)
def test_refusals(args, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "orlop.replicas.deployments", None)
    with pytest.raises(UsageError, match=words):
        replicas.app(args)
