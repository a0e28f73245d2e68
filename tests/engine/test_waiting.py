"""Neither a slow grammar nor a stopped process holds up or condemns other work."""

import threading
import time

import pytest

from engine.loading import DENSE, PATIENCE_S, Call, Gate, Script, load, words
from orlop.engine import loop
from orlop.engine.speculation.prices import Prices
from orlop.options import Drafting


class Slow(Script):
    """From its third mask on, each waits for the test."""

    def __init__(self, tokens):
        super().__init__(tokens)
        self.passes, self.reached = threading.Semaphore(2), threading.Event()

    def mask(self):
        if not self.passes.acquire(blocking=False):
            self.reached.set()
            assert self.passes.acquire(timeout=PATIENCE_S)
        return super().mask()


@pytest.mark.parametrize("drafting", [Drafting(lookup=False), Drafting()])
def test_a_request_whose_mask_is_late_sits_out_while_others_finish(monkeypatch, drafting):
    monkeypatch.setattr(Prices, "best", lambda _, chances, overhead=0: (len(chances), 2))
    gate, script = Gate(monkeypatch), Slow([401, 402] * 10)
    with load(DENSE, 512, slots=3, drafting=drafting) as llm:
        other = Call(llm, words(0, 9), 300)
        slow = Call(llm, [401, 402] * 5, 20, grammar=script)
        gate.open()
        assert script.reached.wait(PATIENCE_S)
        assert len(other.reply) == 300
        assert len(Call(llm, words(1, 9), 5).reply) == 5
        assert max(slot.generated_tokens for slot in llm.slots()) == 2
        script.passes.release(20)
        assert slow.tokens == [401, 402] * 10


def test_a_request_is_cancelled_without_waiting_for_its_mask():
    script = Slow([401] * 9)
    with load(DENSE, 256) as llm:
        call = Call(llm, [400], 9, grammar=script)
        assert script.reached.wait(PATIENCE_S)
        call.generation.cancel()
        assert (call.end.reason, len(Call(llm, [400]).reply)) == ("cancelled", 4)
    script.passes.release()


def test_time_that_the_process_did_not_see_pass_is_no_hang(monkeypatch):
    gate = Gate(monkeypatch)
    with load(DENSE, 256) as llm:
        call = Call(llm, words(0, 20))
        gate.wait()
        # This is what the clocks show after SIGSTOP and SIGCONT.
        for name in ("perf_counter", "monotonic", "time"):
            real = getattr(time, name)
            monkeypatch.setattr(time, name, lambda real=real: real() + 1000)
        assert llm.health() is None
        monkeypatch.setattr(loop, "HUNG_S", -19.5)
        while llm.health() is None:
            time.sleep(0.05)
        gate.open()
        assert len(call.reply) == 4
