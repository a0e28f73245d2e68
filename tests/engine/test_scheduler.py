"""The scheduler's logic, against a fake runtime."""

from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import fake
from engine.scheduling import Bench, text
from orlop.engine.request import Failed, Token
from orlop.errors import DeviceError
from orlop.scheduler import Command
from orlop.scheduler.history import Checkpoint, History

KINDS = ("dense", "hybrid", "windowed")


REQUESTS = st.fixed_dictionaries(
    {
        "parent": st.integers(0, 30),
        "cut": st.sampled_from([0, 0, 1, 7, 64, 100, 10_000]),
        "new": st.sampled_from([0, 1, 30, 64, 150, 400]),
        "count": st.sampled_from([0, 1, 5, 40, 130]),
        "hints": st.lists(st.integers(1, 400), max_size=2),
        "slot": st.sampled_from([None, None, None, 0]),
        "reuse": st.sampled_from([True, True, True, False]),
        "ticks": st.sampled_from([0, 0, 1, 3, 20, 150]),
        "then": st.sampled_from(["wait"] * 5 + ["cancel", "fail", "erase"]),
    }
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    bench=st.builds(
        Bench,
        st.sampled_from(KINDS),
        slots=st.integers(1, 4),
        pool=st.sampled_from([130, 300, 700]),
        chunk=st.sampled_from([3, 64, 200]),
        cache=st.sampled_from([0, 120, 600, 1 << 20]),
        checkpoints=st.sampled_from([0, 2, 32]),
        drafts=st.sampled_from([None, 0.8]),
        row_s=st.sampled_from([0.01, 1]),
    ),
    requests=st.lists(REQUESTS, min_size=4, max_size=12),
)
def test_every_request_ends_with_its_own_reply_and_nothing_leaks(bench, requests):
    tasks, failures, scheduler = [], 0, bench.scheduler
    for number, asked in enumerate(requests):
        parent = tasks[asked["parent"] % len(tasks)] if tasks else None
        earlier = list(parent.tokens) if parent else []
        prompt = earlier[: max(len(earlier) - asked["cut"], 0)] + text(1000 * number, asked["new"])
        options = {"checkpoints": asked["hints"], "slot": asked["slot"], "reuse": asked["reuse"]}
        tasks.append(
            bench.submit(prompt[: bench.limits.pool_tokens] or [1], asked["count"], **options)
        )
        for _ in range(asked["ticks"]):
            bench.tick()
        if asked["then"] == "cancel":
            (parent or tasks[0]).cancel()
        elif asked["then"] == "fail" and failures < 2:
            bench.runtime.fail_next, failures = True, failures + 1
        elif asked["then"] == "erase":
            scheduler.add(Command(0, scheduler.slots.erase, Future(), tokens=asked["new"] // 4))
    bench.drain()

    for task in tasks:
        end, tokens = bench.end(task), list(task.request.prompt)
        for event in bench.events[task]:
            if isinstance(event, Token):
                assert event.id == fake.next_token(tokens)
                tokens.append(event.id)
        if isinstance(end, Failed):
            assert failures
        elif end.reason == "cancelled":
            assert task.cancelled
        else:
            assert end.generated_tokens == len(tokens) - end.prompt_tokens == task.limit
            assert end.cached_tokens < (end.prompt_tokens if task.request.reuse else 1)
            assert task.request.slot in (None, end.slot)
    assert not any(entry.held for entry in scheduler.cache.parked)
    for slot in scheduler.slots.all:
        scheduler.slots.clear(slot)
    scheduler.cache.parked.clear()
    assert (bench.runtime.stored, scheduler.slots.free_tokens) == (0, bench.limits.pool_tokens)


def test_a_long_prompt_is_not_overtaken_by_short_ones():
    bench = Bench(slots=4)
    first, long = bench.submit(text(0, 300), 20), bench.submit(text(1000, 900), 5)
    for number in range(10):
        bench.submit(text(2000 + 100 * number, 20), 5)
    bench.drain()
    started = sorted(bench.events, key=lambda task: (task.started_at, task.id))
    assert started[:2] == [first, long]


def test_replies_flow_and_short_prompts_pass_during_a_long_prompt():
    bench = Bench(slots=3, pool=4096)
    reply = bench.submit(text(0, 10), 1000)
    bench.tick()
    long, short = bench.submit(text(1000, 1500), 1), bench.submit(text(5000, 40), 1)
    while bench.end(long) is None:
        bench.tick()
    chunks = sum(len(step) > 1 for step in bench.runtime.steps)
    assert bench.order == [short, long]
    assert reply.generated == len(bench.runtime.steps) > 10 * chunks


def test_idle_sequences_are_parked_before_the_youngest_is_paused():
    bench = Bench(slots=3)
    idle = bench.run(text(0, 300))
    old, young = bench.submit(text(1000, 200), 600), bench.submit(text(2000, 200), 600)
    metrics = bench.scheduler.metrics
    while not metrics.pauses:
        bench.tick()
    assert (bench.scheduler.running, bench.scheduler.waiting) == ([old], [young])
    assert [entry.held for entry in bench.scheduler.cache.parked] == [False, True]
    bench.drain()
    assert (metrics.pauses, metrics.prompt_tokens) == (1, 700)
    assert bench.run(list(idle.tokens)).cached == 303


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_arrive_together_compute_their_prefix_once(kind):
    bench = Bench(kind, slots=4, pool=2048)
    tasks = [bench.submit(text(0, 1000) + text(2000 * n, 30), 50) for n in range(1, 5)]
    bench.drain()
    assert [task.cached for task in tasks] == [0, 1000, 1000, 1000]
    assert max(map(len, bench.runtime.steps)) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancelled_prompt_stops_after_its_chunk_and_its_twin_resumes(kind):
    bench = Bench(kind, slots=1)
    dead, queued = bench.submit(text(0, 900), 5), bench.submit(text(1000, 900), 5)
    bench.tick()
    dead.cancel()
    queued.cancel()
    twin = bench.run(text(0, 900))
    assert [bench.end(task).reason for task in (dead, queued)] == ["cancelled"] * 2
    assert (twin.cached, bench.scheduler.metrics.prompt_tokens) == (128, 900)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("slots", [1, 2])
def test_an_agent_computes_only_what_is_new_despite_side_requests(kind, slots):
    bench, history = Bench(kind, slots, pool=4096, chunk=1024, cache=4500), text(0, 1500)
    for turn in range(1, 21):
        prompt = [*history, *text(10_000 * turn, 50), 7, 7, 7]
        task = bench.run(prompt, 20)
        assert turn == 1 or len(prompt) - task.cached <= 50 + 20 + 8
        history = prompt[:-3] + list(task.tokens[-10:])
        bench.run(text(0, 100) + text(10_000 * turn + 5000, 100))


def test_three_failed_steps_in_a_row_stop_the_scheduler():
    bench = Bench(slots=1)
    tasks = [bench.submit(text(100 * n, 10), 5) for n in range(4)]
    with pytest.raises(DeviceError) as caught:
        for _ in range(3):
            bench.runtime.fail_next = True
            bench.tick()
    bench.scheduler.abandon(caught.value)
    bench.report_ends()
    assert all(isinstance(bench.end(task), Failed) for task in tasks)


def test_checkpoints_thin_out_far_from_the_end():
    history = History()
    for length in range(100, 10_001, 100):
        history.add(Checkpoint(length, "state"), 8)
    lengths = [checkpoint.length for checkpoint in history.checkpoints]
    assert (len(lengths), lengths[-2:]) == (8, [9900, 10_000])
    assert lengths[0] < 6000
