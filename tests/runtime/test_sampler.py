import numpy as np
import pytest

from orlop import _core
from orlop.errors import DeviceError

NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "seed": 0,
}
LOGITS = np.random.default_rng(0).normal(0, 2.5, 300).astype(np.float32)


def sampler(**options):
    return _core.Sampler(**NEUTRAL | options)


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
