"""llama.cpp's placement flags, on several cards."""

import re
from dataclasses import replace

import pytest

from orlop.errors import PlanError, UsageError
from orlop.machine import Switch
from orlop.planner import Constraints, Workload, make_plan
from orlop.planner.cost import CostModel
from planner.samples import DENSE, EXPERTS, card, desktop, hollow

LAYERS = 12
FAST, SLOW = card(8, "fast", bandwidth_gbs=600), card(8, "slow", link_gbs=3)
PAIR = desktop(FAST, SLOW)


def plan(preset=DENSE, machine=PAIR, context=4096, **limits):
    model = hollow(preset, LAYERS).dry_run
    return make_plan(model, machine, Workload(context), Constraints(**limits))


def layers_with(result, key):
    return [layer["index"] for layer in result.to_dict()["layers"] if layer[key]]


def spans(result):
    return [(part.gpu, len(part.layers)) for part in result.layout.parts]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [(0, 12)]),
        ({"shares": (1, 3)}, [(0, 3), (1, 9)]),
        ({"shares": (1, 3), "gpus": (1, 0)}, [(1, 3), (0, 9)]),
        ({"shares": (0, 1)}, [(1, 12)]),
        ({"shares": (1, 1), "gpu_layers": 8}, [(None, 4), (0, 4), (1, 4)]),
        ({"shares": (1, 3), "main_gpu": 0}, [(1, 9), (0, 3)]),
        ({"main_gpu": 1}, [(0, 12), (1, 0)]),
        ({"main_gpu": 1, "one_gpu": True}, [(1, 12)]),
        ({"overrides": ((r"blk\.[01]\.ffn", 1),)}, [(1, 2), (0, 10)]),
    ],
)
def test_layers_go_where_they_are_sent(limits, expected):
    assert spans(plan(**limits)) == expected


@pytest.mark.parametrize(
    ("link_gbs", "resident"), [(3, [6, 7, 8, 9]), (50, [0, 1, 2, 3]), (12, [0, 1, 6, 7])]
)
def test_kv_goes_behind_the_slowest_link_first_and_alike_cards_take_turns(link_gbs, resident):
    result = plan(machine=desktop(FAST, card(8, link_gbs=link_gbs)), shares=(1, 1), kv_gpu_layers=4)
    assert layers_with(result, "kv_resident") == resident


def test_patterns_move_experts_and_dense_weights_and_the_first_match_counts():
    overrides = ((r"blk\.3\.", 0), (r"blk\.[2-5]\.ffn_.*_exps", None), (r"blk\.7\.attn_q", None))
    result = plan(EXPERTS, overrides=(*overrides, ("absent", None)))
    assert layers_with(result, "experts_cached") == [2, 4, 5]
    assert layers_with(result, "dense_on_host") == [7]
    assert result.notices == ("-ot absent matches no tensor of this model.",)


def test_each_constraint_has_its_own_price():
    reasons = plan(gpu_layers=10, chunk=4096, gpus=(1,)).reasons
    prices = [re.match(r"With (.*) a request takes (\S+) s, against (\S+) s", r) for r in reasons]
    ratios = {found[1]: float(found[2]) / float(found[3]) for found in prices if found}
    assert ratios.pop("-ub 4096") == 1
    assert list(ratios) == ["-dev 1", "-ngl 10", "-ub 4096 -dev 1 -ngl 10"]
    assert min(ratios.values()) > 1.2
    assert "-dev 1 -ngl 10 leaves it no layer" in reasons[0]


@pytest.mark.parametrize(
    ("name", "flag", "value", "step"),
    [
        ("gpu_layers", "-ngl", 1, -1),
        ("host_dense_layers", "--n-cpu-ffn", 12, 1),
        ("spare_vram_mib", "--fit-target", 7400, 1),
    ],
)
def test_a_constraint_that_cannot_be_met_is_named_with_a_value_that_fits(name, flag, value, step):
    machine = desktop(FAST, host_gib=1)
    with pytest.raises(PlanError, match=rf"with {flag} {value} needs \d+ MiB more") as caught:
        plan(DENSE, machine, **{name: value})
    fits = int(re.search(rf"{flag} (\d+) fits", str(caught.value))[1])
    assert plan(DENSE, machine, **{name: fits}).layout.host_shortfall_bytes == 0
    with pytest.raises(PlanError):
        plan(DENSE, machine, **{name: fits + step})


