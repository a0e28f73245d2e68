"""Cards with no layers, which hold some of a stage's experts and compute them."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import simulator
from harness import feed
from orlop import _core
from orlop.errors import DeviceError, DeviceLostError, Error, UsageError
from orlop.files import open_model
from orlop.models import build
from orlop.runtime import Cpu, Cuda, DryRun, ExpertCard, Settings, Slice, Stage, Virtual, start
from synth_gguf.models import PRESETS, Experts, shrink
from synth_gguf.write import write_model

LAYERS = tuple(range(4))
TOKENS = np.random.default_rng(0).integers(200, size=160).tolist()
STEPS = [64, 1, 1, 5, 16, 30, 2, 3]
EXACT = Settings(context=256, chunk=64, sequences=3, exact=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts come in two sizes."""
    path = tmp_path_factory.mktemp("cards") / "model.gguf"
    shape = replace(shrink(PRESETS["qwen3-30b-a3b"]), layers=4, experts=Experts(48, 3, 256))
    write_model(path, "synthetic", shape, skewed=True, seed=0, hollow=False)
    return DryRun(build(open_model(path)))


@pytest.fixture
def backend(backend, request):
    if backend.simulated != ("simulated" in request.function.__name__):
        pytest.skip("the simulator runs one kernel at a time, so it can play only one of the cards")
    return backend


def placed(model, card, *shares, own=0.15, host=None, layers=LAYERS):
    """`own` and `shares` are the parts of all experts that each card has room for."""
    stage = Stage(card, (layers[0], layers[-1] + 1), cached_layers=layers, read_ahead=True)
    sizes = model.sizes(EXACT, stage)
    return replace(
        stage,
        cache_limit_slabs=int(own * sizes.all_experts_slabs),
        host_experts_bytes=host and int(host * sizes.experts_bytes),
        expert_cards=tuple(ExpertCard(card, int(each * sizes.experts_bytes)) for each in shares),
    )


def converse(runtime):
    """Prompts, a reply, a verify step and several sequences at once."""
    logits = [feed(runtime, TOKENS, STEPS)]
    runtime.submit([(0, TOKENS[:4], 4)], verify=True)
    logits.append(runtime.logits())
    runtime.commit([2])
    for token in TOKENS[:4]:
        runtime.submit([(sequence, [token + sequence], 1) for sequence in range(3)])
        logits.append(runtime.logits())
    return np.concatenate(logits)


def run(backend, model, settings, *stages):
    with backend.start(model.program, settings, *stages) as runtime:
        return converse(runtime), runtime.stats()


def assert_close(found, expected):
    """Rounding may change a pick here and there."""
    assert np.isfinite(found).all()
    assert np.median(np.std(found - expected, axis=1)) < 0.03 * expected.std()


def resident(card):
    return Stage(card, (0, len(LAYERS)), slabs=400)


def roomy(stage):
    return replace(stage, slabs=400)


ROLES = {
    "one expert card": lambda model, card: [placed(model, card, 0.4)],
    "two expert cards": lambda model, card: [placed(model, card, 0.2, 0.3)],
    "all on the expert card": lambda model, card: [placed(model, card, 1.0, own=0)],
    "with the drive": lambda model, card: [placed(model, card, 0.3, host=0.3)],
    "with weights on the host": lambda model, card: [
        replace(placed(model, card, 0.4), host_layers=(1, 2))
    ],
    "beside a layer split": lambda model, card: [
        placed(model, card, layers=LAYERS[:2]),
        placed(model, card, 0.5, layers=LAYERS[2:]),
    ],
}


@pytest.mark.parametrize("role", ROLES)
def test_exact_logits_do_not_depend_on_the_cards_roles(backend, model, role):
    expected, _ = run(backend, model, EXACT, resident(backend.card))
    found, stats = run(backend, model, EXACT, *map(roomy, ROLES[role](model, backend.card)))
    np.testing.assert_array_equal(found, expected)
    assert stats["expert_card_hits"] > 0.05 * stats["expert_uses"]


def test_exact_logits_are_the_same_on_slices_of_a_gpu(backend, model):
    if not isinstance(backend.card, Cuda):
        pytest.skip("needs an NVIDIA GPU")
    half = _core.gpu(0)["multiprocessors"] // 8 * 2
    first, second = (replace(backend.card, slice=Slice(n * half, half, 2)) for n in range(2))
    stage = placed(model, second, 0.4)
    expected, _ = run(backend, model, EXACT, resident(backend.card))
    found, stats = run(backend, model, EXACT, roomy(replace(stage, device=first)))
    np.testing.assert_array_equal(found, expected)
    assert stats["expert_card_hits"] > 0


