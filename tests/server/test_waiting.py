"""Keep-alives, disconnects and failures, while a scripted model keeps its client waiting."""

import itertools
import json
import socket

import pytest

from orlop.engine.request import Failed, QueueFullError, Token
from orlop.errors import DeviceError
from orlop.server import connections
from orlop.server.protocols import messages
from served import CHAT, LOOPBACK
from server.scripted import HELLO, hosted, wait_until

BODY = {"messages": HELLO, "input": "Hello", "prompt": "Hello"}
STREAM = BODY | {"stream": True}
PATHS = (CHAT, "/v1/completions", "/v1/messages", "/v1/responses", "/completion")


@pytest.mark.parametrize(
    ("path", "opening", "keep_alive"),
    [
        (CHAT, '"role":"assistant"', ":"),
        ("/completion", ":", ":"),
        ("/v1/messages", "message_start", '{"type":"ping"}'),
        ("/v1/responses", "response.created", "response.in_progress"),
    ],
)
def test_a_queued_request_is_opened_and_kept_alive(site, path, opening, keep_alive):
    site.engine.says(None)
    lines = (line for line in site.send(path, STREAM).lines() if not line.startswith("event"))
    assert opening in next(lines)
    for line in itertools.islice(lines, 3):
        assert line == keep_alive or (keep_alive != ":" and keep_alive in line)
    site.engine.answer("Z")
    assert any('"Z"' in line for line in lines)


def test_claude_code_gets_empty_deltas_when_pings_are_not_enough(site, monkeypatch):
    monkeypatch.setattr(messages, "PINGS_SUFFICE_S", 0)
    site.engine.says(None)
    events = site.send("/v1/messages", STREAM).events()
    _, start, first, second = itertools.islice(events, 4)
    assert start["content_block"] == {"type": "text", "text": ""}
    assert first["delta"] == second["delta"] == {"type": "text_delta", "text": ""}
    site.engine.answer("Z")
    assert "content_block_start" not in [event["type"] for event in events]


@pytest.mark.parametrize("body", [BODY, STREAM])
@pytest.mark.parametrize("path", PATHS)
def test_a_client_that_leaves_cancels_its_work(site, path, body):
    site.engine.says(None)
    connection = site.begin(path, body)
    wait_until(lambda: site.engine.requests)
    assert not site.engine.cancelled
    connection.close()
    wait_until(lambda: site.engine.cancelled and not site.site.relay.exchanges)


def test_a_client_that_stops_reading_stalls_nobody_and_is_dropped(loaded):
    with hosted(loaded, timeout_s=0.5) as site:
        site.engine.says(None)
        stalled = site.begin("/completion", STREAM)
        wait_until(lambda: site.engine.requests)
        site.engine.says("Hi")
        while site.engine.requests[0] not in site.engine.cancelled:
            site.engine.listeners[0](Token(0, "x" * 1_000_000))
            assert site.call("/completion", {"prompt": "Other"})["content"] == "Hi"
        stalled.close()


@pytest.mark.parametrize(
    ("path", "read", "expected"),
    [
        (CHAT, lambda event: event["error"]["type"], "server_error"),
        (
            "/v1/messages",
            lambda event: (event["type"], event["error"]["type"]),
            ("error", "api_error"),
        ),
        ("/v1/responses", lambda event: event["response"]["error"]["code"], "server_error"),
    ],
)
def test_a_failure_ends_a_stream_in_its_protocols_shape(site, path, read, expected):
    site.engine.says(None)
    answer = site.send(path, STREAM)
    site.engine.listeners[0](Failed(DeviceError("a worker died; restart")))
    *_, last = answer.events()
    assert read(last) == expected
    assert "a worker died" in json.dumps(last)


def test_an_engine_that_hangs_fails_its_requests_and_stops_the_server(loaded):
    with hosted(loaded) as site:
        site.engine.says(None)
        answer = site.send(CHAT, STREAM)
        site.engine.problem = "a step has hung; restart"
        *_, last = answer.events()
        assert last["error"]["message"] == "a step has hung; restart"
        site.thread.join()
        assert isinstance(site.server.failure, DeviceError)


@pytest.mark.parametrize("path", PATHS)
def test_a_full_queue_asks_for_a_retry(site, path):
    site.engine.refusal = QueueFullError("the queue is full; try again")
    answer = site.send(path, STREAM)
    assert (answer.status, answer.headers["retry-after"]) == (503, "2")
    assert "queue is full" in answer.json()["error"]["message"]


def test_routes_say_that_the_model_is_loading(site, monkeypatch):
    monkeypatch.setattr(site.site.host, "service", None)
    for answer in (site.send("/health"), site.send("/v1/health"), site.send(CHAT, BODY)):
        assert (answer.status, answer.json()["error"]["message"]) == (503, "Loading model")


def test_only_unfinished_headers_time_out(site, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_DUE_S", 0.5)
    site.engine.says(None)
    waiting = site.send(CHAT, STREAM)
    with socket.create_connection((LOOPBACK, site.port), 60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        assert connection.recv(1) == b""
    site.engine.answer("Z")
    assert '"Z"' in waiting.text()
