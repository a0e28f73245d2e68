"""Experts' use counts are kept between runs, in the cache folder."""

from queue import SimpleQueue

import numpy as np
import pytest

from engine.loading import PATIENCE_S, Call, words
from orlop import runtime
from orlop.engine import load_engine
from orlop.loading import Job, Model, popularity
from orlop.planner import Constraints, Workload
from planner.samples import DENSE, EXPERTS, rig_file, tiny


@pytest.fixture
def starts(monkeypatch, tmp_path):
    """The popularity that each load was given."""
    monkeypatch.setenv("ORLOP_CACHE", str(tmp_path))
    seen, real = [], runtime.start

    def start(*arguments):
        seen.append(arguments[-1])
        return real(*arguments)

    monkeypatch.setattr(runtime, "start", start)
    return seen


def load(path, cached_layers=2):
    limits = Constraints(threads=1, host_expert_layers=cached_layers, shares=(1,))
    job = Job.from_files(Workload(128, exact=True), limits, emulate=rig_file(1 << 28))
    return load_engine(Model.open(path), job)


def answer(path, **how):
    with load(path, **how) as llm:
        return Call(llm, words(1, 12)).reply


def test_the_next_run_starts_from_them_and_answers_the_same(starts, tmp_path):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(tiny(EXPERTS).read_bytes())
    assert answer(tiny(EXPERTS)) == answer(copy)
    assert starts[0] == []
    assert all(sum(row) > 0 for row in starts[1][:2])
    assert not any(starts[1][2:])


def test_layers_that_one_run_keeps_in_vram_keep_their_counts(starts):
    for cached_layers in (2, 1, 2):
        answer(tiny(EXPERTS), cached_layers=cached_layers)
    assert starts[1][1] == []
    assert sum(starts[2][1]) > 0


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b + b"x", lambda b: b[::-1]])
def test_a_damaged_file_is_ignored_and_replaced(starts, tmp_path, damage):
    answer(tiny(EXPERTS))
    (file,) = (tmp_path / "popularity").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    answer(tiny(EXPERTS))
    load(tiny(EXPERTS)).close()
    assert starts[1] == []
    assert np.sum(starts[2][0]) > 0


def test_an_idle_engine_saves_them_now_and_then(starts, tmp_path, monkeypatch):
    monkeypatch.setattr(popularity, "SAVE_PERIOD_S", 0)
    saved = SimpleQueue()
    monkeypatch.setattr(popularity, "keep_checked", lambda *_: saved.put(llm.metrics().running))
    with load(tiny(EXPERTS)) as llm:
        assert Call(llm, words(1, 12)).reply
        assert saved.get(timeout=PATIENCE_S) == 0


def test_a_model_with_no_cached_experts_writes_nothing(starts, tmp_path):
    answer(tiny(DENSE))
    assert not (tmp_path / "popularity").exists()
