"""The runtime's sharing, saving and restoring, on every back end."""

from contextlib import suppress

import numpy as np
import pytest

import simulator
from engine.loading import DENSE, HYBRID, KINDS, words
from harness import Backend, error, feed
from orlop import _core
from orlop.errors import ContextError, UsageError
from orlop.runtime import Cpu, Settings, Stage, Virtual
from planner.samples import program

SPARSE = "qwen3.8-flash-next"
CPU = Backend("cpu", Cpu(), Virtual(), compiler=None)
TOKENS = words(0, 150)


def placements(backend, preset):
    layers = len(program(preset).layers)
    whole = [Stage(backend.card, (0, layers), cached_layers=tuple(range(layers)))]
    split = [Stage(backend.card, (0, 1)), Stage(backend.card, (1, layers))]
    return whole, split


def contents(saved):
    return saved.read(0, saved.size_bytes)


def next_logits(runtime, sequence):
    runtime.submit([(sequence, [7], 1)])
    return runtime.logits()


@pytest.mark.parametrize("preset", [*KINDS, SPARSE])
def test_copies_of_a_scattered_sequence_go_on_with_the_same_bits(backend, preset):
    if backend.simulated:
        pytest.skip("too slow; test_saved_bytes_survive_every_road covers the kernel")
    settings = Settings(640, chunk=128, sequences=4, exact=True)
    whole, split = placements(backend, preset)
    with backend.start(program(preset), settings, *whole) as runtime:
        runtime.open_store(64 << 20)
        runtime.submit([(3, TOKENS[:101], 0)])
        expected_early = next_logits(runtime, 3)
        for first, end in ((0, 50), (50, 101), (101, 150)):
            early = runtime.save_state(0) if first == 101 else None
            runtime.submit([(1, words(end, 40), 0), (0, TOKENS[first:end], 0)])
        pages, state = runtime.save_pages(0), runtime.save_state(0)

        runtime.share(0, 1, 150, None)
        runtime.share(0, 2, 101, early)
        assert runtime.used_tokens([0, 1]) == 300 - runtime.shareable_tokens(150) < 300
        np.testing.assert_array_equal(next_logits(runtime, 2), expected_early)
        # Going back into a shared page, and writing there, must leave the other owner alone.
        runtime.share(0, 0, 101, early)
        np.testing.assert_array_equal(next_logits(runtime, 0), expected_early)
        expected = next_logits(runtime, 1)
        runtime.restore(3, TOKENS, pages, state)
        np.testing.assert_array_equal(next_logits(runtime, 3), expected)
        for sequence in range(4):
            runtime.truncate(sequence, 0)
        assert runtime.stats()["kv_bytes"] == [0]

    with backend.start(program(preset), settings, *split) as runtime:
        runtime.submit([(0, TOKENS[:128], 0)])
        runtime.submit([(0, TOKENS[128:], 0)])
        np.testing.assert_array_equal(next_logits(runtime, 0), expected)
        loose = [loosened(contents(saved)) for saved in (pages, state, early)]
        runtime.restore(1, TOKENS, loose[0], loose[1])
        runtime.restore(2, TOKENS[:101], loose[0], loose[2])
        np.testing.assert_array_equal(next_logits(runtime, 1), expected)
        np.testing.assert_array_equal(next_logits(runtime, 2), expected_early)


def loosened(data):
    copy = _core.Saved(len(data))
    copy.write(0, data)
    return copy


