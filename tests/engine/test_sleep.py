"""A sleeping model holds no runtime, and wakes with its conversations."""

import pytest

from engine.loading import DENSE, KINDS, Call, load, words
from orlop import runtime
from orlop.errors import DeviceError, UsageError
from planner.samples import rig_file


@pytest.mark.parametrize("preset", KINDS)
def test_conversations_in_slots_and_in_the_cache_survive_two_sleeps(preset):
    def go_on(llm, rest):
        firsts = [words(0, 150), words(1, 100), words(2, 20)]
        replies = [Call(llm, prompt, cache_scope=n).tokens for n, prompt in enumerate(firsts)]
        rest()
        prompts = [[*first, *reply, 5] for first, reply in zip(firsts, replies, strict=True)]
        later = [(0, [*firsts[0][:130], 7]), *enumerate(prompts), ("other", firsts[1])]
        # Each ends before the next begins, and the third is too short to be parked again.
        calls = (Call(llm, prompt, cache_scope=n) for n, prompt in reversed(later[2:4]))
        seen = [(call.reply, call.cached) for call in calls]
        calls = (Call(llm, prompt, cache_scope=n) for n, prompt in (*later[:2], later[4]))
        return seen + [(call.reply, call.cached) for call in calls]

    def rest():
        for _ in range(2):
            before, old = llm.metrics().requests, llm._loop._runtime
            llm.sleep()
            with pytest.raises(UsageError, match="closed"):
                old.stats()
            assert (llm.is_sleeping, llm.health(), llm.slots()[0].tokens) == (True, None, 0)
            assert llm.stats() and llm.tokenize("Hi")
            llm.wake()
            assert (llm.is_sleeping, llm.metrics().requests) == (False, before)

    with load(preset, 320, slots=2, rig=rig_file(1 << 26)) as llm:
        expected = go_on(llm, lambda: None)
    with load(preset, 320, slots=2, rig=rig_file(1 << 26)) as llm:
        assert go_on(llm, rest) == expected
    assert [cached for _, cached in expected[:2]] == [23, 103]
    assert (expected[2][1] >= 118, expected[4][1]) == (True, 0)


def test_it_sleeps_only_when_idle_and_stays_asleep_after_a_failed_wake(monkeypatch):
    def fail(*_):
        raise DeviceError("a game has the card")

    with load(DENSE, 512) as llm:
        llm._loop._tasks.add(None)
        with pytest.raises(UsageError, match="during a request"):
            llm.sleep()
        llm._loop._tasks.clear()
        assert Call(llm, words(0, 80)).reply
        llm.sleep()
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match="a game"):
            patch.setattr(runtime, "start", fail)
            llm.wake()
        with pytest.raises(UsageError, match="asleep"):
            Call(llm, [400])
        llm.wake()
        assert Call(llm, words(0, 80)).cached == 79
        llm.sleep()
    llm.wake()
    assert "closed" in llm.health()
