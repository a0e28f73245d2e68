"""A card that draws a screen leaves the desktop VRAM, and host memory that can swap."""

from dataclasses import replace

import pytest

from orlop.machine import GIB, MIB
from orlop.planner import Constraints, Workload, make_plan, restore_plan
from planner.samples import DENSE, EXPERTS, HYBRID, card, desktop, hollow


def pc(vram_gib, **host):
    return desktop(replace(card(vram_gib), display=True), **host)


def plan(preset, machine, **limits):
    return make_plan(hollow(preset).dry_run, machine, Workload(8192), Constraints(**limits))


def free_mib(made):
    (device,) = made.to_dict()["devices"]
    return (device["capacity_bytes"] - device["peak_bytes"]) / MIB


@pytest.mark.parametrize(("preset", "vram_gib"), [(EXPERTS, 4), (EXPERTS, 15), (DENSE, 5)])
def test_the_screen_keeps_half_a_gibibyte_or_more(preset, vram_gib):
    made = plan(preset, pc(vram_gib))
    assert 512 <= free_mib(made) <= 1024
    assert any("draws a screen" in note for note in made.to_dict()["notes"])


def test_fit_target_replaces_the_reserve():
    assert free_mib(plan(EXPERTS, pc(8), spare_vram_mib=0)) < 64


@pytest.mark.parametrize(("preset", "vram_gib"), [(EXPERTS, 8), (DENSE, 5)])
def test_a_saved_plan_opens_whether_or_not_it_knew_of_the_screen(preset, vram_gib):
    def restored(saved):
        return restore_plan(saved, hollow(preset).dry_run, pc(vram_gib), Workload(), Constraints())

    aware, unaware = (plan(preset, m).to_dict() for m in (pc(vram_gib), desktop(card(vram_gib))))
    assert restored(aware).to_dict() == {**aware, "notes": []}
    assert free_mib(restored(unaware)) >= (512 if preset == EXPERTS else 0)


def test_not_all_of_host_memory_is_pinned():
    host = plan(EXPERTS, pc(4, host_gib=18)).to_dict()["host"]
    assert 15 * GIB < host["pinned_bytes"] <= host["capacity_bytes"] - 2 * GIB


def test_a_server_takes_a_long_context_only_where_it_harms_nothing():
    def context(machine, preset=HYBRID):
        workload = Workload(sequences=4, max_context=131072)
        made = make_plan(hollow(preset, 8).dry_run, machine, workload, Constraints())
        return made.layout.settings.context, made.notices

    assert context(pc(12)) == (131072, ())
    cut, notices = context(desktop(host_gib=5), DENSE)
    assert (32768 <= cut < 131072, notices) == (True, ())
