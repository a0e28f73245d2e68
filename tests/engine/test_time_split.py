"""`orlop bench --profile` charges a step's time to what holds it up."""

import re
from dataclasses import replace

import pytest

from orlop.engine.benchmark import Size, benchmark
from orlop.engine.time_split import time_split
from orlop.loading import Job, Model
from orlop.machine import compile as compiler
from orlop.planner import Constraints, Workload, make_plan
from orlop.progress import silent
from orlop.runtime import Virtual
from planner.samples import DENSE, EXPERTS, card, desktop, tiny

CRAWL_GBS = 0.01
HOST_EXPERTS = {"host_expert_layers": 2, "expert_cache_mib": 1}


def profile(preset, device, size, link_gbs=13.0, **limits):
    machine = desktop(replace(card(2, link_gbs=link_gbs), device=device))
    limits = Constraints(threads=1, **{"shares": (1,)} | limits)
    job = Job(Workload(), limits, machine)
    report = benchmark(Model.open(tiny(preset)), job, size, 1, True, silent)
    for phase in ("prefill", "decode"):
        assert min(report["time_split"][phase].values()) >= 0
    assert sum(report["time_split"]["decode"].values()) == pytest.approx(1 / report["decode_tps"])
    return report


@pytest.mark.parametrize(
    ("preset", "limits"), [(DENSE, {"kv_gpu_layers": 0}), (EXPERTS, HOST_EXPERTS)]
)
def test_a_slow_link_is_charged_for_its_bytes(preset, limits):
    device = Virtual(paced_gbs=CRAWL_GBS)
    report = profile(preset, device, Size(130, 1), cpu_share=False, **limits)
    kernels = report["profile"]["prefill"]
    assert kernels["await_link"] > 0
    assert report["time_split"]["prefill"]["link_s"] >= kernels["await_link"]
    assert report["time_split"]["prefill"]["cpu_s"] == 0
    assert {"await_link", "FetchExperts"} & set(report["profile"]["decode"])


def test_a_stage_on_the_cpu_is_the_cpus_time():
    report = profile(DENSE, Virtual(), Size(8, 1), gpu_layers=1)
    kernels, split = report["profile"]["prefill"], report["time_split"]["prefill"]
    assert split["cpu_s"] == pytest.approx(sum(s for n, s in kernels.items() if "cpu/" in n))
    assert min(split["cpu_s"], split["gpu_s"]) > 0
    alone = profile(DENSE, Virtual(), Size(8, 1), gpu_layers=0, shares=None)["time_split"]["decode"]
    assert alone["gpu_s"] == alone["link_s"] == 0 < alone["cpu_s"]


def test_every_back_ends_waits_go_to_the_right_part(backend, monkeypatch):
    monkeypatch.setattr(compiler, "compile_units", backend.compiler)
    # So slow a link leaves the misses and the old KV to the CPU.
    report = profile(EXPERTS, backend.card, Size(130, 1), 0.5, kv_gpu_layers=0, **HOST_EXPERTS)
    machine = desktop(card(2))
    limits = Constraints(shares=(1,))
    layout = make_plan(Model.open(tiny(EXPERTS)).dry_run, machine, Workload(8), limits).layout
    names = report["profile"]["decode"]

    def part(word):
        (name,) = (name for name in names if re.search(word, name, re.IGNORECASE))
        split = time_split(layout, dict.fromkeys(names, 0.0) | {name: 1.0}, 1.0)
        return max(split, key=split.get)

    words = ("^route", "fetch", "transfer$", "combine", "join", "^ask")
    assert list(map(part, words)) == ["gpu_s", "link_s", "link_s", "cpu_s", "cpu_s", "waiting_s"]


def test_a_slow_drive_is_charged_for_its_bytes():
    machine = desktop(card(2), host_gib=0.002)
    machine = machine.with_host(disk_gbs=CRAWL_GBS)
    limits = Constraints(threads=1, shares=(1,), host_expert_layers=2, expert_cache_mib=0)
    job = Job(Workload(), limits, machine, emulated=True)
    report = benchmark(Model.open(tiny(EXPERTS)), job, Size(32, 8), 1, True, silent)
    assert report["plan"]["disk"]["experts_bytes"] > 0
    assert min(report["prefill_disk_bytes"], report["disk_bytes_per_token"]) > 0
    assert report["time_split"]["decode"]["disk_s"] > 0
