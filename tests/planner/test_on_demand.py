"""Short prompts ask for their experts, and longer ones stream them."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from orlop import _core
from orlop.errors import PlanError
from orlop.machine import GIB, Gpu, Host, Machine
from orlop.options.planning import RANDOM_SKEW
from orlop.planner import Constraints, Workload, make_plan, restore_plan
from orlop.planner.causes import MISSES, STREAMING
from orlop.planner.cost import CostModel
from orlop.planner.fit import Fitter
from orlop.planner.misses import Misses, Roads
from orlop.planner.routing import Routing
from orlop.planner.stage_cost import CHANNEL_TIMEOUT_S
from planner.samples import EXPERTS, WINDOWED, card, desktop, hollow


@cache
def turn(link_gbs=13.0, pin_gib=None, **limits):
    """The machine of the rows of an agent's turn."""
    host = Host(86 * GIB, 6, 75, 136, 64.8, 858, pin_gib and pin_gib * GIB)
    machine = Machine("H200", host, (Gpu("H200", 8 * GIB, GIB // 4, 4178, 1070, link_gbs, 6),))
    plan = make_plan(hollow(EXPERTS).dry_run, machine, Workload(32768), Constraints(**limits))
    return CostModel(plan.layout, RANDOM_SKEW)


def crossover(costs):
    return costs.layout.parts[0].stage.rows_on_demand


def cpu_alone_s(layout):
    """For one layer's misses at full context, in the longest prompt that asks."""
    memory, alone = layout.parts[-1].memory, CostModel(layout, None).stage(0, False)
    use = memory.use(1, memory.rows_on_demand * layout.frame_row_bytes)
    return alone.misses_s(memory.rows_on_demand, 1 - use.cache_share)


MEASURED_S = {32: 0.086, 128: 0.181, 256: 0.26, 512: 0.354, 1024: 0.492, 2048: 0.709, 4096: 0.95}


@pytest.mark.parametrize(("tokens", "seconds"), MEASURED_S.items())
def test_the_measured_turns_are_predicted(tokens, seconds):
    assert sum(turn().prefill(tokens).values()) == pytest.approx(seconds, rel=0.2)


def test_the_time_rises_with_the_prompt_and_has_no_step_where_streaming_starts():
    costs, rows = turn(54.0), crossover(turn(54.0))
    asking, streamed = costs.prefill(rows), costs.prefill(rows + 1)
    assert asking[MISSES] > 0 == asking[STREAMING] == streamed[MISSES]
    assert sum(asking.values()) == pytest.approx(sum(streamed.values()), rel=0.1)
    times = [sum(costs.prefill(2**n).values()) for n in range(13)]
    assert all(a < b for a, b in pairwise(times))


def test_a_slower_link_asks_for_longer_and_so_does_the_cpus_help():
    assert crossover(turn(3.0)) > crossover(turn(54.0)) > crossover(turn(100.0)) >= 256
    assert 32 <= crossover(turn(cpu_share=False)) < crossover(turn())


def test_a_short_prompt_asks_for_experts_that_are_not_pinned():
    costs = turn(pin_gib=4)
    assert costs.prefill(256)[STREAMING] == 0
    assert sum(costs.prefill(256).values()) < sum(costs.prefill(4096).values()) / 3


@pytest.mark.parametrize(("pin_gib", "share"), [(None, 0.64), (4, 0.43)])
def test_a_slow_cpu_is_never_asked_for_more_than_a_gpu_waits_for(pin_gib, share):
    assert f"TIMEOUT_NS = {CHANNEL_TIMEOUT_S * 1e9:.0f};" in _core.kernel_sources()["channel.cuh"]
    machine = desktop(card(6, link_gbs=0.2), pin_gib=pin_gib).with_host(matmul_gflops=100)
    layout = make_plan(hollow(EXPERTS).dry_run, machine, Workload(32768), Constraints()).layout
    assert 0.5 < cpu_alone_s(layout) / (share * CHANNEL_TIMEOUT_S) < 1.05


@pytest.mark.parametrize("cpu_share", [True, False])
def test_the_host_has_room_for_the_cpus_results(cpu_share):
    (part,) = turn(cpu_share=cpu_share).layout.parts
    results_bytes = cpu_share * part.sizes.rows_on_demand * 8 * 2048 * 4
    assert part.host_bytes == part.pinnable_bytes + part.staging_bytes + results_bytes


def test_with_no_room_to_stream_the_chunk_is_the_largest_that_asks():
    """This CPU could not take a longer one's misses in time."""
    machine = desktop(card(2.4, link_gbs=13)).with_host(matmul_gflops=130)
    (part,) = make_plan(
        hollow(EXPERTS).dry_run, machine, Workload(8192), Constraints()
    ).layout.parts
    assert 1024 < part.sizes.rows_on_demand == part.stage.rows_on_demand < 2048


@pytest.mark.parametrize(
    ("free_gib", "context", "chunk"), [(8, 131072, None), (2.6, 2048, None), (2.7, 4096, 1024)]
)
def test_a_chunk_with_room_to_stream_does_so_behind_a_fast_link(free_gib, context, chunk):
    machine, limits = desktop(card(free_gib, link_gbs=54)), Constraints(chunk=chunk)
    layout = make_plan(hollow(EXPERTS).dry_run, machine, Workload(context), limits).layout
    assert layout.parts[0].stage.rows_on_demand < layout.settings.chunk


def plan_for(machine, preset=EXPERTS, context=8192):
    return make_plan(hollow(preset).dry_run, machine, Workload(context), Constraints())


def restored(table, machine):
    return restore_plan(table, hollow(EXPERTS).dry_run, machine, Workload(), Constraints())


def streams(plan):
    return plan.to_dict()["devices"][0]["streams_experts"]


def test_a_saved_plan_with_no_room_to_stream_outlasts_a_slower_probe():
    def machine(gflops, free_gib=2.4):
        return desktop(card(free_gib, link_gbs=13)).with_host(matmul_gflops=gflops)

    table = plan_for(machine(130)).to_dict()
    assert restored(table, machine(115)).layout.parts[0].sizes.rows_on_demand == table["chunk"]
    with pytest.raises(PlanError, match="needs a faster CPU, more threads or more VRAM"):
        restored(table, machine(60))
    assert streams(restored(table, machine(60, free_gib=4)))


def test_a_saved_plan_that_never_streams_leaves_the_screen_its_room():
    machine = desktop(replace(card(3.2, link_gbs=6.5), display=True)).with_host(matmul_gflops=240)
    plan = plan_for(machine)
    again = restored(plan.to_dict(), machine)
    assert not streams(plan) and again.to_dict()["devices"] == plan.to_dict()["devices"]


def test_a_saved_plan_that_streams_is_refused_before_it_would_stop():
    table = plan_for(desktop(card(4, link_gbs=25))).to_dict()
    table["devices"][0]["peak_bytes"] = 2 * GIB
    assert table["devices"][0]["streams_experts"]
    with pytest.raises(PlanError, match="more than is free"):
        restored(table, desktop(card(2.7, link_gbs=25)))


@pytest.mark.parametrize("chunk", [256, 1024])
def test_a_saved_plan_that_does_not_say_streams_above_256_tokens(chunk):
    machine, limits = desktop(card(16, link_gbs=100)), Constraints(chunk=chunk)
    table = make_plan(hollow(EXPERTS).dry_run, machine, Workload(8192), limits).to_dict()
    assert table["devices"][0].pop("streams_experts")
    assert streams(restored(table, machine)) == (chunk > 256)


def test_a_saved_plan_that_does_not_say_opens_with_a_slow_cpu_and_no_room_to_stream():
    machine, limits = desktop(card(2.3, link_gbs=13)), Constraints(chunk=256)
    table = make_plan(hollow(EXPERTS).dry_run, machine, Workload(8192), limits).to_dict()
    slow = machine.with_host(matmul_gflops=10)
    with pytest.raises(PlanError, match="needs a faster CPU"):
        restored(table, slow)
    assert not table["devices"][0].pop("streams_experts")
    again = restored(table, slow).to_dict()
    assert (again["chunk"], again["layers"]) == (256, table["layers"])


def test_a_windows_kv_for_the_chunk_counts_against_the_cache_that_keeps_the_cpu_in_time():
    machine = desktop(card(3.97, link_gbs=13)).with_host(matmul_gflops=240)
    layout = plan_for(machine, WINDOWED, 4096).layout
    assert 0.5 < cpu_alone_s(layout) / (0.64 * CHANNEL_TIMEOUT_S) < 1.05


def test_dense_weights_do_not_leave_for_a_ring_that_gains_less_than_they_cost(monkeypatch):
    machine = desktop(card(2.97, link_gbs=13)).with_host(matmul_gflops=240)
    asking = plan_for(machine)
    assert not streams(asking) and not asking.layout.parts[0].stage.host_layers
    monkeypatch.setattr(Fitter, "is_tight", lambda *_: False)
    streaming = plan_for(machine)
    assert streams(streaming) and streaming.layout.parts[0].stage.host_layers
    assert asking.predicted.request_s < 0.97 * streaming.predicted.request_s


def test_a_small_gain_from_never_streaming_does_not_cost_long_prompts_their_large_chunk():
    machine = desktop(card(5.45, link_gbs=13)).with_host(matmul_gflops=240)
    plan = plan_for(machine, "nemotron3-30b-a3b")
    assert streams(plan) and plan.layout.settings.chunk == 8192


def test_an_expert_card_does_not_make_short_prompts_stream_sooner():
    first, model = card(8, link_gbs=25), hollow(EXPERTS).dry_run
    machine, limits = desktop(first, card(12, link_gbs=3.3)), Constraints(expert_gpus=(1,))
    (helped,) = make_plan(model, machine, Workload(8192), limits).layout.parts
    (alone,) = plan_for(desktop(first)).layout.parts
    assert helped.stage.rows_on_demand == alone.stage.rows_on_demand > 256


def test_asking_never_costs_long_prompts_their_large_chunk():
    for link_gbs in (3.0, 6.3):
        machine = desktop(*[card(6, link_gbs=link_gbs)] * 2)
        plan = make_plan(hollow(EXPERTS).dry_run, machine, Workload(32768), Constraints())
        assert plan.layout.settings.chunk == turn(link_gbs).layout.settings.chunk == 8192


def test_the_link_and_the_cpu_together_beat_either_alone():
    routing = Routing(128, 8, RANDOM_SKEW)
    roads = Roads(
        2.0, 1.0, further_s=((1, 0.0), (101, 20.0)), shared_s=0.0, link_start_s=0.0, cpu_start_s=0.0
    )
    both, link, cpu = (
        Misses(routing, each).chunk_s(128, 0.7)
        for each in (roads, roads._replace(cpu_s=math.inf), roads._replace(link_s=math.inf))
    )
    assert link == pytest.approx(2 * 128 * routing.picked_share(128, 0.7))
    assert both < 1 / (1 / link + 1 / cpu)
