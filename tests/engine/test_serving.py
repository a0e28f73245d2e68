"""What a server relies on, with real models. A reply is compared with that of a cold engine."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue

import numpy as np
import pytest

from engine.loading import (
    DENSE,
    HYBRID,
    KINDS,
    PATIENCE_S,
    WINDOWED,
    Call,
    Gate,
    Script,
    load,
    words,
)
from orlop.engine import loop
from orlop.engine.request import Failed, Finished, PromptTooLongError, QueueFullError, Request
from orlop.errors import DeviceError, StalledError, UsageError
from orlop.text.grammar import raw_grammar


@pytest.fixture(scope="module")
def cold():
    engines = []

    @cache
    def engine(preset):
        engines.append(load(preset, 1024, cache_ram_mib=0))
        return engines[-1]

    yield lambda preset, *request, **more: Call(engine(preset), *request, reuse=False, **more)
    for each in engines:
        each.close()


@pytest.fixture(scope="module")
def llm():
    with load(DENSE, 512, slots=2) as llm:
        yield llm


@pytest.mark.parametrize(
    ("preset", "cache_ram_mib"), [(DENSE, 64), (HYBRID, 64), (WINDOWED, 64), (DENSE, 0)]
)
def test_requests_beyond_the_pool_all_finish_with_their_cold_text(
    cold, monkeypatch, preset, cache_ram_mib
):
    gate = Gate(monkeypatch)
    # Half of the reported sizes fill the pool in the same way.
    scale = 1 if (preset, cache_ram_mib) == (DENSE, 64) else 2
    prompts, count = [words(seed, 200 // scale) for seed in range(4)], 400 // scale
    with load(preset, 1024 // scale, slots=4, cache_ram_mib=cache_ram_mib) as llm:
        calls = [Call(llm, prompt, count) for prompt in prompts]
        gate.open()
        replies, metrics = [call.reply for call in calls], llm.metrics()
    assert replies == [cold(preset, prompt, count).reply for prompt in prompts]
    assert metrics.pauses > 0
    assert (metrics.prompt_tokens == sum(map(len, prompts))) == (cache_ram_mib > 0)


def test_an_overflow_is_refused_at_once_with_its_numbers(llm):
    for count, max_tokens, most in ((600, None, 256), (300, 32000, 256), (510, 4, 508)):
        with pytest.raises(PromptTooLongError) as caught:
            Call(llm, words(0, count), max_tokens, reply_room=256)
        error = caught.value
        assert (error.prompt_tokens, error.max_prompt_tokens, error.context) == (count, most, 512)
    end = Call(llm, words(0, 508), 32000).end
    assert (end.reason, end.generated_tokens) == ("context", 5)


def test_a_failed_step_fails_its_request_and_a_crash_fails_all(cold, monkeypatch):
    expected, gate = cold(DENSE, words(1, 20)).reply, Gate(monkeypatch)
    with load(DENSE, 256) as llm:
        gate.errors.append(DeviceError("a worker died"))
        failed, queued = Call(llm, words(0, 20)), Call(llm, words(1, 20))
        gate.open()
        assert str(failed.end.error) == "a worker died"
        assert (queued.reply, llm.health()) == (expected, None)

        gate.closed = True
        while gate.passes.acquire(blocking=False):
            pass
        calls = [Call(llm, words(seed, 20)) for seed in range(3)]
        gate.errors.append(MemoryError())
        gate.open()
        assert all(isinstance(call.end, Failed) for call in calls)
        assert "MemoryError" in llm.health()
        with pytest.raises(DeviceError, match="stopped"):
            Call(llm, [1])


def test_a_stalled_step_is_computed_again(cold, monkeypatch, caplog):
    expected, gate = cold(DENSE, words(1, 20)).reply, Gate(monkeypatch)
    with load(DENSE, 256) as llm:
        gate.errors.append(StalledError("the process was suspended"))
        call = Call(llm, words(1, 20))
        gate.open()
        assert (call.reply, gate.errors) == (expected, [])
    assert "a step stalled: the process was suspended" in caplog.text


def test_status_answers_during_a_step_and_the_queue_is_bounded(monkeypatch):
    gate = Gate(monkeypatch)
    with load(DENSE, 256, queue=1) as llm:
        running = Call(llm, words(0, 20))
        gate.wait()
        queued = Call(llm, words(1, 20))
        with pytest.raises(QueueFullError):
            Call(llm, words(2, 20))
        (slot,), metrics = llm.slots(), llm.metrics()
        assert (slot.state, slot.request, slot.prompt_tokens) == (
            "prefill",
            running.generation.id,
            20,
        )
        assert (metrics.running, metrics.waiting, llm.stats()["decode_tokens"]) == (1, 1, 0)
        assert llm.health() is None
        monkeypatch.setattr(loop, "HUNG_S", -100)
        assert "running for" in llm.health()
        gate.open()
        assert len(queued.reply) == len(Call(llm, words(2, 20)).reply) == 4


def test_closing_ends_the_calls_of_other_threads(monkeypatch):
    gate, llm = Gate(monkeypatch), load(DENSE, 256)
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(llm.generate, words(0, 20))
        gate.wait()
        closing = pool.submit(llm.close)
        while llm.health() is None:
            pass
        gate.open()
        closing.result(PATIENCE_S)
        with pytest.raises(UsageError, match="closed"):
            call.result(PATIENCE_S)


@pytest.mark.parametrize("preset", KINDS)
def test_a_client_that_leaves_stops_within_a_chunk_and_can_resume(cold, monkeypatch, preset):
    prompt = words(0, 200)
    expected, gate = cold(preset, prompt).reply, Gate(monkeypatch)
    with load(preset, 256, chunk=64) as llm:
        reading, queued = Call(llm, prompt), Call(llm, words(1, 200))
        gate.wait()
        reading.generation.cancel()
        queued.generation.cancel()
        gate.open()
        assert (reading.end.reason, queued.end.reason, queued.end.slot) == (
            "cancelled",
            "cancelled",
            None,
        )
        chunk = llm.plan.layout.settings.chunk
        assert llm.metrics().prompt_tokens == chunk
        again = Call(llm, prompt)
        assert (again.reply, again.cached) == (expected, chunk)


def test_checkpoints_of_ten_times_the_budget_stay_inside_it(cold):
    with load(HYBRID, 256, cache_ram_mib=4) as llm:
        state_bytes = llm._loop._runtime.saved_bytes(1)[1]
        for seed in range(math.ceil((40 << 20) / state_bytes / 3)):
            prompt = words(seed, 24)
            assert Call(llm, prompt, 1, checkpoints=[4, 12, 20]).cached == 0
            assert 0 < llm.metrics().cache_bytes <= 4 << 20
        again = Call(llm, prompt)
        assert (again.reply, again.cached) == (cold(HYBRID, prompt).reply, 20)


def test_a_windowed_prompt_is_reused_after_its_window_has_passed(cold):
    prompt = words(0, 600)
    with load(WINDOWED, 1024) as llm:
        first, again = Call(llm, prompt, 200), Call(llm, prompt, 8)
        assert again.reply == first.reply[:8] == cold(WINDOWED, prompt, 8).reply
        assert again.cached >= 600 - 8


@pytest.mark.parametrize("preset", KINDS)
@pytest.mark.parametrize("slots", [1, 2])
def test_turns_that_drop_their_reasoning_reuse_the_rest_and_an_edit_resumes(cold, preset, slots):
    system, opening, history, ends = words(0, 70), [11, 12, 13], [], []
    with load(preset, 400, slots) as llm:
        for turn in range(1, 6):
            history += words(turn, 20)
            ends.append(len(system + history))
            prompt = system + history + opening
            call = Call(llm, prompt, 12, checkpoints=[len(system), ends[-1]])
            assert call.cached == (ends[-2] if turn > 1 else 0)
            history += [14, *call.tokens[6:]]
            assert Call(llm, system + words(100 + turn, 20), 1).cached == len(system)
        assert call.reply == cold(preset, prompt, 12).reply

        prompt[ends[2] - 5] = 15
        edited = Call(llm, prompt)
        assert edited.reply == cold(preset, prompt).reply
        assert ends[1] <= edited.cached <= ends[2] - 5


@pytest.mark.parametrize("preset", KINDS)
def test_a_history_that_only_grows_is_never_computed_again(cold, preset):
    with load(preset, 400) as llm:
        prompt, held = words(0, 70), 0
        for turn in range(1, 4):
            call = Call(llm, prompt)
            assert call.cached == held
            held = len(prompt) + 3
            assert Call(llm, words(100 + turn, 10), 1).cached == 0
            last, prompt = prompt, prompt + call.tokens + words(turn, 30)
        assert llm.metrics().restores == 2
    assert call.reply == cold(preset, last).reply


@pytest.mark.parametrize("preset", KINDS)
def test_running_requests_share_a_prefix_that_the_pool_could_not_hold_twice(
    cold, monkeypatch, preset
):
    gate = Gate(monkeypatch)
    prompts = [words(0, 300) + words(seed, 5) for seed in (1, 2, 3)]
    with load(preset, 560, slots=3) as llm:
        calls = [Call(llm, prompt, 16) for prompt in prompts]
        gate.open()
        assert [call.cached for call in calls] == [0, 300, 300]
        assert (llm.metrics().parks, llm.metrics().pauses) == (0, 0)
        assert [slot.tokens for slot in llm.slots()] == [320] * 3
    assert calls[2].reply == cold(preset, prompts[2], 16).reply


@pytest.mark.parametrize("preset", KINDS)
def test_clients_that_come_and_go_leak_nothing(cold, preset):
    def client(seed):
        dice = random.Random(seed)
        prompt = words(seed % 3, dice.randrange(1, 130)) + words(seed + 9, dice.randrange(20))
        call = Call(llm, prompt, dice.randrange(40))
        if dice.random() < 0.3:
            call.next()
            call.generation.cancel()
        return prompt, call.reply

    with load(preset, 256, slots=4, chunk=64, cache_ram_mib=4) as llm:
        with ThreadPoolExecutor(16) as pool:
            results = list(pool.map(client, range(16)))
        for slot in range(4):
            llm.erase_slot(slot).result()
        assert llm._loop._runtime.stats()["kv_bytes"] == [0]
    for prompt, reply in results[::3]:
        assert reply == cold(preset, prompt, len(reply)).reply


def test_logits_share_steps_with_replies(llm, cold):
    ids = words(5, 150)
    alone = llm.logits(ids)
    call = Call(llm, words(6, 30), 40)
    np.testing.assert_array_equal(llm.logits(ids), alone)
    assert call.reply == cold(DENSE, words(6, 30), 40).reply


def say(llm, text, max_tokens=None, **options):
    return Call(llm, [400], max_tokens, grammar=Script.spelling(llm, text), **options)


def test_characters_arrive_whole_even_when_the_limit_cuts_one(llm):
    call = say(llm, "🌊海a")
    assert [token.text for token in call.reply] == ["", "", "", "🌊", "", "", "海", "a"]
    assert (call.end.reason, call.end.end_token) == ("end", min(llm.tokenizer.end_ids))
    cut = say(llm, "🌊海a", 6)
    assert (cut.text, cut.end.reason) == ("🌊\ufffd", "limit")


def test_a_stop_string_never_leaks_and_half_of_one_is_sent(llm):
    call = say(llm, "abENDcd", stop=["END"])
    assert (call.text, call.end.reason, call.end.stop_text) == ("ab", "stop", "END")
    half = say(llm, "abEN", stop=["END"])
    assert (half.text, half.end.text, half.end.reason) == ("abEN", "EN", "end")
    token = max(range(300, 1000), key=lambda token: len(llm.tokenizer.token_bytes(token)))
    piece = llm.detokenize([token])
    inside = Call(llm, [400], logit_bias={token: 1000}, stop=[piece[1:-1]])
    assert (inside.text, inside.tokens) == (piece[: piece.index(piece[1:-1])], [token])


def test_a_real_grammar_shapes_the_reply_and_a_broken_one_fails_alone(llm):
    neighbour, broken = Call(llm, words(0, 9), 20), Call(llm, [400], grammar=Script([401]))
    assert isinstance(broken.end.error, UsageError)
    assert len(neighbour.reply) == 20
    grammar = raw_grammar(llm.tokenizer, gbnf='root ::= "yes" | "no"')
    assert Call(llm, [400], 9, grammar=grammar.matcher()).text in ("yes", "no")


def test_bias_bans_and_end_tokens(llm):
    end, plain = min(llm.tokenizer.end_ids), Call(llm, [400]).tokens
    assert Call(llm, [400], logit_bias={plain[0]: -math.inf}).tokens[0] != plain[0]
    assert Call(llm, [400], logit_bias={end: 1000}).tokens == plain
    assert Call(llm, [400], logit_bias={end: 1000}, ignore_eos=False).end.reason == "end"
    stopped = Call(llm, [400], stop_ids=frozenset(plain[:1]), ignore_eos=False).end
    assert (stopped.end_token, stopped.generated_tokens) == (plain[0], 0)
    assert "banned" in str(Call(llm, [400], logit_bias=dict.fromkeys(range(1024), -1e40)).end.error)


def test_logprobs_are_those_of_the_logits_whatever_the_bias(llm):
    logits = llm.logits([400, 401])[-1].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits)
    (token,) = Call(llm, [400, 401], 1, logprobs=3, logit_bias={7: 1000}).reply
    assert (token.id, token.logprobs.chosen) == (7, pytest.approx(expected[7], abs=1e-4))
    top = [(id, pytest.approx(expected[id], abs=1e-4)) for id in np.argsort(-expected)[:3]]
    assert token.logprobs.top == top


def test_post_sampling_logprobs_are_those_of_the_draw(llm):
    best = np.sort(llm.logits([400, 401])[-1].astype(np.float64))[:-3:-1] / 2
    sampling = {"top_k": 2, "temperature": 2, "samplers": "kt"}
    (token,) = Call(llm, [400, 401], 1, logprobs=3, post_sampling=True, sampling=sampling).reply
    found = [logprob for _, logprob in token.logprobs.top]
    assert found == pytest.approx(best - np.logaddexp.reduce(best), abs=1e-4)


def test_no_tokens_asked_for_only_fills_the_cache(llm):
    prompt = words(77, 50)
    assert Call(llm, prompt, 0, slot=1).reply == []
    assert llm.slots()[1].tokens == Call(llm, [*prompt, 5]).cached == 50


def test_a_listener_that_raises_cancels_its_request(llm, monkeypatch):
    gate, events = Gate(monkeypatch), SimpleQueue()

    def listener(event):
        events.put(event)
        raise RuntimeError

    generation = llm.submit(Request([400], ignore_eos=True), listener)
    while not generation.cancelled:
        time.sleep(0.001)
    gate.open()
    while not isinstance(event := events.get(timeout=PATIENCE_S), Finished):
        pass
    assert (event.reason, event.generated_tokens <= 1) == ("cancelled", True)


def test_a_dropped_stream_stops_its_work(llm, monkeypatch):
    gate, before = Gate(monkeypatch), llm.metrics().generated_tokens
    gate.passes.release(8)
    stream = llm.stream([400], temperature=0)
    next(stream)
    del stream
    gate.open()
    for slot in (0, 1):
        llm.erase_slot(slot).result()
    assert 0 < llm.metrics().generated_tokens - before <= 9


@pytest.mark.parametrize(
    "options",
    [
        {"slot": 2},
        {"logprobs": 101},
        {"prompt_logprobs": -1},
        {"min_tokens": 5},
        {"logit_bias": {5000: 1}},
        {"logit_bias": {5: math.nan}},
        {"logit_bias": {5: "much"}},
    ],
)
def test_bad_options_are_refused_before_queueing(llm, options):
    with pytest.raises(UsageError):
        Call(llm, [400], **options)


def test_min_tokens_holds_off_the_end_token(llm):
    eager = {"logit_bias": {min(llm.tokenizer.end_ids): 1000}, "ignore_eos": False}
    for count in (0, 1, 7):
        end = Call(llm, [400], 20, min_tokens=count, **eager).end
        assert (end.reason, end.generated_tokens) == ("end", count)
        assert end.end_logprobs.chosen < 0


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_prompts_logprobs_are_those_of_its_logits_whatever_is_cached(llm, max_tokens):
    prompt = words(8, 200)
    logits, plain = llm.logits(prompt).astype(np.float64), Call(llm, prompt, max_tokens).reply
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    call = Call(llm, prompt, max_tokens, prompt_logprobs=2)
    assert call.reply == plain
    found = call.events[-2 - max_tokens].logprobs
    chosen = expected[range(199), prompt[1:]]
    assert [each.chosen for each in found] == pytest.approx(chosen, abs=1e-4)
    assert [each.top[0][0] for each in found] == expected[:-1].argmax(axis=1).tolist()


@pytest.mark.parametrize("preset", [HYBRID, WINDOWED])
def test_a_raw_prompt_whose_end_changes_computes_little_more_than_that(cold, preset):
    prompt = words(0, 400)
    with load(preset, 1024) as llm:
        assert Call(llm, prompt, 200).reply
        for seed in (1, 2):
            varied = prompt[:-16] + words(seed, 16)
            call = Call(llm, varied)
            assert call.cached >= 400 - 32
    assert call.reply == cold(preset, varied).reply
