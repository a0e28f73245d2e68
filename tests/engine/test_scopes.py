"""What one cache scope has computed is invisible to every other."""

import pytest

from engine.loading import DENSE, KINDS, Call, load, words
from engine.scheduling import Bench, text
from orlop.errors import FileError, UsageError
from orlop.options import Drafting
from planner.samples import tiny

SECRET = words(0, 150)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed"])
@pytest.mark.parametrize("slots", [1, 3])
def test_a_right_guess_and_a_wrong_one_look_the_same(kind, slots):
    def observed(first):
        """The guesser's reuse and steps, and the cache's size, beside a victim at every stage."""
        bench, guess = Bench(kind, slots, pool=4096), text(0, 400)
        victim = text(first, 400)
        bench.submit(victim, 20, cache_scope="victim", checkpoints=[200])
        seen = [bench.run(guess, cache_scope="guesser")]
        for scope, prompt in (("victim", [*victim, 1]), ("guesser", guess)) * 2:
            bench.run(text(9000, 100), cache_scope="third", slot=0)
            seen.append(bench.run(prompt, cache_scope=scope, slot=0))
        return [task.cached for task in seen], bench.runtime.steps, bench.runtime.stored

    right = observed(0)
    assert right == observed(5000)
    assert right[0][0] == 0 and min(right[0][1:]) > 380


@pytest.mark.parametrize("preset", KINDS)
def test_slots_and_their_files_stay_with_their_scope(tmp_path, preset):
    path, own, other = tmp_path / "slot", ("key", ""), ("key", "salt")
    with load(preset, 256) as llm:
        assert Call(llm, SECRET, 1, cache_scope=own).cached == 0
        assert llm.slots()[0].cache_scope == own
        for refused in (llm.save_slot(0, path, other), llm.erase_slot(0, other)):
            with pytest.raises(UsageError, match="another API key"):
                refused.result()
        assert llm.save_slot(0, path, own).result().tokens == llm.erase_slot(0, own).result() == 150
        with pytest.raises(FileError, match="another model, API key"):
            llm.restore_slot(0, path, other).result()
        llm.restore_slot(0, path, own).result()
        assert Call(llm, [*SECRET, 5], cache_scope=other, slot=0).cached == 0
        assert Call(llm, [*SECRET, 5], cache_scope=own).cached == 150


def test_a_drafter_reads_again_what_it_read_for_another_scope():
    with load(DENSE, 512, drafting=Drafting(lookup=False, model=tiny(DENSE))) as llm:
        drafter = llm._loop._runner._speculator._drafter
        first = Call(llm, SECRET, 1, cache_scope="a")
        assert first.reply
        drafter.draft({first.generation: 1}, lambda: 0.0)
        assert drafter.backlog(first.generation) == 0
        second = Call(llm, SECRET, 1, cache_scope="b")
        assert second.reply
        assert drafter.backlog(second.generation) == 151
