"""A short, repeatable run of each fuzz target, which needs no fuzzer."""

import importlib
import random
from collections import Counter

import pytest

from fuzz import slots


@pytest.fixture(scope="module", autouse=True)
def close_engines():
    yield
    slots.close()


@pytest.mark.parametrize(
    ("name", "count", "outcomes"),
    [
        ("models", 150, {"header", "program", "plan", "step"}),
        ("slots", 60, {True, False}),
        ("plans", 100, {True, False}),
        ("calls", 600, {True, False}),
    ],
)
def test_a_changed_input_works_or_gets_our_error(name, count, outcomes):
    target, rng = importlib.import_module(f"fuzz.{name}"), random.Random(0)
    seeds = target.seeds()
    reached = Counter(target.check(target.mutate(rng.choice(seeds), rng)) for _ in range(count))
    assert outcomes <= set(reached), reached
