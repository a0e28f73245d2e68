"""Experts that neither VRAM nor host memory holds, and that are read from the file."""

from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from harness import feed
from orlop.errors import UsageError
from orlop.files import open_model
from orlop.machine.compile import compile_units
from orlop.models import build
from orlop.runtime import DryRun, Settings, Stage, Virtual, start
from synth_gguf.models import PRESETS, Experts, shrink
from synth_gguf.write import write_model

LAYERS = tuple(range(8))
EXPERTS = 48
TOKENS = np.random.default_rng(0).integers(200, size=140).tolist()
STEPS = [64, 1, 1, 5, 40, 2]
SETTINGS = Settings(context=192, chunk=64, threads=2, exact=True)


def write(path):
    model = replace(shrink(PRESETS["qwen3-30b-a3b"]), layers=8, experts=Experts(EXPERTS, 3, 256))
    write_model(path, "synthetic", model, skewed=True, seed=0, hollow=False)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return DryRun(build(open_model(write(tmp_path_factory.mktemp("tiers") / "model.gguf"))))


def tiered(model, card, share, settings=SETTINGS):
    """With this share of the experts in memory, of which a third is in VRAM."""
    stage = Stage(card, (0, len(LAYERS)), cached_layers=LAYERS, read_ahead=True)
    sizes = model.sizes(settings, stage)
    slabs = int(share / 3 * sizes.all_experts_slabs)
    host_bytes = int(2 * share / 3 * sizes.experts_bytes)
    return replace(stage, cache_limit_slabs=slabs, host_experts_bytes=host_bytes)


def skip_simulator(backend):
    if backend.simulated:
        pytest.skip("too slow for the simulator")


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_exact_logits_do_not_depend_on_what_is_in_memory(backend, model, share):
    skip_simulator(backend)
    with backend.start(model.program, SETTINGS, Stage(backend.card, (0, len(LAYERS)))) as runtime:
        expected = feed(runtime, TOKENS, STEPS)
    stage = tiered(model, backend.card, share)
    with backend.start(model.program, SETTINGS, stage) as runtime:
        np.testing.assert_array_equal(feed(runtime, TOKENS, STEPS), expected)
        stats = runtime.stats()
    in_memory_bytes = stats["arena_bytes"] + stats["expert_cache_bytes"][0]
    assert in_memory_bytes <= 1.05 * share * model.sizes(SETTINGS, stage).experts_bytes
    assert stats["disk_bytes"] > 0


def test_experts_are_read_from_every_part_of_a_split_model(model, tmp_path):
    whole = gguf.GGUFReader(write(tmp_path / "whole.gguf"))
    architecture = whole.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", architecture, split_max_tensors=7)
    for name, field in whole.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    split = DryRun(build(open_model(min(tmp_path.glob("m-*.gguf")))))

    logits = []
    for each in (model, split):
        with closing(start(each, SETTINGS, [tiered(each, Virtual(), 0.1)], compile_units)) as run:
            logits.append(feed(run, TOKENS, STEPS))
            assert run.stats()["disk_bytes"] > 0
    np.testing.assert_array_equal(*logits)


def test_the_cpu_computes_what_the_drive_brings_and_most_of_it_is_foretold(backend, model):
    skip_simulator(backend)
    settings = replace(SETTINGS, exact=False)
    with backend.start(model.program, settings, Stage(backend.card, (0, len(LAYERS)))) as runtime:
        expected = feed(runtime, TOKENS, STEPS)
    with backend.start(model.program, settings, tiered(model, backend.card, 0.4)) as runtime:
        found, stats = feed(runtime, TOKENS, STEPS), runtime.stats()
    assert np.median(np.std(found - expected, axis=1)) < 0.03 * expected.std()
    assert min(stats["disk_bytes"], stats["cpu_bytes"]) > 0
    assert stats["predicted_hits"] > 0.5 * stats["predicted_experts"] > 0


def test_a_prompt_reads_each_expert_at_most_once_and_leaves_the_host_tier_as_it_was(backend, model):
    skip_simulator(backend)
    stage = replace(tiered(model, backend.card, 0.75), cache_limit_slabs=0)
    sizes, read_bytes = model.sizes(SETTINGS, stage), []
    with backend.start(model.program, SETTINGS, stage) as runtime:
        for _ in range(3):
            runtime.reset_stats()
            runtime.submit([(0, TOKENS[:64], 1)])
            read_bytes.append(runtime.stats()["disk_bytes"])
    # Half is on the host, of which the reads pass through a fifth.
    assert len(set(read_bytes)) == 1
    assert 0.5 <= read_bytes[0] / sizes.experts_bytes < 0.6


def test_popularity_makes_the_next_run_start_warm(backend, model):
    skip_simulator(backend)
    stage, runs, popularity = tiered(model, backend.card, 0.5), [], []
    for _ in range(2):
        runtime = start(model, SETTINGS, [stage], backend.compiler, popularity=popularity)
        feed(runtime, TOKENS[:4], [])
        runs.append(runtime.stats())
        feed(runtime, TOKENS[4:], [64, 64])
        popularity = runtime.popularity()
        runtime.close()
    assert runs[1]["disk_bytes"] < runs[0]["disk_bytes"] / 2
    assert runs[1]["expert_hits"] > runs[0]["expert_hits"]


@pytest.mark.parametrize("row", [[1.0], [np.nan] * EXPERTS, [-1.0] * EXPERTS])
def test_popularity_that_is_no_count_for_each_expert_is_refused(backend, model, row):
    skip_simulator(backend)
    with pytest.raises(UsageError, match="popularity of layer 0"):
        start(model, SETTINGS, [tiered(model, backend.card, 1)], backend.compiler, popularity=[row])
