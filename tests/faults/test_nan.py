"""Weights that are not numbers fail the requests that meet them, and no others."""

import shutil

import pytest

from engine.loading import words
from faults.loading import CACHED, EVERY, HOST_KV, Placement, ask
from orlop.errors import DeviceError
from orlop.files import open_model
from planner.samples import DENSE, EXPERTS, HYBRID, WINDOWED, tiny

BAD_TOKEN = 200
PLACEMENTS = {"cached experts": Placement(EXPERTS, CACHED), "state": Placement(HYBRID)}
if EVERY:
    PLACEMENTS |= {
        "dense": Placement(DENSE),
        "exact": Placement(DENSE, exact=True),
        "experts": Placement(EXPERTS),
        "host KV": Placement(DENSE, HOST_KV),
        "window": Placement(WINDOWED),
    }


def damaged(preset, folder, name, row=0):
    """All bits set are NaN in every float type, and so in every block's scale."""
    path = shutil.copy(tiny(preset), folder)
    tensor = open_model(tiny(preset)).tensors[name]
    row_bytes = tensor.nbytes // tensor.shape[0]
    with open(path, "r+b") as file:
        file.seek(tensor.offset + row * row_bytes)
        file.write(b"\xff" * row_bytes)
    return path


def check_refused(answer):
    assert isinstance(answer, DeviceError)
    assert "not numbers" in str(answer)


@pytest.mark.parametrize("name", ["output.weight", "blk.0.ffn_down.weight", "blk.0.attn_v.weight"])
def test_a_damaged_row_gives_an_error_and_no_text(card, tmp_path, name):
    with Placement(DENSE).load(card, damaged(DENSE, tmp_path, name)) as engine:
        for temperature in (0, 1):
            with pytest.raises(DeviceError, match="not numbers"):
                engine.generate(words(0, 3), max_tokens=2, temperature=temperature)
        assert engine.health() is None


@pytest.mark.parametrize("name", PLACEMENTS)
def test_what_a_failed_request_left_in_memory_harms_no_other(card, tmp_path, name):
    placement = PLACEMENTS[name]
    path = damaged(placement.preset, tmp_path, "token_embd.weight", BAD_TOKEN)
    with placement.load(card, path) as engine:
        expected = ask(engine, words(0, 3))
        assert isinstance(expected, list)
        for slot in (0, 1):
            engine.erase_slot(slot).result()
        for prompt in ([BAD_TOKEN], [*words(1, 2), BAD_TOKEN, *words(2, 6)]):
            check_refused(ask(engine, prompt))
        for slot in (0, 1):
            engine.erase_slot(slot).result()
        for found, right in zip(ask(engine, words(0, 3)), expected, strict=True):
            assert found == pytest.approx(right, abs=0.1)
