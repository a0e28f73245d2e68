"""Plans for one to four cards, carried out by the runtime."""

from dataclasses import replace

import numpy as np
import pytest

from harness import feed
from orlop.loading import Model
from orlop.planner import Constraints, Workload, make_plan
from planner.samples import DENSE, EXPERTS, HYBRID, WINDOWED, card, desktop, folder
from synth_gguf.models import PRESETS, shrink
from synth_gguf.write import write_model

# What each number of cards keeps on the host, so that the splits also differ in that.
PLACEMENTS = {
    1: {},
    2: {"host_expert_layers": 3},
    3: {"kv_gpu_layers": 0},
    4: {"host_dense_layers": 2, "host_expert_layers": 99, "kv_gpu_layers": 1},
}


@pytest.mark.parametrize("preset", [DENSE, EXPERTS, HYBRID, WINDOWED])
def test_exact_logits_are_the_same_on_one_to_four_cards_and_pools_are_as_planned(backend, preset):
    if backend.simulated and preset != EXPERTS:
        pytest.skip("too slow to build for the simulator")
    shape, path = shrink(PRESETS[preset]), folder() / f"split-{preset}.gguf"
    write_model(path, preset, replace(shape, layers=max(shape.layers, 4)), True, 0, hollow=False)
    model = Model.open(path).dry_run
    count, steps = (8, [6]) if backend.simulated else (150, [70, 70, 5])
    tokens = np.random.default_rng(0).integers(1000, size=count)

    results = []
    for cards, limits in PLACEMENTS.items():
        machine = desktop(*[replace(card(2), device=backend.card)] * cards)
        limits = Constraints(threads=2, chunk=steps[0], shares=(1,) * cards, **limits)
        layout = make_plan(model, machine, Workload(count, exact=True), limits).layout
        assert [part.gpu for part in layout.parts] == list(range(cards))
        stages = [part.stage for part in layout.parts]
        with backend.start(model.program, layout.settings, *stages) as runtime:
            results.append(feed(runtime, tokens, steps))
            stats = runtime.stats()
        assert stats["pool_bytes"] == [part.pool_bytes for part in layout.parts]
        assert stats["arena_bytes"] == pytest.approx(layout.arena_bytes, rel=0.05)
        assert stats["arena_bytes"] <= layout.arena_bytes
        assert sum(stats["host_kv_bytes"]) <= sum(p.sizes.host_kv_bytes for p in layout.parts)
        assert stats["pinned_bytes"] <= layout.pinned_bytes
    assert np.isfinite(results[0]).all()
    for logits in results[1:]:
        np.testing.assert_array_equal(logits, results[0])
