"""Files that earlier releases wrote. Never write one again: mend the reader instead."""

import json

import pytest

import orlop
from engine.loading import Call
from formats.frozen import CHECKPOINT, MODELS, PROMPT, SAVED, engine, model
from orlop.engine import slot_file
from orlop.errors import FileError
from orlop.machine import GIB, Gpu, Host, Machine, Switch, read_rig
from orlop.planner.plan import FORMAT
from served import Server

SETTINGS = ("context", "chunk", "output_device", "sequences", "cache_type_k", "cache_type_v")
PLACES = ("device", "experts_cached", "dense_on_host", "kv_on_host")


def continuations(llm):
    """From the end, and then from the checkpoint."""
    for prompt in ([*PROMPT, 5], [*PROMPT[:CHECKPOINT], 7]):
        call = Call(llm, prompt, 1, logprobs=20)
        (token,) = call.reply
        yield call.cached, [logprob for _, logprob in token.logprobs.top]


@pytest.mark.parametrize("version", range(1, slot_file.VERSION + 1))
@pytest.mark.parametrize("kind", MODELS)
def test_a_slot_file_goes_on_as_its_tokens_would(tmp_path, kind, version):
    path = SAVED / f"{kind}-{version}.slot"
    with engine(kind) as llm:
        assert llm.restore_slot(0, path).result().tokens == len(PROMPT)
        if version == slot_file.VERSION:
            llm.save_slot(0, tmp_path / "again").result()
            assert (tmp_path / "again").read_bytes() == path.read_bytes()
        cached, restored = zip(*continuations(llm), strict=True)
    with engine(kind) as llm:
        _, computed = zip(*continuations(llm), strict=True)
    assert cached == (len(PROMPT), CHECKPOINT)
    # The file may come from a processor that rounds differently.
    assert [pytest.approx(each, abs=2e-3) for each in computed] == list(restored)


def test_a_slot_file_that_names_no_owner_opens_under_no_key_of_several():
    kind = next(iter(MODELS))
    with engine(kind) as llm, pytest.raises(FileError, match="too old to say which API key"):
        llm.restore_slot(0, SAVED / f"{kind}-1.slot", "second key").result()


def test_a_slot_file_that_names_no_owner_migrates_to_a_key_and_a_salt(tmp_path):
    old = SAVED / "windowed-1.slot"
    with orlop.load(model("windowed"), context=256, emulate=SAVED / "rig-1.toml") as llm:
        llm.assign_slot_file(old, tmp_path / "keyed", api_key="a")
        llm.assign_slot_file(old, tmp_path / "salted", api_key="a", cache_salt="s")
    options = ("--emulate", SAVED / "rig-1.toml", "--api-key", "a,b", "--slot-save-path", tmp_path)
    with Server(model("windowed"), "-c", 256, *options) as server:

        def send(path, key, **body):
            return server.send(path, body, headers={"x-api-key": key}).json()

        for name, salt in ("keyed", {}), ("salted", {"cache_salt": "s"}):
            assert "error" in send("/slots/0?action=restore", "b", filename=name, **salt)
            restored = send("/slots/0?action=restore", "a", filename=name, **salt)
            assert restored["n_restored"] == len(PROMPT)
            reply = send("/completion", "a", prompt=[*PROMPT, 5], n_predict=1, **salt)
            assert reply["timings"]["cache_n"] == len(PROMPT)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_plan_places_everything_as_it_says(version):
    def decisions(plan):
        layers = [[layer[key] for key in PLACES] for layer in plan["layers"]]
        return layers, [plan[key] for key in (*SETTINGS, "exact")]

    path = SAVED / f"plan-{version}.json"
    saved = json.loads(path.read_bytes())
    with orlop.load(model("windowed"), plan=path, emulate=SAVED / "rig-1.toml") as llm:
        loaded = llm.plan.to_dict()
        assert len(Call(llm, PROMPT, 3).tokens) == 3
    assert decisions(loaded) == decisions(saved)
    assert set(saved) <= set(loaded)
    for now, then in zip(loaded["devices"], saved["devices"], strict=True):
        assert now["name"] == then["name"]
        assert now["expert_cache_bytes"] <= then["expert_cache_bytes"]


def test_a_rig_file_gives_every_figure():
    assert read_rig(SAVED / "rig-1.toml") == Machine(
        "Every key",
        Host(4 * GIB, 2, 60, 70, 10, 100, GIB),
        (
            Gpu("first", GIB // 2, GIB // 8, 500, 50, 20, 9),
            Gpu("second", GIB * 3 // 4, GIB // 2, 300, 25, 6, 6, switch=Switch("chipset", 7)),
        ),
    )
