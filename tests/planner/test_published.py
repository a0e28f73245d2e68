"""The cost model against measurements that others have published for two-card rigs."""

from dataclasses import replace

import pytest

from orlop.machine import read_rig
from orlop.planner import Constraints, Workload, make_plan
from orlop.planner.cost import CostModel
from orlop.planner.efficiency import EXPECTED
from planner.samples import HYBRID, RIGS, hollow

DEPTH = 15216
TAKING_TURNS = {0: 4.34, 2: 4.79, 4: 5.35, 8: 6.97, 16: 17.77}
SLOWEST_FIRST = {0: 4.34, 2: 5.20, 4: 6.50, 8: 12.97, 16: 17.77}


@pytest.mark.parametrize(("turns", "published"), [(True, TAKING_TURNS), (False, SLOWEST_FIRST)])
def test_kv_residency_on_a_4070_and_a_3060(monkeypatch, turns, published):
    # That engine copies and then computes, and the rig's links are the rates that it reached.
    efficiency = replace(EXPECTED, decode_overlap=0, link=1)
    rig, model = read_rig(RIGS / "4070-3060.toml"), hollow(HYBRID).dry_run
    if turns:
        monkeypatch.setattr("orlop.planner.rules.ALIKE", float("inf"))

    def step_s(layers):
        limits = Constraints(kv_gpu_layers=layers, shares=(1, 1), cpu_share=False)
        layout = make_plan(model, rig, Workload(DEPTH), limits).layout
        return sum(CostModel(layout, 1, efficiency).decode(DEPTH).values())

    resident_s = step_s(16)
    predicted = {n: 1 / (1 / published[16] + step_s(n) - resident_s) for n in published}
    assert predicted == pytest.approx(published, rel=0.05)


def test_two_2080_tis_beat_one():
    rig, model = read_rig(RIGS / "2x2080ti.toml"), hollow("qwen3.8-flash-next").dry_run
    workload = Workload(32768, k_type="q8_0", v_type="q8_0")
    one, two = (make_plan(model, rig, workload, Constraints(gpus=n)) for n in ((0,), None))
    assert two.predicted.decode_tps > one.predicted.decode_tps
    assert two.predicted.prefill_tps > one.predicted.prefill_tps
    assert [part.gpu for part in two.layout.parts] == [0, 1]
    assert 20 <= len(two.layout.parts[0].layers) <= 31
