"""Today's plans against the runs that bench/results holds."""

import pytest

from orlop.engine import Model
from planner.samples import folder
from report import expected, read_results
from rows import HERE, ROWS, model_for

DATA = HERE / "results" / "h200.jsonl"
RUNS = {name: run for name, run in read_results(DATA).items() if "decode_tps" in run}


@pytest.mark.parametrize("name", RUNS)
def test_the_prediction_is_near_and_the_host_peak_is_inside_the_plan(name):
    row, run = ROWS[name], RUNS[name]
    model = Model.open(model_for(row, folder(), "--hollow"))
    planned = expected(row, run, DATA.with_suffix(".toml"), model)
    assert planned["decode_tps"] == pytest.approx(run["decode_tps"], rel=0.15)
    assert planned["prefill_tps"] == pytest.approx(run["prefill_tps"], rel=0.25)
    assert run.get("peak_rss_bytes", 0) <= planned["peak_rss_bytes"]


def test_the_peer_takes_a_row_with_fewer_layers_and_none_with_flags():
    assert ROWS["flash-next"].suits_peer()
    assert not ROWS["K1"].suits_peer()
