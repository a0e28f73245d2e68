"""Two replicas of a small synthetic model, on a local Ray cluster."""

import gzip
import http.client
import json
import socket
from importlib.util import find_spec
from itertools import count

import pytest

from planner.samples import DENSE, rig_file, tiny
from replicas.cluster import cluster
from served import CHAT, Client
from server.scripted import wait_until

# Each of Ray's replicas opens a port on every interface, and no setting prevents it.
ONLY_LOOPBACK = [name for _, name in socket.if_nameindex()] == ["lo"]
pytestmark = pytest.mark.skipif(
    not (find_spec("ray") and ONLY_LOOPBACK), reason="needs Ray; run scripts/test-replicas"
)

KEY = {"authorization": "Bearer secret"}
FRIEND = "https://friend.example"
SHORT = {"temperature": 0, "ignore_eos": True, "max_tokens": 4, "max_output_tokens": 4}
ENDLESS = {"prompt": "Once", "ignore_eos": True, "max_tokens": 30_000}
topics = count()


class Replicas(Client):
    def ask(self, path, body=None, **headers):
        return self.send(f"/api{path}", body, headers=KEY | headers)

    def slots(self, session):
        return self.ask("/slots", **{"x-session-id": session}).json()

    def busy(self, session):
        return any(slot["is_processing"] for slot in self.slots(session))


@pytest.fixture(scope="module")
def replicas():
    line = f"{tiny(DENSE)} --emulate {rig_file()} -t 1 -c 32768 --rope-scale 8 -np 8"
    line += f" --api-key secret,other --cors-origins {FRIEND} --api-prefix /api"
    with cluster(serve=line, replicas=2, gpus=0) as (port, kill):
        client = Replicas(port)
        client.kill = kill
        yield client


class Conversation:
    def __init__(self, client, path=CHAT):
        self.client, self.path = client, path
        self.messages = [{"role": "user", "content": f"Topic {next(topics)}. " * 120}]

    def turn(self):
        """The replica that answered, and the tokens that it found in its cache."""
        prompt = "".join(message["content"] for message in self.messages)
        name = {CHAT: "messages", "/v1/messages": "messages", "/v1/responses": "input"}
        field = {name[self.path]: self.messages} if self.path in name else {"prompt": prompt}
        answer = self.client.ask(self.path, SHORT | field)
        assert answer.status == 200, answer.text()
        self.messages += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "?"}]
        return answer.headers["x-orlop-replica"], CACHED[self.path](answer.json())


CACHED = {
    CHAT: lambda reply: reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    "/v1/completions": lambda reply: reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    "/v1/responses": lambda reply: reply["usage"]["input_tokens_details"]["cached_tokens"],
    "/v1/messages": lambda reply: reply["usage"]["cache_read_input_tokens"],
    "/completion": lambda reply: reply["timings"]["cache_n"],
}


def one_on_each_replica(client, path=CHAT):
    homes = {}
    for _ in range(40):
        conversation = Conversation(client, path)
        home, cached_tokens = conversation.turn()
        assert cached_tokens < 64
        homes[home] = conversation
        if len(homes) == 2:
            return homes
    raise AssertionError("one replica got all the work")


@pytest.mark.parametrize("path", CACHED)
def test_both_replicas_work_and_later_turns_find_their_cache(replicas, path):
    for home, conversation in one_on_each_replica(replicas, path).items():
        for _ in range(3):
            replica, cached_tokens = conversation.turn()
            assert (replica, cached_tokens > 300) == (home, True)


def test_a_stream_equals_the_whole_reply(replicas):
    body = {"prompt": "Twice", **SHORT, "max_tokens": 40, "cache_prompt": False}
    packed = gzip.compress(json.dumps(body).encode())
    whole = replicas.ask("/completion", packed, **{"content-encoding": "gzip"}).json()
    chunks = list(replicas.ask("/completion", body | {"stream": True}).events())
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] != ""


@pytest.mark.parametrize("stream", [True, False])
def test_the_work_stops_when_its_client_leaves(replicas, stream):
    headers = KEY | {"x-session-id": "leaver"}
    connection = replicas.begin("/api/completion", ENDLESS | {"stream": stream}, headers)
    wait_until(lambda: replicas.busy("leaver"))
    if stream:
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    assert replicas.busy("leaver")
    connection.close()
    wait_until(lambda: not replicas.busy("leaver"))
    assert max(slot["n_past"] for slot in replicas.slots("leaver")) < 20_000


def test_the_guards_and_errors_are_the_servers(replicas):
    assert replicas.send("/api/health").status == 200
    assert replicas.send("/api/v1/models").status == 401
    assert replicas.ask("/v1/models", authorization="Bearer wrong").status == 401
    assert replicas.ask("/v1/models", origin="https://stranger.example").status == 403
    assert replicas.ask("/v1/models", host="stranger.example").status == 403
    friendly = replicas.ask("/v1/models", origin=FRIEND)
    assert (friendly.status, friendly.headers["access-control-allow-origin"]) == (200, FRIEND)
    assert replicas.ask("/nowhere").status == replicas.send("/v1/models", headers=KEY).status == 404
    assert replicas.ask(CHAT, b"{}", **{"content-encoding": "gzip"}).status == 400
    broken = replicas.ask("/v1/messages", b"{")
    assert (broken.status, broken.json()["type"]) == (400, "error")


def test_a_dead_replicas_conversations_move_on(replicas):
    homes = one_on_each_replica(replicas)
    headers = KEY | {"x-session-id": "doomed"}
    stream = replicas.begin("/api/completion", ENDLESS | {"stream": True}, headers).getresponse()
    waiting = replicas.begin("/api/completion", ENDLESS | {"max_tokens": 3000}, headers)
    wait_until(lambda: sum(slot["is_processing"] for slot in replicas.slots("doomed")) == 2)
    dead = stream.headers["x-orlop-replica"]
    replicas.kill(dead)

    with pytest.raises(http.client.IncompleteRead):
        stream.read()
    answer = waiting.getresponse()
    assert (answer.status, answer.headers["x-orlop-replica"] != dead) == (200, True)
    assert json.load(answer)["tokens_predicted"] == 3000
    assert homes[dead].turn()[0] != dead
    # Ray starts another, which takes its share.
    wait_until(lambda: Conversation(replicas).turn()[0] not in homes)
    home, _ = homes[dead].turn()
    replica, cached_tokens = homes[dead].turn()
    assert (replica, cached_tokens > 300) == (home, True)


def test_a_key_does_not_reuse_anothers_prompt(replicas):
    def cached(key):
        headers = {"authorization": f"Bearer {key}", "x-session-id": "shared"}
        answer = replicas.ask("/completion", SHORT | {"prompt": "A private PIN. " * 40}, **headers)
        return answer.json()["timings"]["cache_n"]

    assert [cached(key) > 0 for key in ("secret", "other", "secret")] == [False, False, True]
