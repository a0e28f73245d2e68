"""What holds for every plan, over generated rigs and models."""

import math
import os
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise, permutations, product

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from orlop.errors import PlanError
from orlop.loading import Model
from orlop.machine import GIB, MIB, Gpu, Host, Machine, Switch
from orlop.planner import Constraints, Workload, make_plan
from orlop.planner.cost import CostModel
from orlop.planner.fit import Fitter
from orlop.planner.search import CPU_CHUNK, Search
from planner.samples import DENSE, EXPERTS, HYBRID, WINDOWED, card, desktop, hollow, tiny

EXAMPLES = int(os.environ.get("ORLOP_EXAMPLES", 20))
generated = settings(
    max_examples=EXAMPLES,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
CHUNKS = (1, 128, 512, 2048)
ROUNDING = 1.002
"""Each placement rounds to its own slabs, and the search does not try every one."""


@st.composite
def cases(draw, most_gpus=4, layers=(4, 7, 12)):
    """Memories are drawn around the model's size, where the planner has choices to make."""
    preset = draw(st.sampled_from([DENSE, EXPERTS, HYBRID, WINDOWED]))
    model = hollow(preset, draw(st.sampled_from(layers)))
    context = draw(st.sampled_from([300, 4096, 30000, 100000]))
    total_bytes = model.file.size_bytes + context * 4096 * len(model.dry_run.program.caches)
    count, switch = draw(st.integers(1, most_gpus)), Switch("switch", 10.0)
    gpus = []
    for index in range(count):
        link_gbs = draw(st.sampled_from([1.5, 3.3, 13.0, 25.0, 54.0]))
        gpus.append(
            Gpu(
                name=f"card {index}",
                free_bytes=GIB // 2 + total_bytes * draw(st.integers(0, 140)) // 100 // count,
                overhead_bytes=GIB // 2,
                bandwidth_gbs=draw(st.sampled_from([200.0, 500.0, 1000.0])),
                tflops=draw(st.sampled_from([15.0, 60.0])),
                link_gbs=link_gbs,
                pageable_link_gbs=min(link_gbs, 6.0),
                switch=draw(st.sampled_from([None, None, switch])),
            )
        )
    dram_gbs = draw(st.sampled_from([30.0, 80.0]))
    free_bytes = total_bytes * draw(st.sampled_from([400, 400, 130, 90, 60, 30])) // 100
    pin_bytes = draw(st.sampled_from([None, None, None, free_bytes // 8]))
    host = Host(free_bytes, 8, dram_gbs, dram_gbs, 0.7 * dram_gbs, 500.0, pin_bytes)
    return model.dry_run, Machine("generated", host, tuple(gpus)), Workload(context)


def planned(model, machine, workload, limits=None):
    try:
        return make_plan(model, machine, workload, limits or Constraints())
    except PlanError:
        return None


def request_s(model, machine, workload):
    layout = Search(model, machine, workload, Constraints(), workload.context).best()
    return (
        CostModel(layout, workload.skew).request_s(workload, workload.context)
        if layout
        else math.inf
    )


@generated
@given(cases(), st.data())
def test_plans_fit_and_obey_and_give_everything_one_home(case, data):
    model, machine, workload = case
    count, cards = len(model.program.layers), range(len(machine.gpus))

    def maybe(strategy):
        return data.draw(st.one_of(st.none(), st.none(), strategy))

    limits = Constraints(
        chunk=maybe(st.integers(1, 3000)),
        gpus=maybe(st.lists(st.sampled_from(cards), unique=True).map(tuple)),
        gpu_layers=maybe(st.integers(0, count)),
        kv_gpu_layers=maybe(st.integers(0, count)),
        host_expert_layers=maybe(st.integers(0, count)),
        host_dense_layers=maybe(st.integers(0, count)),
        expert_cache_mib=maybe(st.integers(0, 1000)),
        spare_vram_mib=maybe(st.integers(0, 300)),
        one_gpu=maybe(st.just(True)),
    )
    plan = planned(model, machine, workload, limits)
    if plan is None:
        assert planned(model, replace(machine, gpus=()), workload) is None
        return
    layout, table = plan.layout, replace(plan, price_constraints=list).to_dict()

    spare_bytes = (limits.spare_vram_mib or 0) * MIB
    used = [index for index in cards if table["devices"][index]["peak_bytes"]]
    for device in (table["devices"][index] for index in used):
        assert device["peak_bytes"] + spare_bytes <= device["capacity_bytes"]
    assert table["host"]["peak_bytes"] <= machine.host.free_bytes
    assert table["host"]["pinned_bytes"] <= (machine.host.pin_limit_bytes or math.inf)

    assert [layer["index"] for layer in table["layers"]] == list(range(count))
    assert [n for part in layout.parts for n in range(*part.span)] == list(range(count + 1))
    assert sorted(part.gpu for part in layout.parts if part.gpu is not None) == used
    weights_bytes = sum(c.dense_bytes + c.experts * c.expert_bytes for c in layout.costs)
    held_bytes = sum(part.sizes.weights_bytes for part in layout.parts)
    held_bytes += sum(
        p.sizes.experts_bytes - p.host_experts_bytes for p in layout.parts if p.tiered
    )
    assert held_bytes + layout.arena_bytes == pytest.approx(weights_bytes, rel=1e-3)
    for part in layout.parts:
        assert part.slabs >= part.sizes.min_slabs
        kv_bytes = sum(layout.costs[n].kv_bytes for n in part.layers)
        assert part.memory.kv_limit_bytes + part.sizes.host_kv_bytes >= kv_bytes

    def within(value, ceiling):
        return ceiling is None or value <= ceiling

    on_gpus = [layer for layer in table["layers"] if layer["device"] is not None]
    assert table["context"] == workload.context
    assert within(table["chunk"], limits.chunk)
    assert limits.gpus is None or set(used) <= set(limits.gpus)
    assert within(len(used), limits.one_gpu)
    assert within(len(on_gpus), limits.gpu_layers)
    assert within(sum(x["kv_bytes"] * x["kv_resident"] > 0 for x in on_gpus), limits.kv_gpu_layers)
    assert within(
        sum(d["expert_cache_bytes"] for d in table["devices"]) / MIB, limits.expert_cache_mib
    )
    for layer in on_gpus:
        if layer["index"] < (limits.host_expert_layers or 0):
            assert layer["experts_cached"] == bool(layout.costs[layer["index"]].experts)
        assert layer["dense_on_host"] or layer["index"] >= (limits.host_dense_layers or 0)


@settings(generated, max_examples=EXAMPLES // 3)
@given(cases(), st.data())
def test_better_hardware_never_hurts_and_the_order_of_cards_decides_nothing(case, data):
    model, machine, workload = case
    *others, last = machine.gpus
    base_s = request_s(model, machine, workload)
    factor = data.draw(st.sampled_from([1.02, 1.3, 2]))
    host = replace(machine.host, free_bytes=int(machine.host.free_bytes * factor))
    larger = replace(last, free_bytes=int(last.free_bytes * factor))
    faster = replace(last, link_gbs=last.link_gbs * factor)
    for changes in ({"host": host}, {"gpus": (*others, larger)}, {"gpus": (*others, faster)}):
        assert request_s(model, replace(machine, **changes), workload) <= base_s * ROUNDING
    assert base_s <= request_s(model, replace(machine, gpus=tuple(others)), workload) * ROUNDING
    shuffled = replace(machine, gpus=tuple(data.draw(st.permutations(machine.gpus))))
    assert request_s(model, shuffled, workload) == base_s


def exhaustive_s(model, machine, workload):
    """Every order, split and chunk, and on each card every level with nine limits on KV."""
    fitter = Fitter(model, machine, workload, Constraints(), workload.context)
    end, cards = len(fitter.costs), range(len(machine.gpus))
    stages = {}

    def options(span, chunk):
        """Those that no other beats in decode, prefill and host memory at once."""
        gpu, start, stop = span
        if gpu is None:
            return [fitter.part(span, chunk)]
        parts = []
        for weights in fitter.offload_levels(start, stop):
            whole = fitter.part(span, chunk, weights)
            limits = {whole.sizes.all_kv_slabs * n // 8 for n in range(8)}
            parts += [whole, *(fitter.part(span, chunk, weights, (), n) for n in limits)]
        rated = {}
        for part in parts:
            if part.pool_bytes <= fitter.room_bytes(gpu):
                times = fitter.times(span, chunk, part.memory, part.pinnable_bytes)
                rated[times.decode_s, times.chunk_s, part.host_bytes] = part
        return [
            part
            for key, part in rated.items()
            if not any(
                other != key and all(map(lambda a, b: a <= b, other, key)) for other in rated
            )
        ]

    best_s = math.inf
    orders = [order for n in range(len(cards) + 1) for order in permutations(cards, n)]
    for homes in [*((None, *order) for order in orders), *orders[1:]]:
        for cuts, chunk in product(combinations(range(1, end), len(homes) - 1), CHUNKS):
            if homes == (None,) and chunk > CPU_CHUNK:
                continue
            chunk = min(chunk, workload.context)
            spans = [(h, *r) for h, r in zip(homes, pairwise((0, *cuts, end)), strict=True)]
            for span in spans:
                if (span, chunk) not in stages:
                    stages[span, chunk] = options(span, chunk)
            request = fitter.request(chunk)
            for parts in product(*(stages[span, chunk] for span in spans)):
                layout = fitter.layout(parts, chunk)
                if not layout.host_shortfall_bytes:
                    times = [
                        request.times(p.gpu, *p.span, p.memory, layout.pinned_share) for p in parts
                    ]
                    best_s = min(best_s, request.total_s(times))
    return best_s


@settings(generated, max_examples=EXAMPLES // 2)
@given(cases(most_gpus=2, layers=(4,)))
def test_the_plan_is_near_exhaustive_search_and_a_refusal_means_that_none_exists(case):
    assert request_s(*case) <= 1.01 * exhaustive_s(*case)


def least_host_bytes(fitter, cards):
    """Over every order and split, and on each card every level with nine limits on KV."""

    @cache
    def stage_bytes(span):
        gpu, start, stop = span
        if gpu is None:
            return fitter.part(span, 1).host_bytes
        parts = []
        for weights in fitter.offload_levels(start, stop):
            whole = fitter.part(span, 1, weights)
            limits = {whole.sizes.all_kv_slabs * n // 8 for n in range(8)}
            parts += [whole, *(fitter.part(span, 1, weights, (), n) for n in limits)]
        fitting = (part for part in parts if part.pool_bytes <= fitter.room_bytes(gpu))
        return min((part.host_bytes for part in fitting), default=math.inf)

    end = len(fitter.costs)
    orders = [order for n in range(cards) for order in permutations(range(cards), n + 1)]
    return min(
        sum(stage_bytes((h, *r)) for h, r in zip(homes, pairwise((0, *cuts, end)), strict=True))
        for homes in [*((None, *order) for order in orders), *orders]
        for cuts in combinations(range(1, end), len(homes) - 1)
    )


@generated
@given(
    st.sampled_from([DENSE, EXPERTS, HYBRID, WINDOWED]),
    st.booleans(),
    st.sampled_from([300, 4096]),
    st.lists(st.integers(15, 110), min_size=1, max_size=2),
)
def test_a_host_with_not_a_byte_to_spare_gets_its_plan(preset, toy, context, percents):
    model = Model.open(tiny(preset)) if toy else hollow(preset, 4)
    each_gib = model.file.size_bytes / GIB / len(percents)
    machine = desktop(*(card(0.5 + each_gib * percent / 100) for percent in percents))
    inputs = (Workload(context), Constraints(), context)
    fitter = Fitter(model.dry_run, machine, *inputs)
    stages_bytes = least_host_bytes(fitter, len(percents))
    assume(stages_bytes < math.inf)
    reserve_bytes = min(machine.host.free_bytes - fitter.host_room_bytes, stages_bytes // 3)
    host = replace(machine.host, free_bytes=stages_bytes + reserve_bytes)
    assert Search(model.dry_run, replace(machine, host=host), *inputs).fits()
