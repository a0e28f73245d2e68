"""Who is let in, and what bad input gets."""

import copy
import gzip
import json

import pytest

from orlop.engine.status import SlotView
from orlop.server import body as limits
from orlop.server.config import Access
from served import CHAT
from server.scripted import HELLO, hosted

BODY = {"messages": HELLO}
KEY = {"x-api-key": "second"}


@pytest.fixture(scope="module")
def locked(loaded):
    access = Access(
        keys=("first", "second"),
        host_names=("box.example",),
        origins=("https://app.example",),
        prefix="/llm",
    )
    with hosted(loaded, access=access, slots=False) as site:
        yield site


def status(site, path, body=None, **options):
    answer = site.send(path, body, **options)
    answer.text()
    return answer.status


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, 200),
        ({"authorization": "Bearer anything"}, 200),
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "host.docker.internal:1"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "localhost.example"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "https://app.example", "content-type": "text/plain"}, 403),
        ({"sec-fetch-site": "same-origin"}, 200),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"content-encoding": "br"}, 415),
        ({"content-encoding": "gzip"}, 400),
        ({"content-length": str(limits.MAX_BYTES + 1)}, 413),
    ],
)
def test_headers_decide_before_any_work(site, headers, expected):
    assert status(site, CHAT, BODY, headers=headers) == expected
    assert len(site.engine.requests) == (expected == 200)


def test_oversized_headers_are_refused(site):
    assert status(site, "/health", headers={"x-padding": "x" * 66_000}) in (400, 431)


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("/llm/health", {}, 200),
        ("/llm/v1/models", {}, 401),
        ("/llm/status", {"accept": "text/html"}, 401),
        ("/llm/", {}, 401),
        ("/llm/v1/models", {"authorization": "Bearer firs"}, 401),
        ("/llm/v1/models", {"authorization": "Bearer first"}, 200),
        ("/llm/v1/models/", {"authorization": "Bearer wrong", **KEY}, 200),
        ("/llm/models", {"host": "BOX.example:1", **KEY}, 200),
        ("/v1/models", KEY, 404),
        ("/llm/slots", KEY, 501),
        ("/llm/metrics", KEY, 501),
    ],
)
def test_keys_and_the_prefix(locked, path, headers, expected):
    assert status(locked, path, headers=headers) == expected


def test_a_listed_origin_gets_cors_headers(locked):
    headers = {"origin": "https://app.example", "sec-fetch-site": "cross-site"}
    asking = {"access-control-request-headers": "x-api-key"}
    preflight = locked.send(f"/llm{CHAT}", method="OPTIONS", headers=headers | asking)
    assert preflight.headers["access-control-allow-headers"] == "x-api-key"
    answer = locked.send(f"/llm{CHAT}", BODY | {"stream": True}, headers=headers | KEY)
    for each, expected in ((preflight, 204), (answer, 200)):
        assert each.status == expected
        assert each.headers["access-control-allow-origin"] == "https://app.example"
        each.close()


def test_other_routes_get_json(site):
    assert status(site, "/api/hello", method="HEAD") == 404
    for path, body, code in [("/x", None, 404), (CHAT, None, 405), ("/v1/embeddings", {}, 501)]:
        assert site.send(path, body).json()["error"]["code"] == code
    assert status(site, "/slots/0?action=save", {"filename": "a"}) == 501


def test_a_compressed_body_is_measured_unpacked(site):
    headers, text = {"content-encoding": "gzip"}, json.dumps(BODY).encode()
    assert status(site, CHAT, gzip.compress(text), headers=headers) == 200
    padded = gzip.compress(text.ljust(limits.MAX_BYTES + 1), 1)
    answer = site.send("/v1/messages", padded, headers=headers)
    assert (answer.status, answer.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"seed": NaN}',
        b"[" * 100_000,
        b'{"a":' * 129 + b"1" + b"}" * 129,
    ],
    ids=lambda data: str(data[:12]),
)
def test_bad_json_is_400_in_each_shape(site, data):
    assert site.send("/tokenize", data).json()["error"]["code"] == 400
    answer = site.send("/v1/messages", data)
    assert (answer.status, answer.json()["type"]) == (400, "error")


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "forbidden"}]}, "Not that word"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": "9"}, "max_tokens"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"samplers": ["temperature", "luck"]}, "samplers"),
        (CHAT, {"adaptive_target": 0.5}, "adaptive_target"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"grammar": "root ::= missing"}, "grammar"),
        (CHAT, {"tool_choice": {"function": {"name": "absent"}}}, "absent"),
        ("/v1/completions", {"best_of": 2}, "best_of"),
        ("/completion", {"echo": True}, "echo"),
        ("/v1/completions", {"prompt": ""}, "empty"),
        ("/completion", {"n_probs": 101}, "n_probs"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
        ("/slots/x?action=erase", {}, "slot"),
    ],
)
def test_a_refusal_names_its_cause(site, path, fields, cause):
    answer = site.send(path, {**BODY, "prompt": "a", "input": "a", "stream": True, **fields})
    assert answer.status == 400
    assert cause in answer.json()["error"]["message"]
    assert not site.engine.requests


def test_a_prompt_of_megabytes_is_an_overflow_without_being_counted(site):
    messages = [{"role": "user", "content": "word " * 1_000_000}]
    answer = site.send("/v1/messages", {"messages": messages})
    assert answer.json()["error"]["message"] == "prompt is too long: 1250000 tokens > 1792 maximum"


def variants(value):
    """Copies of a body, each with one value somewhere inside replaced by a wrong one."""
    yield from (None, -1.5, 10**400, "\ud800", [7], {})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for variant in variants(value[key]):
                changed = copy.copy(value)
                changed[key] = variant
                yield changed


SCHEMA = {"type": "object", "properties": {"a": {}}}
CALL = {"name": "f", "arguments": "{}"}
SAMPLES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        "tools": [{"function": {"name": "f", "description": "d", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "/v1/messages": {
        "system": "s",
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "b"}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    },
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "content": [{"text": "a"}]},
            {"type": "function_call", **CALL},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "temperature": 1,
    },
    "/completion": {"prompt": ["a", 1], "logit_bias": [[1, False]], "stop": ["a"], "seed": 1},
}


@pytest.mark.parametrize("path", SAMPLES)
def test_no_wrong_value_causes_a_5xx(site, path):
    assert status(site, path, SAMPLES[path]) == 200
    for body in variants(SAMPLES[path]):
        assert status(site, path, json.dumps(body).encode()) in (200, 400), body


def test_another_keys_slot_shows_that_it_is_busy_and_nothing_else(site, monkeypatch):
    theirs = SlotView(0, "decode", 90, "another key", request=7, prompt_tokens=80)
    monkeypatch.setattr(site.engine, "slots", lambda: [theirs], raising=False)
    (shown,) = site.call("/slots")
    assert (shown["is_processing"], shown["n_past"]) == (True, 0)
    assert status(site, "/slots?fail_on_no_slot=1") == 503
