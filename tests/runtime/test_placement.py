"""Where weights live changes the speed, and never the answer."""

from dataclasses import replace

import numpy as np
import pytest

from harness import feed
from orlop.runtime import Cpu, DryRun, Settings, Stage

LAYERS = (0, 4)


def workload(backend):
    """Tokens, and steps that stream their experts, ask for them, and replay a recording."""
    count, steps = (32, [20, 7]) if backend.simulated else (230, [140, 40, 7, 2])
    return np.random.default_rng(0).integers(1000, size=count), steps


def settings_for(backend, **changes):
    tokens, steps = workload(backend)
    return Settings(**{"context": len(tokens), "chunk": steps[0], "threads": 2} | changes)


def cached(backend, program, settings, share, **changes):
    """A stage with about this share of the experts cached. Zero is the least that is planned."""
    stage = Stage(backend.card, LAYERS, cached_layers=tuple(range(*LAYERS)), **changes)
    sizes = DryRun(program).sizes(settings, stage)
    limit = max(round(share * sizes.all_experts_slabs), 2 * 3)
    return replace(stage, slabs=sizes.min_slabs + limit, cache_limit_slabs=limit)


def run(backend, program, settings, *stages):
    with backend.start(program, settings, *stages) as runtime:
        return feed(runtime, *workload(backend)), runtime.stats()


def typical_error(found, expected):
    """A flipped choice of expert moves a few positions far, so this takes the median."""
    assert np.isfinite(found).all()
    return np.median(np.std(found - expected, axis=1)) / expected.std()


def test_exact_logits_do_not_depend_on_the_cache(backend, program):
    settings = settings_for(backend, exact=True)
    resident, _ = run(backend, program, settings)
    hit_rates = []
    for share in (1, 1 / 3, 0):
        logits, stats = run(backend, program, settings, cached(backend, program, settings, share))
        assert np.array_equal(logits, resident)
        assert stats["cpu_bytes"] == 0
        hit_rates.append(stats["expert_hits"] / stats["expert_uses"])
    assert hit_rates[0] > 0.95 > hit_rates[1] > hit_rates[2]


@pytest.mark.parametrize(
    ("stage", "options"),
    [({"cache_limit_slabs": 0}, {}), ({}, {"pin_limit_bytes": 4 << 20})],
    ids=["no cache", "half pinned"],
)
def test_exact_logits_in_a_corner(backend, program, stage, options):
    settings = settings_for(backend, exact=True, **options)
    stage = replace(cached(backend, program, settings, 0), **stage)
    assert np.array_equal(
        run(backend, program, settings, stage)[0], run(backend, program, settings)[0]
    )


def test_exact_logits_do_not_depend_on_chunks_stages_or_neighbours(backend, program):
    tokens, _ = workload(backend)
    settings = settings_for(backend, exact=True, sequences=2, context=2 * len(tokens))
    expected, _ = run(backend, program, settings)
    stages = [Stage(backend.card, (0, 1), (0,)), Stage(backend.card, (1, 4), (2, 3))]
    with backend.start(program, settings, *stages) as runtime:
        ids, rows = tokens.tolist(), []
        for start, end in [(0, 5), (5, 6), (6, 7), (7, 16), (16, 17)]:
            runtime.submit([(0, ids[start + 9 : end + 9], 1), (1, ids[start:end], end - start)])
            rows.append(runtime.logits()[1:])
    assert np.array_equal(np.concatenate(rows), expected[:17])


@pytest.mark.parametrize(
    ("link_gbs", "cpu_gbs", "pin_limit_bytes", "roads"),
    [
        (1e6, 1e-3, None, {"link_bytes"}),
        (1e-6, 1e3, None, {"cpu_bytes"}),
        (30, 30, None, {"link_bytes", "cpu_bytes"}),
        (30, 30, 0, {"cpu_bytes"}),
    ],
    ids=["fast link", "slow link", "even", "unpinned"],
)
def test_misses_are_shared_with_the_cpu(
    backend, program, link_gbs, cpu_gbs, pin_limit_bytes, roads
):
    settings = settings_for(backend, cpu_gbs=cpu_gbs, pin_limit_bytes=pin_limit_bytes)
    stage = cached(backend, program, settings, 1 / 8, link_gbs=link_gbs)
    logits, stats = run(backend, program, settings, stage)
    assert typical_error(logits, run(backend, program, settings)[0]) < 0.03
    assert all(stats[road] > 0 for road in roads)
    if roads == {"link_bytes"}:
        assert stats["cpu_bytes"] < stats["link_bytes"] / 4


def test_layers_on_the_cpu_hand_over_to_the_card(backend, program):
    settings = settings_for(backend)
    expected, _ = run(backend, program, settings)
    for split in (2, 4):
        stages = Stage(Cpu(), (0, split)), Stage(backend.card, (split, 4))
        assert typical_error(run(backend, program, settings, *stages)[0], expected) < 0.03


def test_kv_takes_slabs_from_the_cache_and_gives_them_back(backend, program):
    settings = settings_for(backend, chunk=8)
    stage = replace(cached(backend, program, settings, 0), cache_limit_slabs=None)
    sizes = DryRun(program).sizes(settings, stage)
    with backend.start(program, settings, stage) as runtime:
        empty = runtime.stats()
        assert empty["pool_bytes"] == [sizes.fixed_bytes + stage.slabs * sizes.slab_bytes]
        assert empty["expert_cache_bytes"] == [stage.slabs * sizes.slab_bytes]
        feed(runtime, workload(backend)[0], [8, 8])
        full = runtime.stats()
        assert full["kv_bytes"] == [sizes.kv_slabs * sizes.slab_bytes]
        assert full["expert_cache_bytes"] == [(stage.slabs - sizes.kv_slabs) * sizes.slab_bytes]
        assert runtime.truncate(0, 0) == 0
        assert runtime.stats()["expert_cache_bytes"] == empty["expert_cache_bytes"]


@pytest.mark.parametrize(("tokens", "outputs"), [(9, 1), (25, 8), (31, 0)])
def test_a_long_prompt_flows_through_several_cards(backend, program, tokens, outputs):
    ids = workload(backend)[0][:32].tolist()
    settings = Settings(context=32, chunk=8, exact=True, threads=2)
    with backend.start(program, settings) as runtime:
        assert runtime.longest_span() == 8
        expected = feed(runtime, ids[: tokens + 1], [8])
    stages = [Stage(backend.card, (n, n + 1 + n // 2), (n,)) for n in (0, 1, 2)]
    with backend.start(program, settings, *stages) as runtime:
        runtime.submit([(0, ids[:tokens], outputs)])
        assert np.array_equal(runtime.logits(), expected[tokens - outputs : tokens])
        assert np.array_equal(feed(runtime, [ids[tokens]], []), expected[tokens:])
