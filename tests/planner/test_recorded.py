"""Today's plans against the runs that bench/results holds."""

import pytest

from planner.samples import hollow
from report import expected, read_results
from rows import HERE, ROWS

DATA = HERE / "results" / "h200.jsonl"
RUNS = {name: run for name, run in read_results(DATA).items() if "decode_tps" in run}


@pytest.mark.parametrize("name", RUNS)
def test_the_prediction_is_near_and_the_host_peak_is_inside_the_plan(name):
    row, run = ROWS[name], RUNS[name]
    planned = expected(row, run, DATA.with_suffix(".toml"), hollow(row.preset))
    assert planned["decode_tps"] == pytest.approx(run["decode_tps"], rel=0.15)
    assert planned["prefill_tps"] == pytest.approx(run["prefill_tps"], rel=0.25)
    assert run.get("peak_rss_bytes", 0) <= planned["peak_rss_bytes"]
