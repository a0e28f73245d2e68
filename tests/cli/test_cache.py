"""`orlop list`, `pull` and `rm`, against a local stand-in for the hub."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from files.builders import write_folder
from files.local_hub import COMMIT
from orlop.cli import main
from orlop.files import open_model, resolve
from planner.samples import DENSE, EXPERTS, tiny


@pytest.fixture
def orlop(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ORLOP_CACHE", str(tmp_path / "cache"))
    hub.files = {"m-Q4_K_M.gguf": tiny(DENSE), "m-Q8_0.gguf": tiny(EXPERTS)}

    def orlop(*arguments, status=0):
        with pytest.raises(SystemExit, match=f"^{status}$"):
            main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return orlop


def listed(orlop):
    return {row["name"]: row["kind"] for row in json.loads(orlop("list", "--json").out)}


def test_models_are_pulled_listed_and_removed(orlop, tmp_path):
    assert "No model is cached" in orlop("list").err
    path = Path(orlop("pull", "user/repo").out.strip())
    assert path.read_bytes() == tiny(DENSE).read_bytes()
    hf_hub_download("user/repo", "m-Q8_0.gguf", revision=COMMIT)
    assert listed(orlop) == {"user/repo:Q4_K_M": "download", "user/repo:Q8_0": "download"}
    assert f"{path.stat().st_size / 1e6:.1f} MB" in orlop("list").out

    assert "several cached models" in orlop("rm", "user/repo", status=1).err
    assert "not in the cache" in orlop("rm", "user/repo:Q8_0", tiny(DENSE), status=1).err
    assert len(listed(orlop)) == 2
    orlop("rm", "hf.co/user/repo:q8_0")
    assert list(listed(orlop)) == ["user/repo:Q4_K_M"]
    orlop("rm", "user/repo")
    files = (path for path in (tmp_path / "hub").rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) < 1000


@pytest.mark.parametrize("command", ["run -p Hi", "pull"])
@pytest.mark.parametrize("lacking", ["architecture", "pre-tokenizer"])
def test_what_cannot_run_is_refused_from_its_header(orlop, hub, tmp_path, command, lacking):
    model = open_model(tiny(DENSE))
    key = "general.architecture" if lacking == "architecture" else "tokenizer.ggml.pre"
    old = model.metadata[key].encode()
    before, _, after = tiny(DENSE).read_bytes().partition(key.encode())
    path = hub.files["m-Q4_K_M.gguf"] = tmp_path / "odd.gguf"
    path.write_bytes(before + key.encode() + after.replace(old, b"z" * len(old), 1))
    said = orlop(*command.split(), "user/repo", status=1).err
    assert lacking in said and "zzz" in said and "orlop-header" not in said
    assert not listed(orlop)


def test_an_unfinished_download_is_shown_and_can_be_removed(orlop):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve("user/repo", progress=interrupt)
    assert listed(orlop) == {"user/repo:Q4_K_M": "unfinished"}
    orlop("rm", "user/repo")
    assert not listed(orlop)


def test_removing_a_folder_removes_only_its_import(orlop, tmp_path):
    folder = tmp_path / "my--model"
    write_folder(folder)
    before = sorted(folder.iterdir())
    assert listed(orlop) == {} and {resolve(folder).stem: "import"} == listed(orlop)
    orlop("rm", folder)
    assert (listed(orlop), sorted(folder.iterdir())) == ({}, before)


def test_a_broken_link_hides_nothing_else_and_a_shared_blob_stays(orlop, tmp_path):
    path = Path(hf_hub_download("user/repo", "m-Q4_K_M.gguf", revision=COMMIT))
    path.with_name("m-Q2_K.gguf").symlink_to("../../blobs/gone")
    path.with_name("m-Q4_0.gguf").symlink_to(path.readlink())
    assert list(listed(orlop)) == ["user/repo:Q4_0", "user/repo:Q4_K_M"]
    assert resolve("user/repo", offline=True) == path
    orlop("rm", "user/repo:Q4_0")
    assert path.read_bytes() == tiny(DENSE).read_bytes()
    orlop("rm", "user/repo")
    files = (path for path in (tmp_path / "hub").rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) < 1000