@pytest.mark.parametrize(("preset", "pin_limit_bytes"), [(DENSE, None), (HYBRID, 0)])
def test_saved_bytes_survive_every_road(backend, preset, pin_limit_bytes):
    settings = Settings(256, chunk=64, sequences=2, pin_limit_bytes=pin_limit_bytes)
    layers = len(program(preset).layers)
    stages = [Stage(Cpu(), (0, 1)), Stage(backend.card, (1, layers))]
    with backend.start(program(preset), settings, *stages) as runtime:
        runtime.open_store(16 << 20)
        data = [np.random.default_rng(0).bytes(size) for size in runtime.saved_bytes(100)]
        pinned_bytes = runtime.stats()["pinned_bytes"]
        runtime.restore(0, TOKENS[:100], *(runtime.adopt(loosened(part)) for part in data))
        runtime.share(0, 1, 100, None)
        runtime.truncate(0, 0)
        for loose in (False, True):
            saved = runtime.save_pages(1, loose=loose), runtime.save_state(1, loose=loose)
            assert list(map(contents, saved)) == data
        assert (runtime.stats()["pinned_bytes"] > pinned_bytes) == (pin_limit_bytes is None)


@pytest.mark.parametrize("free_mib", [1, 16])
def test_the_store_is_pinned_only_if_the_card_has_room_to_map_it(backend, free_mib):
    if not backend.simulated:
        pytest.skip("only a simulated card can be shrunk")
    with backend.start(program(DENSE), Settings(256, chunk=64)) as runtime:
        held = simulator.held()
        simulator.install(memory_bytes=held["device_bytes"] + (free_mib << 20))
        runtime.open_store(16 << 20)
        data = [np.random.default_rng(0).bytes(size) for size in runtime.saved_bytes(100)]
        runtime.restore(0, TOKENS[:100], *(runtime.adopt(loosened(part)) for part in data))
        assert contents(runtime.save_pages(0)) == data[0]
        assert (simulator.held()["pinned_bytes"] > held["pinned_bytes"]) == (free_mib > 8)


def test_the_store_shares_earlier_copies_and_keeps_to_its_budget():
    with start_on_cpu(DENSE) as runtime:
        page_bytes = runtime.saved_bytes(1)[0]
        runtime.open_store(4 * page_bytes)
        runtime.submit([(0, TOKENS[:100], 0)])
        first = runtime.save_pages(0)
        runtime.submit([(0, TOKENS[100:], 0)])
        assert runtime.save_pages(0) is None
        second = runtime.save_pages(0, first, 100)
        assert contents(second) == contents(runtime.save_pages(0, loose=True))
        assert (runtime.stored_bytes(), runtime.prepare_store(1)) == (4 * page_bytes, False)
        del first, second
        assert runtime.stored_bytes() == 0


def start_on_cpu(preset, context=200):
    return CPU.start(program(preset), Settings(context, chunk=200, sequences=3, exact=True))


def test_a_refused_call_changes_nothing():
    with start_on_cpu(HYBRID) as runtime:
        runtime.submit([(0, TOKENS, 0), (1, TOKENS[:9], 0)])
        pages, state = runtime.save_pages(0, loose=True), runtime.save_state(0, loose=True)
        for refusal, call in (
            (UsageError, lambda: runtime.share(0, 1, 100, None)),
            (UsageError, lambda: runtime.share(0, 1, 151, state)),
            (UsageError, lambda: runtime.share(0, 1, 100, pages)),
            (UsageError, lambda: runtime.share(0, 3, 150, None)),
            (UsageError, lambda: runtime.restore(1, TOKENS * 2, pages, state)),
            (UsageError, lambda: runtime.restore(1, TOKENS, pages, None)),
            (UsageError, lambda: runtime.restore(1, [10**6], pages, state)),
            (UsageError, lambda: pages.write(pages.size_bytes, b"x")),
            (ContextError, lambda: runtime.restore(1, TOKENS, pages, state)),
            (ContextError, lambda: runtime.share(0, 1, 127, state)),
        ):
            with pytest.raises(refusal):
                call()
        assert [runtime.length(sequence) for sequence in range(3)] == [150, 9, 0]


def test_the_outputs_of_a_mixed_step_are_gathered_in_order():
    with start_on_cpu(DENSE) as runtime:
        spans = [(0, TOKENS[:9], 1), (1, TOKENS[9:10], 1), (2, TOKENS[10:30], 1)]
        expected = []
        for span in spans:
            runtime.submit([span])
            expected.append(runtime.logits()[0])
            runtime.truncate(span[0], 0)
        runtime.submit(spans)
        np.testing.assert_array_equal(runtime.logits(), expected)


