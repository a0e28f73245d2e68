"""Windows' driver model, and a card without tensor cores, as the simulator plays them."""

import numpy as np
import pytest

import simulator
from harness import Backend, error, feed
from orlop.engine import load_engine
from orlop.errors import DeviceError, OutOfMemoryError
from orlop.loading import Job, Model
from orlop.machine import MIB, cards, host, spill
from orlop.planner import Constraints, Workload
from orlop.runtime import Cuda, DryRun, Settings, Stage
from planner.samples import DENSE, EXPERTS, program, tiny

TOKENS = np.random.default_rng(0).integers(200, size=134).tolist()
SLOW_KHZ = 40
"""A clock at which a tiny model's steps take seconds."""
PEAK_FLOPS = 4 * 512 * SLOW_KHZ * 1e3
LINK_BYTES_PER_CLOCK = 1.5

pytestmark = pytest.mark.usefixtures("simulated_cards")
SIMULATED = Backend("simulated", Cuda(), Cuda(), simulator.compile_units)


def run(preset, steps, count, exact=False, **fields):
    """The logits of the first `count` tokens, and the runtime's counts."""
    model = program(preset)
    layers = tuple(range(len(model.layers)))
    fields = {name: layers if value is all else value for name, value in fields.items()}
    settings = Settings(context=len(TOKENS), chunk=max(steps), exact=exact)
    with SIMULATED.start(model, settings, Stage(Cuda(), (0, len(layers)), **fields)) as runtime:
        return feed(runtime, TOKENS[:count], steps), runtime.stats()


@pytest.mark.parametrize(
    ("preset", "steps", "fields"),
    [
        (EXPERTS, [4], {"cached_layers": all}),
        (EXPERTS, [8], {"cached_layers": all, "rows_on_demand": 4}),
        (DENSE, [4], {"host_layers": all, "cache_limit_slabs": 0}),
        (DENSE, [66], {"host_kv_layers": all}),
    ],
    ids=["experts on demand", "streamed experts", "host weights", "host KV"],
)
def test_held_work_and_mapped_addresses_change_no_answer(preset, steps, fields):
    expected, _ = run(preset, steps, steps[0] + 3)
    simulator.play_windows()
    found, stats = run(preset, steps, steps[0] + 3, **fields)
    assert stats["link_bytes"] + stats["cpu_bytes"] > 0
    assert error(found, expected) < 0.05


def test_launches_are_flushed_before_the_host_waits():
    simulator.play_windows()
    simulator.shortest_hold_s()
    assert run(EXPERTS, [1], 4, cached_layers=all)[1]["expert_uses"] > 0
    # Without a flush, every graph would wait for the worker's first check, after 0.1 s.
    assert simulator.shortest_hold_s() < 0.1


def test_what_the_pin_limit_leaves_out_is_still_computed():
    expected, stats = run(EXPERTS, [4], 7, cached_layers=all)
    limit_bytes = stats["pinned_bytes"] // 2 + staging_bytes(EXPERTS, 4)
    simulator.play_windows(pin_limit_bytes=limit_bytes)
    found, limited = run(EXPERTS, [4], 7, cached_layers=all)
    assert 0 < limited["pinned_bytes"] <= stats["pinned_bytes"] // 2
    assert error(found, expected) < 0.05


def staging_bytes(preset, chunk):
    layers = tuple(range(len(program(preset).layers)))
    stage = Stage(Cuda(), (0, len(layers)), cached_layers=layers)
    return DryRun(program(preset)).sizes(Settings(len(TOKENS), chunk), stage).staging_bytes + 4096


def test_a_pool_that_would_spill_is_refused():
    simulator.install(memory_bytes=64 << 10)
    simulator.play_windows()
    with pytest.raises(OutOfMemoryError):
        run(DENSE, [4], 4)


