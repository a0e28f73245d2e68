"""Today's plans against the runs that bench/results holds."""

from dataclasses import replace
from functools import cache, partial

import pytest

from orlop.loading import Model
from orlop.machine import GIB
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


def rows(key, missed=()):
    """`missed` are those whose predictions are still further off."""
    known = pytest.mark.xfail(strict=True, reason="docs/performance.md shows the error")
    names = [name for name in RUNS if key in RUNS[name]]
    return [pytest.param(name, key, marks=[known] * (name in missed)) for name in names]


@pytest.mark.parametrize(
    ("name", "key"),
    rows("decode_tps", ("v4", "v4-64k", "flash-next")) + rows("prefill_tps", ("v4", "v4-64k")),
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


def machine_of(name):
    return with_time_tables(from_tables(RUNS[name]["machine"], name), RUNS[name]["kernel_times"])


def layout_with(name, free_gib, context=4352, **changes):
    machine = machine_of(name)
    gpu = replace(machine.gpus[0], free_bytes=round(free_gib * GIB), **changes)
    machine = replace(machine, gpus=(gpu,))
    return make_plan(model(name).dry_run, machine, Workload(context), Constraints(threads=8)).layout


@pytest.mark.parametrize(("free_gib", "context"), [(11, 4352), (8, 32768), (11, 262144)])
def test_a_full_chunk_streams_unless_asking_promises_much_more(monkeypatch, free_gib, context):
    """Behind a slower link than the row's, asking is priced faster, but not by enough."""
    planned_layout = partial(layout_with, "flash-next", free_gib, context, link_gbs=44)
    layout = planned_layout()
    assert layout.parts[0].sizes.rows_on_demand < 4096 <= layout.settings.chunk
    monkeypatch.setattr("orlop.planner.stage_cost.ASKING_DOUBT", 1)
    assert planned_layout().parts[0].sizes.rows_on_demand == 4096


@pytest.mark.parametrize(
    ("name", "free_gib", "chunk"),
    [
        ("v4", 11, 4096),
        ("v4", 11.5, 4096),
        ("flash-next", 6, 4096),
        ("E1", 2, 2048),
        ("E1", 2.5, 4096),
    ],
)
def test_a_card_with_no_room_to_stream_asks_for_the_largest_chunk_that_fits(name, free_gib, chunk):
    layout = layout_with(name, free_gib)
    assert layout.parts[0].sizes.rows_on_demand == layout.settings.chunk == chunk


def test_a_near_tie_goes_to_the_chunk_that_is_faster_on_a_long_prompt(monkeypatch):
    inputs = (model("K2").dry_run, machine_of("K2"), Workload(32256), Constraints(threads=8))
    assert make_plan(*inputs).layout.settings.chunk == 512
    monkeypatch.setattr("orlop.planner.search.NEAR_TIE", 1e-4)
    assert make_plan(*inputs).layout.settings.chunk == 256


def test_the_peer_takes_a_row_with_fewer_layers_and_none_with_flags():
    assert ROWS["flash-next"].suits_peer()
    assert not ROWS["K1"].suits_peer()
