"""The price of kernels on a GeForce card, and the cost model beside it."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

import price
from orlop.machine import GIB, read_rig
from orlop.options.planning import RANDOM_SKEW
from orlop.planner import Constraints, Workload, make_plan
from orlop.planner.cost import CostModel
from planner.samples import RIGS, hollow

FLOAT_SUMS, _, HALF_SUMS, BYTES = price.TENSOR_OPS_PER_CLOCK
PRICED_TPS = {"G1": 3042, "G2": 4940}


def report(*launches):
    """As ncu prints it, for a card of 132 multiprocessors."""
    lines = [(price.NAME, *price.METRICS), [""] * (1 + len(price.METRICS))]
    for name, counts in launches:
        counts = {price.MULTIPROCESSORS: 132} | counts
        lines.append((name, *(f"{counts.get(metric, 0):,.0f}" for metric in price.METRICS)))
    return "==PROF== Connected\n" + "\n".join('"' + '","'.join(line) + '"' for line in lines)


def test_each_launch_is_charged_its_largest_bound():
    text = report(
        ("product(Params)", {price.CYCLES: 1e6, FLOAT_SUMS: 48.2e6 * 4096}),
        ("product(Params)", {price.CYCLES: 1e6, BYTES: 48.2e6 * 4096}),
        (
            "void attention<128, (bool)1>(const char *)",
            {FLOAT_SUMS: 512 * 850, HALF_SUMS: 1024 * 850},
        ),
        ("map", {price.CYCLES: 10, price.BYTES[0]: 800e6, price.BYTES[1]: 50e6}),
    )
    card = price.Card(multiprocessors=1, clock_ghz=1, bandwidth_gbs=1)
    launches = [(launch, 1) for launch in price.read_launches(text)]
    assert price.price(launches, card) == pytest.approx(
        {
            ("product", "tensor"): 0.454,
            ("product", "cycles"): 0.132,
            ("attention", "tensor"): 2e-6,
            ("map", "bytes"): 1,
        },
        rel=1e-3,
    )


def test_the_peers_layers_are_priced_from_two_depths(monkeypatch, tmp_path):
    """A stand-in whose output layer takes 7 cycles, its last layer 1, and the others 10 each."""

    def profile(command):
        cycles = [10] * (command[2] - 1) + [1, 7]
        return price.read_launches(report(*(("product", {price.CYCLES: n}) for n in cycles)))

    monkeypatch.setattr(price, "profile", profile)
    monkeypatch.setattr(price, "model_for", lambda row, _: row.layers)
    args = Namespace(layers=4, models=tmp_path, peer=tmp_path, peer_chunk=512)
    launches = price.peer_prompt(*price.PRICED_ROWS["G1"], args)
    seconds = price.price(launches, price.Card(132, 1e-9, 1))
    assert seconds == pytest.approx({("product", "cycles"): 358})


def test_orlop_runs_once_without_the_profiler_which_would_distort_its_probe(monkeypatch, tmp_path):
    runs = []

    def run(words, env, **_):
        runs.append((words, env))
        if words[0] == "ncu":
            Path(words[words.index("--log-file") + 1]).write_text(report(("matvec", {})))
        return Namespace(returncode=0)

    monkeypatch.setattr(price.subprocess, "run", run)
    monkeypatch.setattr(price, "model_for", lambda row, _: row.preset)
    price.our_prompt(*price.PRICED_ROWS["G1"], Namespace(layers=2, models=tmp_path))
    (plain, plain_env), (profiled, profiled_env) = runs
    assert plain[0] != "ncu" == profiled[0]
    assert (plain, plain_env) == (profiled[-len(plain) :], profiled_env)


@pytest.mark.parametrize("name", PRICED_TPS)
def test_predicted_prefill_is_near_its_price(name):
    """A price is of kernels alone, so the card is given room for the whole model."""
    row, _ = price.PRICED_ROWS[name]
    machine = read_rig(RIGS / "3060-32gb.toml")
    machine = replace(machine, gpus=(replace(machine.gpus[0], free_bytes=48 * GIB),))
    plan = make_plan(hollow(row.preset).dry_run, machine, Workload(8192), Constraints())
    seconds = sum(CostModel(plan.layout, RANDOM_SKEW).prefill(row.prompt).values())
    assert row.prompt / seconds == pytest.approx(PRICED_TPS[name], rel=0.15)
