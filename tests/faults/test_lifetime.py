"""Engines that are closed, dropped, forked or shared between threads."""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import simulator
from engine.loading import PATIENCE_S, Call, load, words
from faults.loading import CACHED, EVERY, HOST_KV, Placement
from orlop import _core
from orlop.engine import load_engine
from orlop.engine.request import Request
from orlop.errors import UsageError
from orlop.loading import Job, Model
from orlop.planner import Constraints, Workload
from planner.samples import DENSE, EXPERTS, rig_file, tiny
from server.scripted import wait_until

GREEDY = {"max_tokens": 4, "temperature": 0}
HELLO = [{"role": "user", "content": "Hi"}]
ROUNDS = 50


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def holdings(backend):
    """What must be the same after each round, and then what may wander a little."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    same = {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mapped models": maps.count(".gguf"),
    }
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    counts = mallinfo().counts
    near = {
        "heap_bytes": counts[4] + counts[7],
        "objects": sys.getallocatedblocks(),
        "mappings": maps.count("\n"),
    }
    if backend.simulated:
        same |= simulator.held()
    elif backend.name != "cpu":
        near["device_bytes"] = -_core.gpu(0)["free_bytes"]
    return same, near


@pytest.mark.whole_card
def test_a_closed_engine_leaves_the_card_as_free_as_it_found_it(backend, card):
    """It tells most as a process's first load, since an earlier one may have grown the stacks."""
    if not backend.name.startswith("cuda"):
        pytest.skip("needs an NVIDIA GPU")
    free_bytes = _core.gpu(0)["free_bytes"]
    Placement(EXPERTS, CACHED | HOST_KV).load(card).close()
    # The driver takes VRAM in blocks of 2 MiB, and the channel's kernels stay loaded.
    assert free_bytes - _core.gpu(0)["free_bytes"] <= 8 << 20


@pytest.mark.skipif(sys.platform == "win32", reason="it counts by /proc and glibc's heap")
@pytest.mark.whole_card
def test_loading_and_closing_fifty_times_leaks_nothing(backend, card, tmp_path, monkeypatch):
    """Rounds take turns: an engine is closed or just dropped, with a stream left half read."""
    placement = Placement(EXPERTS, CACHED | HOST_KV)
    # pathlib interns short-lived names, which now and then doubles Python's table of them: 1.9 MB.
    monkeypatch.setattr(sys, "intern", str)

    def use(number):
        before = set(threading.enumerate())
        engine = placement.load(card)
        if EVERY or number % 10 < 2:
            stream = engine.stream([7], temperature=0, max_tokens=3)
            next(stream)
            engine.save_slot(1, tmp_path / "slot").result()
            del stream
        if number % 2:
            engine.close()
        threads = set(threading.enumerate()) - before
        del engine
        for thread in threads:
            thread.join(PATIENCE_S)

    for number in range(2):
        use(number)
    same, near = holdings(backend)
    for number in range(ROUNDS):
        use(number)
    # A thread that has been joined may be listed a moment longer.
    wait_until(lambda: len(os.listdir("/proc/self/task")) <= same["threads"])
    same_after, near_after = holdings(backend)
    grown = {name: near_after[name] - near[name] for name in near}
    print(f"Growth over {ROUNDS} rounds: {grown}")
    assert all(same_after[name] <= same[name] for name in same), (same, same_after)
    assert grown["heap_bytes"] < ROUNDS * 4096
    assert grown["objects"] < ROUNDS * 20
    assert grown["mappings"] < ROUNDS // 2
    assert grown.get("device_bytes", 0) < 4 << 20


def test_every_call_of_a_closed_engine_says_so_or_needs_no_model(tmp_path):
    engine = load(DENSE, 128, rig=rig_file())
    unread = engine.stream([7], **GREEDY)
    engine.close()
    for call in (
        lambda: next(unread),
        lambda: engine.generate("a"),
        lambda: engine.chat(HELLO),
        lambda: engine.logits([]),
        lambda: Call(engine, [7]),
        lambda: engine.save_slot(0, tmp_path / "slot"),
        lambda: engine.restore_slot(0, tmp_path / "slot"),
        lambda: engine.erase_slot(0),
    ):
        with pytest.raises(UsageError, match="closed"):
            call()
    assert "closed" in engine.health()
    assert engine.detokenize(engine.tokenize("a")) == "a"
    assert (engine.metrics().running, len(engine.slots())) == (0, 1)


@pytest.mark.parametrize("seed", range(40 if EVERY else 2))
def test_threads_get_their_own_answer_until_two_of_them_close_the_engine(tmp_path, seed):
    engine = load(DENSE, 256, slots=2, rig=rig_file())
    prompts = [words(number, 3 + number) for number in range(4)]
    replies = [engine.generate(prompt, **GREEDY).tokens for prompt in prompts]
    logits = [engine.logits(prompt).tobytes() for prompt in prompts]
    done = []

    def work(number):
        rng, prompt, path = random.Random(4 * seed + number), prompts[number], tmp_path / "slot"
        with pytest.raises(UsageError, match="closed"):
            while True:
                match rng.randrange(6):
                    case 0:
                        assert engine.generate(prompt, **GREEDY).tokens == replies[number]
                    case 1:
                        assert engine.logits(prompt).tobytes() == logits[number]
                    case 2:
                        next(engine.stream(prompt, temperature=0))
                    case 3:
                        engine.save_slot(number % 2, path).result(PATIENCE_S)
                        engine.restore_slot(rng.randrange(2), path).result(PATIENCE_S)
                    case 4:
                        engine.erase_slot(number % 2).result(PATIENCE_S)
                    case 5:
                        assert engine.stats() and engine.metrics() and engine.slots()
                done.append(number)

    with ThreadPoolExecutor(6) as pool, engine:
        workers = [pool.submit(work, number) for number in range(4)]
        wait_until(lambda: len(done) > 40 or any(worker.done() for worker in workers))
        for call in [pool.submit(engine.close) for _ in range(2)] + workers:
            call.result(PATIENCE_S)
    assert len(done) > 40


def test_a_listener_may_close_its_engine():
    engine, ended = load(DENSE, 128, rig=rig_file()), threading.Event()
    engine.submit(Request([7]), lambda _: (engine.close(), ended.set()))
    assert ended.wait(PATIENCE_S)
    assert "closed" in engine.health()


def test_ctrl_c_during_a_call_stops_its_work_and_leaves_the_engine_usable():
    def interrupt(activity, done, total):
        if activity == "Reading the prompt":
            raise KeyboardInterrupt

    job = Job.from_files(Workload(4096), Constraints(threads=1, chunk=16), emulate=rig_file())
    with load_engine(Model.open(tiny(DENSE)), job, interrupt) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(words(0, 4000))
        assert len(Call(engine, [7]).tokens) == 4
        assert engine.metrics().prompt_tokens < 4000


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_forked_child_is_told_to_load_its_own():
    with load(DENSE, 128, rig=rig_file()) as engine, warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            signal.alarm(PATIENCE_S)
            try:
                engine.generate([7], **GREEDY)
            except UsageError as error:
                engine.close()
                os._exit("fork" not in str(error))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert len(Call(engine, [7]).tokens) == 4