@pytest.mark.parametrize(
    ("simulated", "exact"), [("own", True), ("expert", True), ("expert", False)]
)
def test_a_simulated_card_works_with_a_virtual_one(backend, model, simulated, exact):
    settings, steps = replace(EXACT, exact=exact, sequences=1), [1, 3, *[20] * (not exact)]
    tokens = TOKENS[: sum(steps) + 1]
    with backend.start(model.program, settings, resident(Virtual())) as runtime:
        expected = feed(runtime, tokens, steps)
    own, card = (Cuda(), Virtual()) if simulated == "own" else (Virtual(), Cuda())
    simulator.play_windows()
    simulator.detach_graphs()
    stage = replace(placed(model, card, 0.6), device=own)
    with backend.start(model.program, settings, stage) as runtime:
        found, stats = feed(runtime, tokens, steps), runtime.stats()
    assert_close(found, expected)
    assert stats["expert_card_hits"] > 0


@pytest.mark.parametrize("host", [None, 0.4])
def test_a_simulated_card_that_fails_costs_one_step_or_is_named(backend, model, host):
    settings = replace(EXACT, sequences=1)
    stage = replace(placed(model, Cuda(), 0.3, host=host), device=Virtual())
    simulator.detach_graphs()
    # The simulator counts a module with a fence as leaked only from its second load on.
    with backend.start(model.program, settings, stage):
        pass
    before = simulator.held()
    with backend.start(model.program, settings, stage) as runtime:
        simulator.fail()
        expected, calls = feed(runtime, TOKENS[:3], []), simulator.calls()
        for name in ("cuStreamSynchronize", "cuGraphLaunch", "cuStreamQuery"):
            runtime.truncate(0, 0)
            simulator.fail(calls.index(name))
            with pytest.raises(DeviceError):
                feed(runtime, TOKENS[:3], [])
            runtime.truncate(0, 0)
            assert_close(feed(runtime, TOKENS[:3], []), expected)
        simulator.fail(calls.index("cuStreamQuery"), sticks=True)
        with pytest.raises(DeviceLostError) as lost:
            feed(runtime, TOKENS[:3], [])
    assert lost.value.device == 0
    assert simulator.held() == before


@pytest.mark.parametrize("host", [None, 0.4])
def test_the_cards_and_the_cpu_share_a_layer(backend, model, host):
    settings = replace(EXACT, exact=False)
    stage = replace(placed(model, backend.card, 0.2, 0.2, host=host), link_gbs=0.01)
    expected, _ = run(backend, model, settings, resident(backend.card))
    found, stats = run(backend, model, settings, roomy(stage))
    assert_close(found, expected)
    assert stats["expert_hits"] > stats["expert_card_hits"] > 0 < stats["cpu_bytes"]


def test_a_step_that_the_drive_fails_leaves_no_card_waiting(backend, model, tmp_path):
    path = Path(shutil.copy(model.program.files[0], tmp_path))
    stage = placed(model, backend.card, 0.2, host=0.2)
    with backend.start(build(open_model(path)), EXACT, stage) as runtime:
        feed(runtime, TOKENS[:2], [])
        held = runtime.stats()["expert_card_bytes"]
        os.truncate(path, path.stat().st_size // 2)
        for _ in range(2):
            with pytest.raises(Error, match=path.stem):
                feed(runtime, TOKENS, [])
        assert runtime.stats()["expert_card_bytes"][0] > held[0] / 2


def test_a_card_follows_the_conversation_and_a_prompt_leaves_it_full(backend, model):
    stage, rates = placed(model, backend.card, 0.3, own=0), []
    with backend.start(model.program, EXACT, stage) as runtime:
        for _ in range(2):
            runtime.reset_stats()
            feed(runtime, TOKENS[:3], [])
            rates.append(runtime.stats()["expert_card_hits"] / runtime.stats()["expert_uses"])
            feed(runtime, TOKENS[3:100], [64])
            (held_bytes,) = runtime.stats()["expert_card_bytes"]
            assert 0.9 < held_bytes / stage.expert_cards[0].cache_bytes <= 1
    assert rates[1] > rates[0] + 0.25


def test_all_tiers_add_up_and_popularity_fills_them_with_the_best_first(backend, model):
    stage = placed(model, backend.card, 0.45, own=0.2, host=0.45)
    with backend.start(model.program, EXACT, roomy(stage)) as runtime:
        feed(runtime, TOKENS[:128], [64, 64])
        popularity = runtime.popularity()
    loaded = start(model, EXACT, [roomy(stage)], backend.compiler, popularity=popularity)
    with closing(loaded) as runtime:
        feed(runtime, TOKENS[:4], [])
        stats = runtime.stats()
    assert stats["disk_bytes"] == 0
    assert stats["expert_hits"] > 0.75 * stats["expert_uses"]
    assert stats["expert_hits"] > 2 * stats["expert_card_hits"] > 0


@pytest.mark.parametrize(
    "change",
    [
        {"cached_layers": ()},
        {"device": Cpu()},
        {"expert_cards": (ExpertCard(Cpu(), 1 << 20),)},
        {"expert_cards": (ExpertCard(Virtual(), 1 << 20, link_gbs=0),)},
        {"expert_cards": (ExpertCard(Virtual(), 1 << 63),)},
    ],
)
def test_an_expert_card_that_cannot_work_is_refused(model, change):
    with pytest.raises(UsageError, match="an expert card is"):
        model.sizes(EXACT, replace(placed(model, Virtual(), 0.4), **change))
