"""What a plan tells the user to expect, and to change."""

from dataclasses import replace
from functools import cache

import pytest

from orlop.machine.geforce import data_sheet
from orlop.machine.graph import peak_tflops
from orlop.planner import Constraints, Workload, make_plan
from orlop.planner.advice import best_changes
from orlop.planner.causes import HOST_KV
from orlop.planner.cost import CostModel, Request
from orlop.planner.efficiency import EXPECTED
from orlop.planner.speeds import AGENT, CHAT
from orlop.scheduler.metrics import Metrics
from planner.samples import DENSE, EXPERTS, card, desktop, hollow


@cache
def plan(preset, gpu, context=32768):
    return make_plan(hollow(preset).dry_run, desktop(gpu), Workload(context), Constraints())


def test_a_short_chat_is_faster_than_a_turn_deep_in_the_context():
    found = plan(DENSE, card(7.3))
    chat, agent = found.speeds[CHAT], found.speeds[AGENT]
    assert (chat.request.depth, agent.request.prompt, agent.request.depth) == (256, 2048, 24576)
    assert chat.decode_tps.low > agent.decode_tps.high
    assert agent.decode_tps.expected > found.predicted.decode_tps
    assert found.predicted_at(256, 128, 256, 1).decode_tps == pytest.approx(
        chat.decode_tps.expected
    )


def test_metrics_say_where_their_rates_were_measured():
    metrics = Metrics()
    assert metrics.measured_at == (0, 0, 0, 0)
    metrics.count_step(1, 0, 300, 150, 1.0)
    metrics.count_step(1, 0, 100, 350, 1.0)
    for sequences, depth in [(1, 100)] * 50 + [(2, 5000)] * 200:
        metrics.count_step(sequences, sequences, 0, depth, 0.1)
    assert metrics.measured_at == (200, 200, 5000, 2)


def test_advice_compares_the_same_request_so_a_smaller_context_is_no_gain():
    found = plan(DENSE, card(7.3))
    changes = best_changes(hollow(DENSE).dry_run, found, Constraints())
    assert "-ctk q8_0 -ctv q8_0" in [change.what for change in changes]
    assert not any(change.what.startswith("-c ") for change in changes)
    assert all(change.speed.request == found.speeds[change.request].request for change in changes)


@pytest.mark.parametrize(
    ("name", "link_gbs", "advised"),
    [("RTX 3060", 24, []), ("RTX 3060", 15, ["26"]), ("GeForce RTX 4060 Ti", 13, [])],
)
def test_no_slot_is_advised_that_the_card_could_not_use(name, link_gbs, advised):
    found = plan(DENSE, replace(card(4, name, link_gbs), arch=data_sheet(name)["arch"]), 4096)
    changes = best_changes(hollow(DENSE).dry_run, found, Constraints())
    assert [it.what.split()[3] for it in changes if it.what.startswith("A slot")] == advised


def test_a_reply_pays_for_refilling_the_cache_and_more_so_behind_a_slow_link():
    def lost_share(link_gbs, prompt):
        costs = CostModel(plan(EXPERTS, card(12, link_gbs=link_gbs), 8192).layout, None)
        return (
            costs.reply_s(Request(prompt, 64, 4096)) / (64 * sum(costs.decode(4096).values())) - 1
        )

    assert lost_share(3.3, 4096) > 2 * lost_share(25, 4096) > 0
    assert lost_share(3.3, 4096) > 10 * lost_share(3.3, 32)


def test_the_cpu_attends_at_a_smaller_share_of_its_peak_in_decode_than_in_a_prompt():
    machine = desktop().with_host(matmul_gflops=100)
    layout = make_plan(hollow(DENSE).dry_run, machine, Workload(32768), Constraints()).layout
    costs = CostModel(layout, None)
    decode_s = sum(costs.decode(30000).values()) - sum(costs.decode(10000).values())
    prompt_s = sum(costs.prefill(512, 30000).values()) - sum(costs.prefill(512, 10000).values())
    assert 1.5 < decode_s / (prompt_s / 512) < 3


def test_the_cpus_help_with_host_kv_is_priced_by_its_attention_in_decode():
    machine = desktop(card(7.3)).with_host(matmul_gflops=300)
    limits = Constraints(kv_gpu_layers=0)
    layout = make_plan(hollow(DENSE).dry_run, machine, Workload(32768), limits).layout
    slower = replace(EXPECTED, cpu_decode_attention=EXPECTED.cpu_decode_attention / 2)
    usual_s, slower_s = (CostModel(layout, None, it).decode(30000) for it in (EXPECTED, slower))
    assert slower_s[HOST_KV] > 1.2 * usual_s[HOST_KV]


def test_a_gtx_16_card_decodes_like_its_rtx_twin_and_prefills_far_slower():
    def geforce(name):
        sheet = data_sheet(name)
        sizes = (sheet[key] for key in ("arch", "multiprocessors", "clock_ghz", "tensor_cores"))
        return plan(DENSE, replace(card(8), tflops=peak_tflops(*sizes), **sheet), 4096).predicted

    gtx, rtx = geforce("GTX 1660 SUPER"), geforce("RTX 2060")
    assert gtx.decode_tps == pytest.approx(rtx.decode_tps, rel=0.1)
    assert gtx.prefill_tps < rtx.prefill_tps / 5
