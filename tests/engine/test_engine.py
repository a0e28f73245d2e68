import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import orlop
from engine.loading import load
from orlop import runtime
from orlop.errors import ContextError, OutOfMemoryError, UsageError
from planner.samples import DENSE, EXPERTS, rig_file, rig_too_small_for, tiny

CONTEXT = 256
GREEDY = {"max_tokens": 8, "temperature": 0}
IDS = list(range(40, 110))


@pytest.fixture(scope="module")
def llm():
    with load(EXPERTS, CONTEXT, cache_ram_mib=0) as llm:
        yield llm


def cold(llm, prompt):
    llm.erase_slot(0).result()
    return llm.generate(prompt, **GREEDY)


def test_tokens_round_trip(llm):
    ids = llm.tokenize("Héllo 🌊")
    assert ids == orlop.Tokenizer.load(tiny(EXPERTS)).encode("Héllo 🌊")
    assert llm.detokenize(np.array(ids)) == "Héllo 🌊"


def test_greedy_generation_follows_the_logits(llm):
    reply = llm.generate(IDS, **GREEDY)
    logits = llm.logits(IDS + reply.tokens)
    assert (logits.dtype, len(logits)) == (np.float32, len(IDS) + 8)
    assert logits[len(IDS) - 1 : -1].argmax(axis=1).tolist() == reply.tokens
    assert (reply.text, reply.finish_reason) == (llm.detokenize(reply.tokens), "length")


@pytest.mark.parametrize(
    ("prompt", "reused"), [(IDS, len(IDS) - 1), ([*IDS[:30], 7, 8], 30), (IDS[:9], 8), ([9], 0)]
)
def test_a_common_prefix_is_reused_and_changes_nothing(llm, prompt, reused):
    expected = cold(llm, prompt)
    assert expected.timings["reused_tokens"] == 0
    llm.generate(IDS, **GREEDY)
    reply = llm.generate(prompt, **GREEDY)
    assert (reply.tokens, reply.timings["reused_tokens"]) == (expected.tokens, reused)


def test_a_seed_repeats_a_reply(llm):
    hot = {"max_tokens": 12, "temperature": 5, "min_p": 0}
    first, same, other = (llm.generate("Hi", seed=seed, **hot).tokens for seed in (1, 1, 2))
    assert first == same != other


def test_chat_uses_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    reply = llm.chat(messages, **GREEDY)
    assert reply.timings["prompt_tokens"] > len(llm.tokenize("Hi"))
    assert "".join(llm.stream(messages, **GREEDY)) == reply.text


def test_a_stop_string_ends_the_reply(llm):
    text = llm.generate(IDS, **GREEDY).text
    stop = text[4:7]
    reply = llm.generate(IDS, stop=stop, **GREEDY)
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")


def test_an_end_token_ends_the_reply(llm, monkeypatch):
    tokens = llm.generate(IDS, **GREEDY).tokens
    monkeypatch.setattr(llm.tokenizer, "end_ids", frozenset([tokens[3]]))
    reply = llm.generate(IDS, **GREEDY)
    assert (reply.tokens, reply.finish_reason) == (tokens[: tokens.index(tokens[3])], "stop")


def test_a_half_read_stream_blocks_nothing_and_resumes(llm):
    expected = cold(llm, IDS).text
    stream = llm.stream(IDS, **GREEDY)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.generate, "Something else", **GREEDY).result(timeout=60)
    assert first + "".join(stream) == expected


def test_threads_get_their_own_replies(llm):
    prompts = [IDS[n : n + 10] for n in range(4)]
    expected = [cold(llm, prompt).text for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda p: llm.generate(p, **GREEDY).text, prompts)) == expected
        assert list(pool.map(lambda p: "".join(llm.stream(p, **GREEDY)), prompts)) == expected


def test_the_context_bounds_prompt_and_reply(llm):
    reply = llm.generate([50] * (CONTEXT - 2), temperature=0)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")
    for call in (llm.generate, llm.stream, llm.logits):
        with pytest.raises(ContextError, match="257 tokens and the context holds 256"):
            call([50] * (CONTEXT + 1))
    assert llm.generate("Hi", max_tokens=0).tokens == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": []},
        {"prompt": [-1]},
        {"prompt": [10**9]},
        {"prompt": [1.5]},
        {"prompt": None},
        {"prompt": "Hi", "max_tokens": -2},
        {"prompt": "Hi", "stop": [1]},
        {"prompt": "Hi", "temperature": -1},
    ],
)
def test_bad_arguments_raise_usage_errors(llm, arguments):
    with pytest.raises(UsageError):
        llm.generate(**arguments)


