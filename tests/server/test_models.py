"""Models that sleep, and models that take turns."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from orlop.engine import load_engine
from orlop.errors import OutOfMemoryError, PlanError
from orlop.files.locate import models_in
from orlop.loading import Job, Model
from orlop.options import Constraints, Workload
from orlop.server.config import ServerConfig
from orlop.server.service import Service
from orlop.server.uploads import WORKERS
from planner.samples import DENSE, EXPERTS, rig_file, tiny
from served import CHAT, STOPPED, Answer, Server
from server.scripted import HELLO, hosted, wait_until

OPTIONS = ("-t", 1, "-c", 512, "--exact", "--metrics")
GREEDY = {"prompt": list(range(300, 400)), "temperature": 0, "ignore_eos": True, "n_predict": 6}
NAMES = ("dense", "experts")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "dense.gguf").symlink_to(tiny(DENSE))
    (folder / "experts").mkdir()
    (folder / "experts" / "m.gguf").symlink_to(tiny(EXPERTS))
    (folder / "cut.gguf").write_bytes(tiny(DENSE).read_bytes()[:-1])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch:
        # glibc keeps a few MB that the driver freed in each thread's arena, which looks like a leak
        # until every arena has had its turn.
        patch.setenv("MALLOC_ARENA_MAX", "1")
        with Server("--models-dir", folder, "--emulate", rig_file(1 << 26), *OPTIONS) as server:
            yield server


def ask(server, name, **fields):
    return server.call("/completion", GREEDY | {"model": name, **fields})["tokens"]


def states(server):
    return {entry["id"]: entry["status"]["value"] for entry in server.call("/v1/models")["data"]}


def test_a_folders_models_have_the_names_that_llama_server_gives(tmp_path):
    names = "a b-MTP mmproj-a c-00001-of-00002 c-00002-of-00002 d/x d/mmproj-x e/x e/y"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.gguf").touch()
    (tmp_path / "empty").mkdir()
    assert sorted(models_in(tmp_path)) == ["a", "b-MTP", "c", "d", "e/x", "e/y"]


def test_a_request_loads_its_model_and_a_failure_leaves_the_server_up(server):
    assert server.call("/health") == {"status": "ok"}
    first = ask(server, "dense")
    assert states(server) == {"cut": "unloaded", "dense": "loaded", "experts": "unloaded"}
    for name, cause in [("cut", "cut short"), ("absent", "one of cut, dense, experts")]:
        answer = server.send(CHAT, {"model": name, "messages": HELLO})
        assert answer.status == 400 and cause in answer.text()
    assert states(server)["dense"] == "loaded"
    assert ask(server, None) == first
    assert server.call("/props?model=experts")["model_alias"] == "experts"

    assert server.call("/models/unload", {"model": "dense"}) == {"success": True}
    assert states(server)["experts"] == "loaded"
    server.call("/models/unload", {"model": "experts"})
    assert set(states(server).values()) == {"unloaded"}
    assert server.send("/completion", GREEDY).json()["error"]["code"] == 400
    server.call("/models/load", {"model": "dense"})
    assert states(server)["dense"] == "loaded"


def test_a_switch_waits_for_a_stream_and_not_for_a_client_that_left(server):
    long = GREEDY | {"model": "dense", "n_predict": 100, "stream": True}
    events = server.send("/completion", long).events()
    next(events)
    server.begin("/completion", GREEDY | {"model": "cut"}).close()
    waiting = server.begin("/completion", GREEDY | {"model": "experts"})
    *_, last = events
    assert last["tokens_predicted"] == 100
    assert Answer(waiting).json()["model"] == "experts"


def test_twenty_switches_leak_nothing_and_lose_no_request(server):
    def held():
        wait_until(lambda: not server.call("/status")["engine"]["running"])
        counts = (len(os.listdir(f"/proc/{server.process.pid}/{kind}")) for kind in ("fd", "task"))
        return server.memory_bytes("VmRSS"), *counts

    def switch(times):
        """In each round, requests for both models arrive while the first of them is loading."""
        for _ in range(times // 2):
            first = clients.submit(ask, server, "dense")
            wait_until(lambda: states(server)["experts"] != "loaded")
            names = ["experts", "dense", "experts"]
            assert [*clients.map(partial(ask, server), names)] == [expected[n] for n in names]
            assert first.result() == expected["dense"]
            ask(server, "experts")

    expected = {name: ask(server, name) for name in NAMES}
    assert expected["dense"] != expected["experts"]
    with ThreadPoolExecutor(4) as clients:
        switch(4)
        before, loads = held(), "".join(server.log).count("Loading ")
        switch(20)
    wait_until(lambda: "".join(server.log).count("Loading ") >= loads + 20)
    assert held()[0] < before[0] + (12 << 20)
    wait_until(lambda: held()[1] <= before[1] and held()[2] <= before[2] + WORKERS)
    assert "Traceback" not in "".join(server.log)


def test_nothing_refers_to_an_unloaded_model_and_a_failed_load_can_be_tried_again(loaded):
    alive, failures = weakref.WeakSet(), [OutOfMemoryError("the card is full")]

    def load(name):
        if name == "b" and failures:
            raise failures.pop()
        job = Job.from_files(Workload(1024), Constraints(threads=1), emulate=rig_file())
        engine = load_engine(Model.open(tiny(DENSE)), job)
        alive.update((engine, engine.tokenizer, engine.template, engine.file))
        return Service(engine, ServerConfig(aliases=(name,)), 1024)

    catalog = {name: lambda _, name=name: partial(load, name) for name in "ab"}
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": HELLO, "max_tokens": 2, "tools": tools, "tool_choice": "required"}
    with hosted(loaded, lambda: catalog) as site:
        site.site.host.service = None
        assert site.call(CHAT, body | {"model": "a"})["model"] == "a"
        assert site.send(CHAT, body | {"model": "b"}).json()["error"]["code"] == 503
        assert site.call(CHAT, body | {"model": "b"})["model"] == "b"
        site.call("/models/unload", {"model": "b"})
        gc.collect()
        assert not list(alive)


def test_a_model_that_does_not_fit_stays_asleep_until_it_does(loaded):
    def wake(progress):
        if failures:
            raise failures.pop()
        site.engine.is_sleeping = False

    failures = [PlanError("the card is full")]
    with hosted(loaded) as site:
        site.engine.is_sleeping, site.engine.wake = True, wake
        answer = site.send(CHAT, {"messages": HELLO})
        assert answer.status == 503 and "the card is full" in answer.text()
        assert site.call("/health") and site.call("/props")["is_sleeping"]
        assert site.call(CHAT, {"messages": HELLO})["choices"]


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_stream_is_kept_alive_while_its_model_wakes(loaded, path, fits):
    def wake(progress):
        assert heard.wait(30)
        if not fits:
            raise PlanError("the card is full")
        site.engine.is_sleeping = False

    heard = threading.Event()
    body = {"input": "a"} if "responses" in path else {"messages": HELLO, "max_tokens": 9}
    with hosted(loaded, keep_alive_s=0.01) as site:
        site.engine.is_sleeping, site.engine.wake = True, wake
        unstreamed = site.begin(path, body)
        answer = site.send(path, body | {"stream": True})
        lines = answer.lines()
        assert (answer.status, next(lines), next(lines)) == (200, ":", ":")
        heard.set()
        events = [line for line in lines if line.startswith("data: {")]
        assert ("the card is full" in events[-1]) != fits and (len(events) > 1) == fits
        whole = Answer(unstreamed)
        assert (whole.status, bool(whole.json().get("error"))) == (200 if fits else 503, not fits)


def test_an_idle_model_sleeps_and_wakes_with_its_conversation():
    arguments = ("--emulate", rig_file(1 << 26), "--sleep-idle-seconds", 0.2, *OPTIONS)
    with Server(tiny(EXPERTS), *arguments) as server:
        wait_until(lambda: server.call("/props")["is_sleeping"])
        first = server.call("/completion", GREEDY)
        wait_until(lambda: server.call("/props")["is_sleeping"])
        for path in ("/health", "/v1/models", "/metrics", "/slots", "/status"):
            answer = server.send(path)
            assert answer.status == 200, answer.text()
            answer.close()
        assert server.call("/props")["is_sleeping"]
        again = server.call("/completion", GREEDY)
        assert again["tokens"] == first["tokens"]
        assert again["timings"]["cache_n"] >= len(GREEDY["prompt"]) - 1
        assert server.stop() == STOPPED
