"""Today's plans against the runs that bench/results holds."""

from functools import cache

import pytest

from orlop.loading import Model
from orlop.machine.rig import from_tables
from orlop.machine.timing import with_time_tables
from orlop.planner import Constraints, Workload, make_plan
from planner.samples import folder
from report import expected, read_results
from rows import HERE, ROWS, model_for

DATA = HERE / "results" / "rows.jsonl"
RUNS = {name: run for name, run in read_results(DATA).items() if "decode_tps" in run}


@cache
def model(name):
    return Model.open(model_for(ROWS[name], folder(), "--hollow"))


@cache
def planned(name):
    return expected(ROWS[name], RUNS[name], DATA.with_suffix(".toml"), model(name))


def rows(key, missed):
    """`missed` are those whose predictions are still further off."""
    known = pytest.mark.xfail(strict=True, reason="docs/performance.md shows the error")
    names = [name for name in RUNS if key in RUNS[name]]
    return [pytest.param(name, key, marks=[known] * (name in missed)) for name in names]


@pytest.mark.parametrize(
    ("name", "key"),
    rows("decode_tps", ("T512", "S16-300", "S48", "v4")) + rows("prefill_tps", ("T32", "v4")),
)
def test_the_prediction_is_near(name, key):
    tolerance = 0.15 if ROWS[name].slice else 0.1
    assert planned(name)[key] == pytest.approx(RUNS[name][key], rel=tolerance)


@pytest.mark.parametrize("name", ["R1", "R1-np4", "R1-np16"])
def test_several_sequences_are_predicted_for_a_rig_that_is_only_described(name):
    untimed = {key: value for key, value in RUNS[name].items() if key != "kernel_times"}
    predicted = expected(ROWS[name], untimed, DATA.with_suffix(".toml"), model(name))
    assert predicted["decode_tps"] == pytest.approx(untimed["decode_tps"], rel=0.1)


@pytest.mark.parametrize("name", RUNS)
def test_the_host_peak_is_inside_the_plan(name):
    assert RUNS[name]["peak_rss_bytes"] <= planned(name)["peak_rss_bytes"]


def test_a_near_tie_goes_to_the_chunk_that_is_faster_on_a_long_prompt(monkeypatch):
    run = RUNS["K2"]
    machine = with_time_tables(from_tables(run["machine"], "K2"), run["kernel_times"])
    inputs = (model("K2").dry_run, machine, Workload(32256), Constraints(threads=8))
    assert make_plan(*inputs).layout.settings.chunk == 512
    monkeypatch.setattr("orlop.planner.search.NEAR_TIE", 1e-4)
    assert make_plan(*inputs).layout.settings.chunk == 256


def test_the_peer_takes_a_row_with_fewer_layers_and_none_with_flags():
    assert ROWS["flash-next"].suits_peer()
    assert not ROWS["K1"].suits_peer()
