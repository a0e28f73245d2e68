"""Planning a Hugging Face name, against a local stand-in for the hub."""

import pytest

import orlop
from files.builders import write_gguf
from orlop.errors import DownloadError, FileError
from orlop.files import open_model, remote
from orlop.files.locate import locate
from planner.samples import EXPERTS, RIGS, hollow, tiny

RIG = RIGS / "desktop-8gb.toml"


def test_a_large_model_is_planned_from_its_header_alone(hub, tmp_path):
    path = hub.files["big-Q4_K_M.gguf"] = hollow(EXPERTS).file.paths[0]
    hub.files["big-Q8_0.gguf"] = None
    expected = orlop.plan(path, machine=RIG, context=4096).to_dict()
    assert orlop.plan("user/repo", machine=RIG, context=4096).to_dict() == expected
    assert 0 < hub.sent_bytes < path.stat().st_size / 1000
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize("mode", ["", "no ranges"])
def test_the_header_is_right_wherever_the_first_request_ends(hub, monkeypatch, mode):
    hub.files["m.gguf"], hub.mode = tiny(EXPERTS), mode
    expected = open_model(tiny(EXPERTS))
    data_start = min(tensor.offset for tensor in expected.tensors.values())
    for first_bytes in (300, *range(data_start - 48, data_start + 1, 12)):
        monkeypatch.setattr(remote, "FIRST_REQUEST_BYTES", first_bytes)
        found = locate("user/repo").header()
        assert (found.metadata, found.tensors) == (expected.metadata, expected.tensors)


def test_every_part_of_a_split_model_is_read(hub, tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    hub.files = {path.name: path for path in sorted(tmp_path.glob("m-*-of-00003.gguf"))}
    *_, path = hub.files.values()
    assert locate("user/repo").header().tensors == open_model(path).tensors
    del hub.files[path.name]
    with pytest.raises(DownloadError, match=f"lacks {path.name}"):
        locate("user/repo").header()


@pytest.mark.parametrize(
    ("name", "mode", "said"),
    [
        ("user/other", "", "neither a file here nor a repository"),
        ("user/repo:Q2_K", "", "has no Q2_K"),
        ("user/repo", "cut", "cut short"),
        ("user/repo", "wrong range", "other bytes"),
    ],
)
def test_a_failure_of_the_hub_is_named(hub, name, mode, said):
    hub.files["m.gguf"], hub.mode = tiny(EXPERTS), mode
    with pytest.raises(DownloadError, match=said):
        orlop.plan(name, machine=RIG)


def test_a_foreign_file_is_named_by_its_place_on_the_hub(hub):
    hub.files["m.gguf"] = RIG
    with pytest.raises(FileError, match=r"^user/repo/m\.gguf is "):
        orlop.plan("user/repo", machine=RIG)
