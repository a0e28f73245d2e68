"""How long drafts get, against a fake runtime whose steps have a known price."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import fake
from engine.scheduling import Bench, text
from orlop.engine.speculation.lookup import MAX_MATCH, Lookup, MatchOdds, longest_match

TOKENS = 1500


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_longest_match_is_found_and_the_latest_of_equals(tokens):
    def length(end):
        pairs = zip(reversed(tokens[:end]), reversed(tokens), strict=False)
        return min(next((n for n, (a, b) in enumerate(pairs) if a != b), end), MAX_MATCH)

    most, end = max((length(end), end) for end in range(len(tokens)))
    assert longest_match(array("I", tokens), len(tokens)) == ((end, most) if most else (0, 0))


def test_lookup_copies_on_after_an_edit_and_learns_what_fails():
    tokens, odds = array("I", [*text(0, 100), *text(0, 30)]), MatchOdds()
    lookup = Lookup(tokens, odds)
    assert lookup.draft(3) == [30, 31, 32]
    before = lookup.chances(1)
    tokens.extend([500, 33, 34])
    lookup.follow()
    assert lookup.draft(2) == [35, 36]
    assert odds.of(30).chance < before[0]
    assert Lookup(array("I", [1, 2, 1, 2]), odds).draft(5) == [1, 2, 1, 2, 1]


def seconds_a_token(row_s, right, draft_s=0.05, change_at=None):
    """A plain step takes a second."""
    bench = Bench(pool=4096, drafts=right, row_s=row_s, draft_s=draft_s)
    task = bench.submit([1], TOKENS)
    while change_at and task.generated < change_at:
        bench.tick()
        bench.drafter.right = right if task.generated < change_at else 0.95
    bench.drain()
    assert task.tokens[-1] == fake.next_token(task.tokens[:-1])
    return bench.end(task).decode_s / TOKENS


@pytest.mark.parametrize(("row_s", "right"), [(0.02, 0.95), (0.02, 0.6), (0.3, 0.8), (0.6, 0.95)])
def test_drafts_come_near_the_best_fixed_length(row_s, right):
    def fixed(length):
        return (1 + length * (row_s + 0.05)) / sum(right**n for n in range(length + 1))

    assert seconds_a_token(row_s, right) < 1.08 * min(map(fixed, range(16)))


@pytest.mark.parametrize(
    ("row_s", "right", "draft_s"),
    [(0.02, 0.0, 0.05), (0.4, 0.2, 0.1), (1.0, 0.9, 0.05), (0, 1, 1.2)],
)
def test_drafts_that_do_not_pay_fall_to_nothing(row_s, right, draft_s):
    assert seconds_a_token(row_s, right, draft_s) < 1.03


def test_a_drafter_is_taken_up_again_when_the_text_suits_it():
    assert seconds_a_token(0.02, 0.0, change_at=TOKENS // 3) < 0.6


def test_a_drafter_that_is_never_sure_is_soon_left_alone():
    bench = Bench(pool=4096, drafts=1, row_s=0.02, draft_s=0.1)
    bench.drafter.unsure = True
    assert bench.end(bench.run([1], TOKENS)).decode_s < 1.03 * TOKENS


@pytest.mark.parametrize(("count", "is_read"), [(10, False), (100, False), (600, True)])
def test_a_long_prompt_is_read_only_for_a_reply_that_can_repay_it(count, is_read):
    bench = Bench(pool=4096, drafts=0.95, row_s=0.02, draft_s=0.05)
    bench.drafter.read_s = 0.02
    end = bench.end(bench.run(text(0, 3000), count))
    assert (bench.drafter.seconds > 0) == (end.drafted_tokens > 0) == is_read
    assert end.decode_s < (0.5 if is_read else 1) * count


def test_a_bad_opening_does_not_waste_the_prompt_that_was_read():
    bench = Bench(pool=4096, drafts=0.0, row_s=0.1, draft_s=0.05)
    bench.drafter.read_s = 0.01
    task = bench.submit(text(0, 2500), TOKENS)
    while task.generated < 100:
        bench.tick()
    bench.drafter.right = 0.95
    bench.drain()
    assert bench.end(task).decode_s < 0.8 * TOKENS