def test_a_plan_leaves_what_other_programs_hold_and_a_later_spill_is_told_once(monkeypatch, caplog):
    total_bytes, others_bytes = 1024 * MIB, 300 * MIB
    simulator.install(memory_bytes=total_bytes)
    simulator.play_windows(others_bytes=others_bytes)
    used = lambda: {"50" * 16: min(simulator.wanted_bytes(), total_bytes)}  # noqa: E731
    monkeypatch.setattr(cards, "_used_bytes", used)
    monkeypatch.setattr(host, "has_wddm", lambda: True)
    monkeypatch.setattr(spill, "PERIOD_S", 0)
    (card,) = cards.find_cards()
    assert card.facts["free_bytes"] == total_bytes - others_bytes

    rates = {"bandwidth_gbs": 1e5, "link_gbs": 1e3, "pageable_link_gbs": 1e3}
    monkeypatch.setattr("orlop._core.measure_gpu", lambda _: rates)
    job = Job.from_files(Workload(64), Constraints(chunk=4, gpu_layers=99, threads=1))
    with load_engine(Model.open(tiny(DENSE)), job) as engine:
        for others_bytes, warnings in ((300 * MIB, 0), (total_bytes, 1), (total_bytes, 1)):
            simulator.play_windows(others_bytes=others_bytes)
            engine.generate([7, 8], max_tokens=3, temperature=0)
            assert caplog.text.count("GPU 0 is full") == warnings


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("preset", [DENSE, EXPERTS])
def test_a_slow_card_gets_short_pieces_and_the_same_answers(preset, exact):
    expected, _ = run(preset, [9, 120], 130, exact)
    simulator.describe(clock_khz=SLOW_KHZ)
    simulator.play_windows(tensor_flops_per_s=PEAK_FLOPS)
    before = simulator.tensor_flops()
    found, _ = run(preset, [9, 120], 130, exact)
    assert exact or simulator.tensor_flops() - before > 2 * PEAK_FLOPS
    # A flipped choice of expert moves a few rows far.
    assert np.median(np.std(found - expected, axis=1)) <= (not exact) * 0.03 * expected.std()
    assert not exact or (found == expected).all()


def test_a_slow_card_fetches_experts_a_few_at_a_time():
    expected, _ = run(EXPERTS, [4], 5, exact=True)
    simulator.describe(clock_khz=SLOW_KHZ)
    found, stats = run(EXPERTS, [4], 5, exact=True, cached_layers=all)
    assert stats["link_bytes"] > 5 * SLOW_KHZ * 1e3, "the link was busy for seconds"
    np.testing.assert_array_equal(found, expected)


def test_a_slow_card_saves_and_restores_a_sequence_in_short_pieces():
    simulator.describe(clock_khz=SLOW_KHZ)
    simulator.play_windows()
    model = program(DENSE)
    stage = Stage(Cuda(), (0, len(model.layers)))
    with SIMULATED.start(model, Settings(len(TOKENS), chunk=128, exact=True), stage) as runtime:
        runtime.open_store(64 * MIB)
        feed(runtime, TOKENS[:128], [128])
        link_s = runtime.saved_bytes(128)[0] / (LINK_BYTES_PER_CLOCK * SLOW_KHZ * 1e3)
        assert link_s > 2
        state = runtime.save_state(0)
        simulator.fail()
        pages = runtime.save_pages(0)
        saving = simulator.calls()
        expected = feed(runtime, TOKENS[128:129], [1])
        simulator.fail()
        runtime.restore(0, TOKENS[:128], pages, state)
        for calls in (saving, simulator.calls()):
            assert sum("Launch" in call for call in calls) >= link_s
        np.testing.assert_array_equal(feed(runtime, TOKENS[128:129], [1]), expected)


def test_a_card_that_is_far_slower_than_it_says_is_reset():
    simulator.play_windows(tensor_flops_per_s=PEAK_FLOPS)
    with pytest.raises(DeviceError, match="watchdog"):
        run(DENSE, [120], 120)


@pytest.mark.parametrize("preset", [EXPERTS, "deepseek2-v3"])
def test_a_gtx_16_card_multiplies_by_weights_without_tensor_cores(preset):
    runs = []
    for name in ("Simulated", "NVIDIA GeForce GTX 1660 SUPER"):
        simulator.describe(name)
        before = simulator.tensor_flops()
        runs.append((run(preset, [40], 41)[0], simulator.tensor_flops() - before))
    (expected, all_flops), (found, attention_flops) = runs
    assert np.median(np.std(found - expected, axis=1)) < 0.03 * expected.std()
    assert attention_flops < all_flops / 4
