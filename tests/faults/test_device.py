"""The stand-in driver fails one call of a load or of a session, and the engine has to cope.

By default a few calls fail. With ORLOP_FAULTS=all, in more placements, each allocation, copy and
wait fails in turn, and so do the first and the last of each run of launches.
"""

import random
from itertools import pairwise

import numpy as np
import pytest

import simulator
from engine.loading import words
from faults.loading import CACHED, EVERY, HOST_KV, LONG, SESSION, Placement, ask
from orlop.errors import DeviceError
from orlop.runtime import Cuda
from planner.samples import DENSE, EXPERTS, HYBRID

TRANSFERS = ("cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2")
STACKS = "cuCtxSetLimit"
ALLOCATIONS = ("cuMemAlloc_v2", "cuMemHostRegister_v2", STACKS)
LAUNCH = "cuLaunchKernelEx"
ROUNDING = 0.1
"""A lost prefix is computed again in other chunks, which moves log-probabilities by up to 0.04."""
PLACEMENTS = {
    "cached experts": Placement(EXPERTS, CACHED),
    "host KV": Placement(DENSE, HOST_KV),
}
if EVERY:
    PLACEMENTS |= {
        "host weights": Placement(DENSE, {"host_layers": (0, 1), "cache_limit_slabs": 2}),
        "dense": Placement(DENSE),
        "host KV, exact": Placement(DENSE, HOST_KV, exact=True),
        "cached experts, exact": Placement(EXPERTS, CACHED, exact=True),
        "checkpoints": Placement(HYBRID),
        "two cards": Placement(DENSE, cards=2),
    }


@pytest.fixture(params=PLACEMENTS)
def placement(request, simulated_cards):
    return PLACEMENTS[request.param]


def check(placement, found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if placement.exact else ROUNDING)


def check_error(error):
    assert isinstance(error, DeviceError)
    cause, _, way_out = str(error).rpartition("; ")
    assert cause and way_out and "\n" not in cause
    assert "Panic" not in cause and "report this" not in str(error)


def failures(calls, names):
    """Yield (call, whether it sticks). A sample has one call of each name."""
    named = [[n for n, call in enumerate(calls) if call == name] for name in names]
    sample = [random.Random(0).choice(each) for each in named if each]
    if EVERY:
        numbers = [n for n in range(len(calls)) if calls[n - 1 : n + 2] != [LAUNCH] * 3]
        sticky = sorted({*sample, *numbers[::4]})
    else:
        numbers, sticky = sample, sample[:1]
    print(f"Failing {len(numbers)} of {len(calls)} calls once, and {len(sticky)} for good.")
    return [(n, False) for n in numbers] + [(n, True) for n in sticky]


def test_a_load_plans_again_or_says_why_it_failed(placement, caplog, subtests):
    # A process's first load makes more calls, for the modules that then stay.
    placement.load().close()
    simulator.fail()
    before = simulator.held()
    with placement.load() as engine:
        calls, expected = simulator.calls(), ask(engine, SESSION[1])
    assert simulator.held() == before
    for number, sticks in failures(calls, ALLOCATIONS):
        with subtests.test(calls[number], number=number, sticks=sticks):
            caplog.clear()
            simulator.install(devices=2)
            simulator.fail(number, sticks)
            try:
                engine = placement.load()
            except DeviceError as error:
                check_error(error)
                assert sticks or calls[number] not in ALLOCATIONS
            else:
                with engine:
                    check(placement, ask(engine, SESSION[1]), expected)
                assert "Planning again" in caplog.text or "MemHost" in calls[number]
            assert simulator.held() == before


def test_the_kernels_stacks_are_taken_before_the_pool_and_never_by_a_launch(placement):
    simulator.fail()
    with placement.load() as engine:
        ask(engine, SESSION[1])
        calls = simulator.calls()
    assert STACKS in calls
    assert calls.index(STACKS) < calls.index("cuMemAlloc_v2")
    assert (LAUNCH, STACKS) not in pairwise(calls)


def test_the_last_engine_of_a_card_gives_back_the_stacks(simulated_cards):
    # No other test uses this card, so none can have left an engine on it.
    simulator.install(devices=8)

    def load():
        simulator.fail()
        return Placement(DENSE).load(Cuda(7))

    with load() as first:
        assert STACKS in simulator.calls()
        load().close()
        ask(first, SESSION[1])
        assert STACKS not in simulator.calls()
    with load():
        assert STACKS in simulator.calls()


def test_a_session_loses_one_request_at_most_and_never_answers_wrongly(placement, subtests):
    before = simulator.held()
    with placement.load() as engine:
        simulator.fail()
        expected = [ask(engine, prompt) for prompt in SESSION]
        calls = simulator.calls()
        with pytest.raises(AssertionError):
            check(placement, ask(engine, [*LONG[:48], *words(9, 8), *LONG[56:]]), expected[0])
    for number, sticks in failures(calls, (*TRANSFERS, *ALLOCATIONS)):
        with subtests.test(calls[number], number=number, sticks=sticks):
            simulator.install(devices=2)
            with placement.load() as engine:
                simulator.fail(number, sticks)
                answers = [ask(engine, prompt) for prompt in SESSION]
                errors = [answer for answer in answers if isinstance(answer, Exception)]
                assert sticks or (len(errors) <= 1 and engine.health() is None), errors
            for answer, right in zip(answers, expected, strict=True):
                check_error(answer) if answer in errors else check(placement, answer, right)
            assert simulator.held() == before
