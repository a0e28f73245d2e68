"""An import deletes the weights that orlop fetched and no others, whatever revisions are cached."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download

from files import local_hub
from files.builders import model_tensors, write_folder
from orlop.errors import DownloadError
from orlop.files import resolve

hub = local_hub.hub
SHARDS = ["part0.safetensors", "part1.safetensors"]


@pytest.fixture
def publish(hub, tmp_path):
    """Makes a revision, whose weights have the same size whatever their scale. Returns that."""

    def publish(number, scale):
        tensors = {name: scale * values for name, values in model_tensors("Llama").items()}
        write_folder(tmp_path / "remote", tensors=tensors, shards=2)
        hub.files = {path.name: path for path in (tmp_path / "remote").iterdir()}
        hub.commit = str(number) * 40
        return sum(hub.files[name].stat().st_size for name in SHARDS)

    return publish


def fetch_as_another_program(hub, name):
    return Path(hf_hub_download("user/repo", name, revision=hub.commit))


def weights_in(tmp_path):
    return sorted((tmp_path / "hub").rglob("part*.safetensors*"))


def interrupt_at(start):
    def progress(activity, *_):
        if activity.startswith(start):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve("user/repo", progress=progress)


@pytest.mark.parametrize("during", SHARDS)
def test_a_shard_that_another_program_fetches_meanwhile_is_kept(hub, publish, tmp_path, during):
    theirs = []

    def meanwhile(activity, *_):
        if activity == f"Downloading {during}" and not theirs:
            theirs.append(fetch_as_another_program(hub, SHARDS[1]))

    publish(1, scale=1)
    resolve("user/repo", progress=meanwhile)
    assert weights_in(tmp_path) == theirs
    assert theirs[0].read_bytes() == hub.files[SHARDS[1]].read_bytes()


@pytest.mark.parametrize("scale", [1, 2], ids=["linked", "downloaded"])
def test_only_another_programs_older_revision_is_left(hub, publish, tmp_path, scale):
    publish(1, scale=1)
    theirs = [fetch_as_another_program(hub, name) for name in SHARDS]
    contents = [path.read_bytes() for path in theirs]
    # Without symbolic links, as on Windows, the hub's client keeps no blobs.
    for path in theirs:
        path.resolve().replace(path)
    publish(2, scale)
    resolve("user/repo")
    assert weights_in(tmp_path) == theirs
    assert [path.read_bytes() for path in theirs] == contents


def test_other_weights_of_the_same_size_save_no_room(hub, publish, tmp_path, monkeypatch):
    publish(1, scale=1)
    theirs = [fetch_as_another_program(hub, name) for name in SHARDS]
    size_bytes = publish(2, scale=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size_bytes - 1))
    with pytest.raises(DownloadError, match="cannot import"):
        resolve("user/repo")
    assert weights_in(tmp_path) == theirs


@pytest.mark.parametrize("scale", [1, 2], ids=["the same", "changed"])
def test_an_interrupted_import_of_an_older_revision_takes_no_room(
    hub, publish, tmp_path, monkeypatch, scale
):
    def disk_usage(_):
        sizes = {path.stat().st_ino: path.stat().st_size for path in weights_in(tmp_path)}
        return SimpleNamespace(free=int(2.1 * size_bytes) - sum(sizes.values()))

    size_bytes = publish(1, scale=1)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    interrupt_at("Importing")
    publish(2, scale)
    activities = set()
    resolve("user/repo", progress=lambda activity, *_: activities.add(activity))
    assert (f"Downloading {SHARDS[0]}" in activities) == (scale == 2)
    assert not weights_in(tmp_path)


@pytest.mark.parametrize("scale", [1, 2], ids=["the same", "changed"])
def test_a_refused_import_keeps_the_weights_of_an_older_revision(
    hub, publish, tmp_path, monkeypatch, scale
):
    publish(1, scale=1)
    interrupt_at("Importing")
    older = weights_in(tmp_path)
    publish(2, scale)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(DownloadError, match="cannot import"):
        resolve("user/repo")
    assert len(older) == len(SHARDS)
    assert set(older) <= set(weights_in(tmp_path))


def test_a_draft_goes_once_another_program_has_fetched_its_file(hub, publish, tmp_path):
    publish(1, scale=1)
    interrupt_at(f"Downloading {SHARDS[0]}")
    assert [path.suffix for path in weights_in(tmp_path)] == [".partial"]
    theirs = fetch_as_another_program(hub, SHARDS[0])
    resolve("user/repo")
    assert weights_in(tmp_path) == [theirs]
