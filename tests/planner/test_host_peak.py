"""What the plan counts in host memory, beside its stages."""

import json
import os
import subprocess
import sys

import pytest

from engine.conftest import own_machine
from orlop.engine import load_engine
from orlop.loading import Job, Model
from orlop.loading.host_budget import plan_around_cache, with_cache
from orlop.machine import GIB, MIB
from orlop.options import Serving
from orlop.planner import Constraints, Workload
from orlop.planner.uses import memory_bars
from planner.samples import DENSE, EXPERTS, card, desktop, hollow, rig_file, tiny

__all__ = ["own_machine"]


def test_a_first_start_peaks_inside_its_plan(tmp_path):
    # A child's peak starts at its parent's, so a small process stands between.
    command = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    command += [sys.executable, "-m", "orlop", "bench", tiny(DENSE), "-dev", "none", "--json"]
    command += ["--prompt", "64", "--gen", "2", "--runs", "1"]
    output = subprocess.check_output(command, env=os.environ | {"ORLOP_CACHE": str(tmp_path)})
    report = json.loads(output)
    assert report["peak_rss_bytes"] <= report["plan"]["host"]["peak_bytes"]


@pytest.mark.parametrize("cache_mib", [0, 4096, 14000, -1, None])
def test_the_host_cache_is_counted_and_drawn(cache_mib, caplog):
    job = Job(Workload(4096), Constraints(), desktop(card(4), host_gib=14))
    plan, charged_bytes = plan_around_cache(hollow(EXPERTS, 12), job, cache_mib)
    plan = with_cache(plan, cache_mib, charged_bytes)
    host, bar = plan.to_dict()["host"], memory_bars(plan.layout)[-1]
    assert host["capacity_bytes"] == bar.capacity_bytes == 14 * GIB
    assert plan.layout.arena_bytes + host["cache_bytes"] < host["peak_bytes"] <= 14 * GIB
    assert sum(bar.uses.values()) == host["peak_bytes"]
    assert min(bar.uses.values()) >= 0
    assert bar.uses["idle sequences"] == host["cache_bytes"]
    if cache_mib in (0, 4096):
        assert host["cache_bytes"] == cache_mib * MIB
    else:
        assert host["cache_bytes"] > 6 * GIB
    assert ("does not fit" in caplog.text) == (cache_mib == 14000)


@pytest.mark.parametrize("cache_mib", [8, None])
def test_an_engines_plan_has_the_budget_that_it_runs_with(cache_mib):
    job = Job.from_files(Workload(256), Constraints(), emulate=rig_file())
    with load_engine(Model.open(tiny(DENSE)), job, serving=Serving(cache_mib)) as llm:
        assert llm.plan.to_dict()["host"]["cache_bytes"] == llm.metrics().cache_budget_bytes > 0