def test_homes_that_no_order_of_cards_can_give_are_refused():
    with pytest.raises(PlanError, match="returns to CUDA0 for layer 5, after layers on CUDA1"):
        plan(overrides=((r"blk\.[15]\.", 0), (r"blk\.3\.", 1)))


@pytest.mark.parametrize(
    ("limits", "said"),
    [
        ({"shares": (1, 1, 1)}, "3 shares for 2 GPUs"),
        ({"shares": (0, 0)}, "no GPU a share"),
        ({"shares": (1, float("nan"))}, "no GPU a share"),
        ({"main_gpu": 2}, r"no GPU 2 \(-mg\)"),
        ({"overrides": (("exps", 5),)}, r"no GPU 5 \(-ot\)"),
        ({"overrides": (("exps", 0),), "gpus": (1,)}, r"options leave out GPU 0 \(-ot\)"),
        ({"overrides": (("(", None),)}, "not a regular expression"),
    ],
)
def test_a_senseless_constraint_is_named(limits, said):
    with pytest.raises(UsageError, match=said):
        plan(**limits)


@pytest.mark.parametrize("shares", [None, (1, 1)])
def test_the_main_gpu_gives_way_where_patterns_put_later_layers_on_another_card(shares):
    patterns = ((r"blk\.[0-2]\.ffn_.*_exps", 0), (r"blk\.[6-8]\.ffn_.*_exps", 1), ("exps", None))
    result = plan(EXPERTS, overrides=patterns, main_gpu=0, shares=shares, gpu_layers=99)
    assert [gpu for gpu, _ in spans(result)] == [0, 1]
    assert layers_with(result, "experts_cached") == [3, 4, 5, 9, 10, 11]
    assert [notice[:16] for notice in result.notices] == ["-mg 0 is ignored"]
    assert not plan(EXPERTS, overrides=patterns, main_gpu=1, shares=shares).notices


@pytest.mark.parametrize(
    ("patterns", "split", "ignored"),
    [
        (((r"blk\.[0-2]\.", 0), (r"blk\.[3-8]\.", 1)), [(0, 3), (1, 9)], True),
        (((r"blk\.[0-2]\.", 0),), [(0, 6), (1, 6)], True),
        (((r"blk\.9\.", 1),), [(0, 6), (1, 6)], True),
        (((r"blk\.9\.", 0),), [(1, 6), (0, 6)], False),
        (((r"blk\.[0-7]\.", 1), (r"blk\.9\.", 0)), [(1, 8), (0, 4)], False),
    ],
)
def test_patterns_come_before_the_shares_and_the_main_gpu(patterns, split, ignored):
    result = plan(EXPERTS, overrides=patterns, main_gpu=0, shares=(1, 1))
    assert spans(result) == split
    assert [notice[:16] for notice in result.notices] == ["-mg 0 is ignored"] * ignored


def test_patterns_decide_the_order_of_three_cards():
    patterns = ((r"blk\.1\.", 2), (r"blk\.5\.", 0), (r"blk\.10\.", 1))
    result = plan(machine=desktop(FAST, SLOW, card(8)), overrides=patterns, main_gpu=0)
    assert [gpu for gpu, _ in spans(result)] == [2, 0, 1]


def test_the_chosen_context_stops_at_the_least_one_asked_for():
    small = desktop(host_gib=2.2)
    assert plan(machine=small, context=None).layout.settings.context < 20000
    with pytest.raises(PlanError, match="a context of 20000"):
        plan(machine=small, context=None, min_context=20000)


def test_chunks_flow_through_two_cards_at_once_unless_a_shared_link_holds_them_up():
    gpu = card(2.5, link_gbs=2, tflops=300)
    apart, switched = (replace(gpu, switch=switch) for switch in (None, Switch("plx", 2)))

    def prefill_s(gpu, chunks):
        # With the CPU's help, such chunks would ask for their experts and not stream them.
        limits = {"shares": (1, 1), "chunk": 512, "cpu_share": False}
        layout = plan(EXPERTS, desktop(gpu, gpu), 16384, **limits).layout
        return sum(CostModel(layout, 1).prefill(layout.settings.chunk * chunks).values()) / chunks

    assert prefill_s(apart, 8) < 0.8 * prefill_s(apart, 1)
    assert prefill_s(switched, 8) > 0.9 * prefill_s(switched, 1)
