import numpy as np
import pytest

from orlop.engine.sampling import make_sampler
from orlop.errors import DeviceError
from runtime.record_samplers import CASES, HISTORIES, PLAIN, RECORDED, SIZE, TOKENIZER

LOGITS = np.random.default_rng(0).normal(0, 2.5, 300).astype(np.float32)


def sampler(history=(), **options):
    return make_sampler(PLAIN | {"seed": 0} | options, {}, 4096, TOKENIZER, history)


def distribution(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    kept = np.argsort(-LOGITS)[: top_k or None]
    odds = np.exp(LOGITS[kept].astype(float))
    kept = kept[(np.cumsum(odds) - odds < top_p * odds.sum()) & (odds >= min_p * odds[0])]
    weights = np.zeros(len(LOGITS))
    weights[kept] = np.exp(LOGITS[kept] / temperature)
    return weights / weights.sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 3.0, "top_p": 0.6},
        {"temperature": 3.0, "min_p": 0.1},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    ],
)
def test_draws_follow_the_distribution(options):
    draw, count, expected = sampler(**options), 20000, distribution(**options)
    seen = np.bincount([draw.sample(LOGITS) for _ in range(count)], minlength=len(LOGITS))
    assert not seen[expected == 0].any()
    assert (abs(seen - count * expected) <= 5 * np.sqrt(count * expected) + 3).all()


def test_a_seed_fixes_the_draws():
    def draws(seed):
        draw = sampler(seed=seed)
        return [draw.sample(LOGITS) for _ in range(50)]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [0, 0, 0, 0]),
        ({"repeat_penalty": 2.0}, [0, 1, 0, 0]),
        ({"repeat_penalty": 2.0, "repeat_last_n": 1}, [0, 1, 0, 1]),
        ({"presence_penalty": 3.5}, [0, 1, 2, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1]),
    ],
)
def test_penalties(options, tokens):
    draw, logits = sampler(temperature=0, **options), np.float32([4, 3, 1])
    assert [draw.sample(logits) for _ in tokens] == tokens


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_are_an_error(value):
    logits = LOGITS.copy()
    logits[-1] = value
    with pytest.raises(DeviceError, match="not numbers"):
        sampler(temperature=0).sample(logits)


@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("repeat_penalty", [1.0, 1.5])
def test_a_few_biases_draw_what_they_do_under_a_mask_that_allows_all(top_k, repeat_penalty):
    best, second, *_, worst = np.argsort(-LOGITS).tolist()
    draws = []
    for mask in (None, np.full(10, 0xFFFFFFFF, np.uint32)):
        each = sampler(top_k=top_k, repeat_penalty=repeat_penalty)
        each.set_bias([(best, -np.inf), (second, -1.0), (worst, 14.0), (999, 50.0)])
        each.allow(mask)
        draws.append([each.sample(LOGITS) for _ in range(500)])
    assert draws[0] == draws[1]
    assert best not in draws[0] and {second, worst} <= set(draws[0])


def test_a_tie_goes_to_the_first_token_whether_or_not_the_other_is_biased():
    logits = np.zeros(3000, np.float32)
    logits[[100, 2000]] = 5
    greedy = sampler(temperature=0.0)
    greedy.set_bias([(2000, 0.0)])
    assert greedy.sample(logits) == 100


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("masked", [False, True])
def test_each_sampler_leaves_the_probabilities_that_llama_cpps_does(name, masked):
    recorded = np.load(RECORDED)
    for history, logits, expected in zip(
        HISTORIES, recorded["logits"], recorded[name], strict=True
    ):
        draw = make_sampler(CASES[name], {}, 4096, TOKENIZER, history)
        draw.allow(np.full(9, 0xFFFFFFFF, np.uint32) if masked else None)
        draw.report(SIZE, after_sampling=True)
        token, found = draw.sample(logits), np.zeros(SIZE)
        chosen, top = draw.logprobs()
        for id, logprob in top:
            found[id] = np.exp(logprob)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-20, err_msg=str(history))
        assert (token, chosen) in top


def test_xtc_acts_as_often_as_it_is_told_to():
    draw = sampler(xtc_probability=0.25, temperature=0.0)
    assert 400 < sum(draw.sample(np.float32([1, 0.5, -9])) for _ in range(2000)) < 600


def test_dry_breaks_a_loop():
    draw, logits = sampler(temperature=0.0, dry_multiplier=0.8), np.float32([3, 0])
    assert [draw.sample(logits) for _ in range(7)] == [0, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"dry_multiplier": 1e6, "dry_base": 1e6, "dry_penalty_last_n": -1},
        {"dry_multiplier": 1e6, "dry_base": 1e6, "dry_penalty_last_n": -1, "temperature": 1e-30},
        {"samplers": ["infill"]},
        {"xtc_probability": 1.0, "xtc_threshold": 0.0, "typical_p": 0.0, "top_p": 0.0},
        {"dynatemp_range": 1e6, "dynatemp_exponent": 0.0, "top_n_sigma": 1e-9, "min_keep": 10**9},
    ],
)
def test_no_sampler_draws_outside_the_mask(options):
    draw = sampler([0] * 500 + [1] * 500, **options)
    draw.allow(np.uint32([0x3FF]))
    assert all(draw.sample(np.zeros(SIZE, np.float32)) < 10 for _ in range(20))
    draw = sampler([1] * 500, **options)
    draw.allow(np.uint32([2]))
    assert draw.sample(LOGITS) == 1