def test_a_closed_engine_says_so():
    llm = orlop.load(tiny(DENSE), context=CONTEXT)
    stream = llm.stream(IDS, **GREEDY)
    next(stream)
    llm.close()
    llm.close()
    for call in (llm.stats, lambda: llm.logits(IDS), lambda: llm.stream("a"), lambda: list(stream)):
        with pytest.raises(UsageError, match="closed"):
            call()


def test_an_emulated_small_card_gives_the_same_bits_inside_its_plan(llm, caplog):
    rig = rig_too_small_for(tiny(EXPERTS), CONTEXT)
    with orlop.load(tiny(EXPERTS), context=CONTEXT, emulate=rig, exact=True) as small:
        np.testing.assert_array_equal(small.logits(IDS), llm.logits(IDS))
        assert small.generate(IDS, **GREEDY).tokens == llm.generate(IDS, **GREEDY).tokens
        stats = small.stats()
    assert 0 < stats["expert_hit_rate"] < 1
    assert stats["host_bytes_per_token"] > 0
    assert stats["pool_bytes"] == [part.pool_bytes for part in small.plan.layout.parts]
    assert "Emulated" in caplog.text


@pytest.mark.parametrize("kv_gpu_layers", [None, 0])
def test_a_dense_model_larger_than_its_card_runs(kv_gpu_layers):
    rig = rig_too_small_for(tiny(DENSE), CONTEXT)
    with orlop.load(tiny(DENSE), context=CONTEXT) as whole:
        expected = whole.logits(IDS)
    with orlop.load(
        tiny(DENSE), context=CONTEXT, emulate=rig, kv_gpu_layers=kv_gpu_layers
    ) as split:
        layout = split.plan.layout
        assert layout.parts[-1].gpu == 0
        assert layout.arena_bytes > 0 or layout.part_on(None)
        np.testing.assert_allclose(split.logits(IDS), expected, atol=0.1 * expected.std())


def test_a_saved_plan_loads(tmp_path):
    rig = rig_too_small_for(tiny(EXPERTS), CONTEXT)
    saved = orlop.plan(tiny(EXPERTS), machine=rig, context=CONTEXT).to_dict()
    (tmp_path / "plan.json").write_text(json.dumps(saved))
    with orlop.load(tiny(EXPERTS), emulate=rig, plan=tmp_path / "plan.json") as llm:
        assert llm.plan.to_dict()["layers"] == saved["layers"]
        assert len(llm.generate(IDS, **GREEDY).tokens) == 8


@pytest.mark.parametrize("refusals", [1, 99])
def test_refused_memory_means_a_smaller_plan(monkeypatch, caplog, refusals):
    real, pools = runtime.start, []

    def start(model, settings, stages, *rest):
        if not isinstance(stages[-1].device, runtime.Cpu):
            sizes = model.sizes(settings, stages[-1])
            pools.append(sizes.fixed_bytes + stages[-1].slabs * sizes.slab_bytes)
            if len(pools) <= refusals:
                raise OutOfMemoryError("the card refused the pool")
        return real(model, settings, stages, *rest)

    monkeypatch.setattr(runtime, "start", start)
    with orlop.load(tiny(EXPERTS), context=CONTEXT, emulate=rig_file(1 << 30)) as llm:
        assert len(llm.generate(IDS, **GREEDY).tokens) == 8
        assert llm.plan.layout.parts[-1].gpu == (0 if refusals == 1 else None)
    assert len(pools) > 1
    assert pools == sorted(set(pools), reverse=True)
    assert "Planning again" in caplog.text


def test_an_engine_that_is_dropped_ends_its_threads():
    before = set(threading.enumerate())
    llm = load(DENSE, CONTEXT)
    llm.generate(IDS, **GREEDY)
    threads = set(threading.enumerate()) - before
    del llm
    for thread in threads:
        thread.join(60)
    assert threads
    assert not any(thread.is_alive() for thread in threads)


def test_pinning_that_fails_at_load_runs_and_says_what_it_costs(monkeypatch, caplog):
    real, rig = runtime.start, rig_too_small_for(tiny(EXPERTS), CONTEXT)

    def start(model, settings, stages, *rest):
        # Unpinned experts need buffers of their own, so the runtime sizes the pool.
        stages = [replace(stage, slabs=None) for stage in stages]
        return real(model, replace(settings, pin_limit_bytes=0), stages, *rest)

    orlop.load(tiny(EXPERTS), context=CONTEXT, emulate=rig).close()
    assert "can be pinned" not in caplog.text
    monkeypatch.setattr(runtime, "start", start)
    with orlop.load(tiny(EXPERTS), context=CONTEXT, emulate=rig) as unpinned:
        assert len(unpinned.generate(IDS, **GREEDY).tokens) == 8
    assert "can be pinned" in caplog.text