@pytest.mark.parametrize("preset", [*KINDS, SPARSE])
@pytest.mark.parametrize("where", ["quota", "leaves", "unpinned"])
def test_random_copies_with_kv_on_the_host_change_no_bit(preset, where):
    """Every sequence holds a prefix of one text, so one plain run gives all the answers."""
    text, random = words(1, 420), np.random.default_rng(len(preset) + len(where))
    with start_on_cpu(preset, context=len(text)) as plain:
        expected = feed(plain, text, [140, 140, 140])
    pin_limit_bytes = 0 if where == "unpinned" else None
    settings = Settings(900, 64, sequences=3, exact=True, pin_limit_bytes=pin_limit_bytes)
    layers = tuple(range(len(program(preset).layers)))
    stage = Stage(
        Virtual(delay_seed=1),
        (0, len(layers)),
        kv_slabs=0,
        host_kv_layers=layers if where == "leaves" else (),
        host_layers=layers[:1] if where == "quota" else (),
    )
    with CPU.start(program(preset), settings, stage) as runtime:
        runtime.open_store(1 << 30)
        states, longest, spilled = {}, (0, None), False
        for _ in range(16):
            lengths = [runtime.length(sequence) for sequence in range(3)]
            counts = random.integers(1, 22, 3) if max(lengths) > 250 else [60, 2, 2]
            spans = [(s, text[lengths[s] :][: counts[s]], 1) for s in range(3) if lengths[s] < 420]
            if runtime.used_tokens(range(3)) + 64 <= settings.context:
                runtime.submit(spans)
                rows = [lengths[sequence] + len(tokens) - 1 for sequence, tokens, _ in spans]
                np.testing.assert_array_equal(runtime.logits(), expected[rows])
            spilled |= any(runtime.stats()["host_kv_bytes"])
            length = runtime.length(0)
            states[length] = runtime.save_state(0)
            if length > longest[0]:
                longest = length, runtime.save_pages(0, longest[1], longest[0])
            if length > 250:
                source, target = random.integers(3, size=2)
                length = random.choice(list(states))
                with suppress(ContextError):
                    if length <= runtime.length(source) and random.random() < 0.6:
                        runtime.share(source, target, length, states[length])
                    elif random.random() < 0.5:
                        runtime.share(0, target, runtime.length(0), None)
                    else:
                        runtime.restore(target, text[:length], longest[1], states[length])
        assert spilled
        for sequence in range(3):
            runtime.truncate(sequence, 0)
        assert not any(runtime.stats()["kv_bytes"] + runtime.stats()["host_kv_bytes"])


@pytest.mark.parametrize("preset", KINDS)
def test_a_mixed_step_over_shared_host_pages_is_close_to_separate_ones(backend, preset):
    """Without `exact`, so with the prefill kernels and the CPU's share of host pages."""
    if backend.simulated and preset != DENSE:
        pytest.skip("too slow for the simulator")
    layers = tuple(range(len(program(preset).layers)))
    stage = Stage(backend.card, (0, len(layers)), host_kv_layers=layers)
    text, length = words(2, 160), 130
    with start_on_cpu(preset) as plain:
        expected = feed(plain, text[:length], [length])
        saved = plain.save_pages(0, loose=True), plain.save_state(0, loose=True)
        expected = np.concatenate([expected, feed(plain, text[length:], [30])])
    with backend.start(program(preset), Settings(400, 64, sequences=3), stage) as runtime:
        runtime.restore(0, text[:length], *saved)
        for target in (1, 2):
            runtime.share(0, target, length, None)
        for counts in ((1, 1, 1), (1, 20, 3), (1, 1, 1)):
            spans = [(s, text[runtime.length(s) :][:count], 1) for s, count in enumerate(counts)]
            runtime.submit(spans)
            rows = [runtime.length(sequence) - 1 for sequence in range(3)]
            assert error(runtime.logits(), expected[rows]) < 0.1
