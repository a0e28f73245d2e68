"""The search against brute force, which sizes every layout of a short model by the dry run."""

import math
import random
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise, permutations, product

import pytest

from orlop.loading import Model
from orlop.machine import GIB
from orlop.planner import Constraints, Workload
from orlop.planner.estimate import KV_SHARES, MISFIT_S
from orlop.planner.search import CPU_CHUNK, Leaf, Search
from planner.generated import CASES, case
from planner.samples import DENSE, EXPERTS, HYBRID, WINDOWED, card, desktop, hollow, tiny


def placements(search):
    """Every role for every card, every order and every split, as spans and expert cards."""
    end, gpus = search.cuts[-1], search.gpus
    has_experts = any(cost.experts for cost in search.fitter.costs)
    teams = [(order, ()) for n in range(len(gpus)) for order in permutations(gpus, n + 1)]
    teams += [((a,), (b,)) for a, b in permutations(gpus, 2) if has_experts]
    for (order, cards), first in product(teams, [(), (None,)]):
        for cuts in combinations(search.cuts[1:-1], len(first + order) - 1):
            ranges = zip(first + order, pairwise((0, *cuts, end)), strict=True)
            yield [(home, *layers) for home, layers in ranges], cards


def stages(search, span, cards, chunk, kv_shares=KV_SHARES, tiered=False):
    """Every offload level with every share of KV, as far as they fit on the card.

    With the drive, a stage caches all of its experts or none.
    """
    fitter = search.fitter
    levels = range(1 if span[0] is None else 2 * search.cuts[-1])
    for choice in dict.fromkeys(search.rules.choice(span, n, set(), cards) for n in levels):
        routed = sum(cost.experts > 0 for cost in fitter.costs[span[1] : span[2]])
        if tiered and 0 < len(choice.weights.cached_layers) < routed:
            continue
        for share in kv_shares if choice.weights.cached_layers or not choice.cards else ():
            part = fitter.with_kv(choice, chunk, share, 0 if tiered else None)
            if not fitter.lacking_bytes(fitter.layout([part], chunk)):
                yield choice, share, part


def exhaustive_s(search, kv_shares=KV_SHARES):
    fitter, alone = search.fitter, search.rules.choice((None, 0, search.cuts[-1]), 0, set())

    @cache
    def options(span, cards, chunk, tiered):
        """Those that no other beats in every part of the load and in host memory at once."""
        rated = {}
        for choice, share, part in stages(search, span, cards, chunk, kv_shares, tiered):
            (load,) = fitter.prices.loads(fitter.layout([part], chunk), search.request)
            held_bytes = part.expert_cache_bytes + part.sizes.weights_bytes
            rated.setdefault((*map(float, load), part.host_bytes, -held_bytes), (choice, share))
        return [
            option
            for key, option in rated.items()
            if not any(
                other != key and all(map(lambda a, b: a <= b, other, key)) for other in rated
            )
        ]

    leaves = [Leaf((alone,), (1.0,), chunk) for chunk in search.chunks if chunk <= CPU_CHUNK]
    is_tight = (
        fitter.base.experts_before[-1] and fitter.tier_room_bytes < 2 * fitter.base.model_bytes
    )
    ways = product(placements(search), search.chunks, {False, bool(is_tight)})
    for (spans, cards), chunk, tiered in ways:
        for picked in product(*(options(span, cards, chunk, tiered) for span in spans)):
            leaves.append(Leaf(*zip(*picked, strict=True), chunk, tiered))
    best_s = min(search.size(leaf).score for leaf in leaves)
    return best_s if best_s < MISFIT_S else math.inf


@pytest.mark.parametrize("seed", range(CASES // 16))
def test_the_plan_is_that_of_brute_force_and_a_refusal_means_that_none_exists(seed, monkeypatch):
    monkeypatch.setattr("orlop.planner.search.CHUNKS", (1, 512, 2048))
    model, machine, workload = case(seed, layers=3, card_counts=(1, 2))
    search = Search(model, machine, workload, Constraints(), workload.context)
    found_s = search.fastest.score if search.fits() else math.inf
    assert found_s == pytest.approx(exhaustive_s(search), rel=1e-3)


def test_a_card_just_short_of_every_layer_is_not_given_up_for_near_misses():
    def fastest(free_gib):
        machine = desktop(card(free_gib, link_gbs=13)).with_host(matmul_gflops=60)
        return Search(hollow(EXPERTS).dry_run, machine, Workload(8192), Constraints(), 8192).fastest

    found = [fastest(free_gib) for free_gib in (0.8, 0.9, 0.96, 1.0, 1.04)]
    assert all(more.score < less.score for less, more in pairwise(found))
    assert 0 < found[-2].layout.cpu_layers < 8


@pytest.mark.parametrize("seed", range(CASES // 10))
def test_a_host_with_not_a_byte_to_spare_gets_its_plan(seed):
    rng = random.Random(seed)
    preset, context = rng.choice([DENSE, EXPERTS, HYBRID, WINDOWED]), rng.choice([300, 4096])
    model = rng.choice([Model.open(tiny(preset)), hollow(preset, 4)])
    shares = [rng.uniform(0.4, 1.1) for _ in range(rng.randint(1, 2))]
    each_gib = model.file.size_bytes / GIB / len(shares)
    machine = desktop(*(card(0.5 + each_gib * share) for share in shares))
    inputs = (Workload(context), Constraints(), context)
    search = Search(model.dry_run, machine, *inputs)

    @cache
    def least_bytes(span):
        parts = (part for _, _, part in stages(search, span, (), 1, (1.0, 0.0)))
        return min((part.host_bytes for part in parts), default=math.inf)

    stages_bytes = min(sum(map(least_bytes, spans)) for spans, _ in placements(search))
    reserve_bytes = min(machine.host.free_bytes - search.fitter.host_room_bytes, stages_bytes // 3)
    host = replace(machine.host, free_bytes=stages_bytes + reserve_bytes)
    assert Search(model.dry_run, replace(machine, host=host), *inputs).fits()
