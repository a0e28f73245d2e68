"""What holds for every plan, over generated rigs and models of their real depths."""

import json
import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

from orlop.machine import MIB
from orlop.planner import Constraints, Workload, restore_plan
from orlop.planner.choose import finish
from orlop.planner.cost import CostModel
from orlop.planner.search import NEAR_TIE, Search
from planner.generated import CASES, case, constraints

ROUNDING = 1.002
"""Each placement rounds to its own slabs, and the search does not try every one."""
BATCH = 20
batches = pytest.mark.parametrize("first", range(0, CASES, BATCH))


def search(model, machine, workload, limits=None):
    return Search(model, machine, workload, limits or Constraints(), workload.context)


def best(*inputs):
    return search(*inputs).best()


def request_s(layout, workload):
    return CostModel(layout, None).request_s(workload, workload.context) if layout else math.inf


def before_and_after_widening(*inputs):
    found = search(*inputs)
    return found.fastest and found.fastest.layout, found.best()


@cache
def both_layouts(seed):
    return before_and_after_widening(*case(seed))


def unconstrained(seed):
    return both_layouts(seed)[1]


def within(value, ceiling):
    return ceiling is None or value <= ceiling


def check_fits_and_is_whole(layout, table, spare_bytes):
    machine, count = layout.machine, len(layout.costs) - 1
    for index, device in enumerate(table["devices"]):
        has_layers = any(part.gpu == index for part in layout.parts)
        assert (device["role"] == "layers") == has_layers
        assert (device["role"] == "unused") == (device["peak_bytes"] == 0)
        assert device["role"] != "experts" or device["expert_cache_bytes"] > 0
        if device["peak_bytes"]:
            assert layout.pool_bytes(index) + spare_bytes <= layout.room_bytes(index)
            assert device["peak_bytes"] + spare_bytes <= device["capacity_bytes"]
    assert layout.stages_host_bytes < table["host"]["peak_bytes"] <= machine.host.free_bytes
    assert within(table["host"]["pinned_bytes"], machine.host.pin_limit_bytes)

    assert [layer["index"] for layer in table["layers"]] == list(range(count))
    assert [n for part in layout.parts for n in range(*part.span)] == list(range(count + 1))
    weights_bytes = sum(c.dense_bytes + c.experts * c.expert_bytes for c in layout.costs)
    held_bytes = sum(part.sizes.weights_bytes for part in layout.parts)
    held_bytes += sum(
        p.sizes.experts_bytes - p.host_experts_bytes for p in layout.parts if p.tiered
    )
    assert held_bytes + layout.arena_bytes == pytest.approx(weights_bytes, rel=1e-3)
    for part in layout.parts:
        assert part.slabs >= part.sizes.min_slabs
        assert part.stage.cached_layers or not part.expert_gpus
        kv_bytes = sum(layout.costs[n].kv_bytes for n in part.layers)
        assert part.memory.kv_limit_bytes + part.sizes.host_kv_bytes >= kv_bytes
    for speed in table["speeds"].values():
        for span in (speed["decode_tps"], speed["first_token_s"]):
            assert 0 < span["low"] < span["expected"] < span["high"] < math.inf


def check_obeys(layout, table, limits):
    used = [index for index, device in enumerate(table["devices"]) if device["peak_bytes"]]
    on_gpus = [layer for layer in table["layers"] if layer["device"] is not None]
    assert within(table["chunk"], limits.chunk)
    assert limits.gpus is None or set(used) <= set(limits.gpus)
    assert within(len(used), limits.one_gpu)
    assert within(len(on_gpus), limits.gpu_layers)
    assert within(sum(x["kv_bytes"] * x["kv_resident"] > 0 for x in on_gpus), limits.kv_gpu_layers)
    cache_mib = sum(device["expert_cache_bytes"] for device in table["devices"]) / MIB
    assert within(cache_mib, limits.expert_cache_mib)
    for layer in on_gpus:
        if layer["index"] < (limits.host_expert_layers or 0):
            assert layer["experts_cached"] == bool(layout.costs[layer["index"]].experts)
        assert layer["dense_on_host"] or layer["index"] >= (limits.host_dense_layers or 0)


@batches
def test_plans_fit_obey_give_everything_one_home_and_can_be_saved(first):
    for seed in range(first, first + BATCH):
        model, machine, workload = case(seed)
        limits = constraints(seed, len(model.program.layers), len(machine.gpus))
        limits = limits if seed % 3 == 0 else Constraints()
        layout = best(model, machine, workload, limits) if seed % 3 == 0 else unconstrained(seed)
        if layout is None:
            assert best(model, replace(machine, gpus=()), workload) is None, seed
            continue
        plan = finish(model, layout, workload, 0, [])
        table = json.loads(json.dumps(plan.to_dict()))
        assert table["context"] == workload.context
        check_fits_and_is_whole(plan.layout, table, (limits.spare_vram_mib or 0) * MIB)
        check_obeys(plan.layout, table, limits)
        again = restore_plan(table, model, machine, Workload(), Constraints()).layout
        assert request_s(again, workload) == pytest.approx(request_s(layout, workload), 0.01), seed
        assert set(again.expert_gpus) == set(layout.expert_gpus), seed
        for index, device in enumerate(table["devices"]):
            assert again.gpu_peak_bytes(index) <= device["peak_bytes"], seed


def changed(machine, rng):
    """Another machine, and whether it is better (1), worse (-1) or the same (0)."""
    *others, last = machine.gpus
    host, factor = machine.host, rng.choice([1.02, 1.3, 2])
    larger = replace(last, free_bytes=int(last.free_bytes * factor))
    faster = replace(last, link_gbs=last.link_gbs * factor)
    return rng.choice(
        [
            (machine.with_host(free_bytes=int(host.free_bytes * factor)), 1),
            (machine.with_host(disk_gbs=machine.drive_gbs * factor), 1),
            (replace(machine, gpus=(*others, larger)), 1),
            (replace(machine, gpus=(*others, faster)), 1),
            (replace(machine, gpus=tuple(others)), -1),
            *[(replace(machine, gpus=(last, *others)), 0)] * bool(others),
        ]
    )


@batches
def test_better_hardware_never_hurts_and_the_order_of_cards_decides_nothing(first):
    for seed in range(first, first + BATCH):
        model, machine, workload = case(seed)
        other, better = changed(machine, random.Random(seed))
        before_s = request_s(both_layouts(seed)[0], workload)
        after_s = request_s(before_and_after_widening(model, other, workload)[0], workload)
        assert better < 0 or after_s <= before_s * (ROUNDING if better else 1), seed
        assert better > 0 or before_s <= after_s * (ROUNDING if better else 1), seed


def test_a_larger_chunk_costs_the_request_next_to_nothing():
    for seed in range(CASES):
        (fastest, widened), workload = both_layouts(seed), case(seed)[2]
        if fastest and not fastest.tiered:
            limit_s = request_s(fastest, workload) * (1 + NEAR_TIE)
            assert request_s(widened, workload) <= limit_s, seed


def test_the_cases_cover_drives_roles_and_refusals():
    def kinds(layout):
        if layout is None:
            return ["refused"]
        cards = sum(part.gpu is not None for part in layout.parts)
        facts = {"drive": layout.tiered, "experts": layout.expert_gpus}
        return [min(cards, 3), *(name for name, holds in facts.items() if holds)]

    seen = Counter(kind for seed in range(CASES) for kind in kinds(unconstrained(seed)))
    assert all(seen[kind] >= 5 for kind in ("refused", "drive", "experts", 1, 2, 3)), seen
