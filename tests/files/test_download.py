"""Downloads go on where they stopped, and are checked, over plain HTTP and over Xet."""

import _thread
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from files import local_hub
from files.local_hub import COMMIT, XET_CHUNK_BYTES, Hub
from orlop.errors import DownloadError
from orlop.files import resolve
from orlop.files.download import download
from orlop.files.header import stamp
from orlop.files.inventory import cached_models
from orlop.progress import silent

hub = local_hub.hub
CONTENT = random.Random(0).randbytes(1 << 20)
KEPT_BYTES = 700_001
STALL = """
import time
from orlop.files import resolve
def stall(activity, done, total):
    if done >= total // 2:
        print(done, flush=True)
        time.sleep(60)
resolve("user/repo", progress=stall)
"""


@pytest.fixture(autouse=True)
def offered(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.files["m.gguf"] = tmp_path / "source"
    hub.files["m.gguf"].write_bytes(CONTENT)


@pytest.fixture
def unfinished(hub, tmp_path):
    def interrupt(activity, done, total):
        if done >= KEPT_BYTES:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve("user/repo", progress=interrupt)
    (draft,) = tmp_path.rglob("*.partial")
    draft.write_bytes(draft.read_bytes()[:KEPT_BYTES])
    hub.sent_bytes = 0
    return draft


@pytest.mark.parametrize(
    ("mode", "extra_bytes"), [("", 0), ("xet", XET_CHUNK_BYTES), ("no ranges", KEPT_BYTES)]
)
def test_only_the_rest_is_fetched_and_progress_moves_forward(hub, unfinished, mode, extra_bytes):
    hub.mode, reports = mode, []
    path = resolve("user/repo", progress=lambda *report: reports.append(report))
    assert path.read_bytes() == CONTENT and not unfinished.exists()
    assert 0 <= hub.sent_bytes - (len(CONTENT) - KEPT_BYTES) <= extra_bytes
    assert bool(hub.sent_bytes + KEPT_BYTES - len(CONTENT)) == bool(mode)
    assert reports == sorted(reports)
    assert reports[-1] == ("Downloading m.gguf", len(CONTENT), len(CONTENT))


@pytest.mark.parametrize("mode", ["", "xet"])
def test_a_process_that_is_killed_half_way_leaves_only_the_rest_to_fetch(hub, monkeypatch, mode):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    hub.mode = mode
    with subprocess.Popen([sys.executable, "-c", STALL], stdout=subprocess.PIPE) as process:
        done_bytes = int(process.stdout.readline())
        process.kill()
    hub.sent_bytes = 0
    assert resolve("user/repo").read_bytes() == CONTENT
    assert hub.sent_bytes <= len(CONTENT) - done_bytes + 2 * XET_CHUNK_BYTES


@pytest.mark.parametrize("stalls_at", ["token", "block"])
def test_ctrl_c_ends_a_xet_download_that_has_stalled(hub, monkeypatch, stalls_at):
    hub.mode, ended, send, pressed_at = "xet", threading.Event(), Hub.send_xet, []

    def stall(handler, route):
        if route == [stalls_at] and not pressed_at:
            pressed_at.append(time.monotonic())
            _thread.interrupt_main()
            ended.wait(20)
        send(handler, route)

    monkeypatch.setattr(Hub, "send_xet", stall)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            resolve("user/repo")
    finally:
        signal.signal(signal.SIGINT, earlier)
        ended.set()
    assert time.monotonic() - pressed_at[0] < 15
    assert resolve("user/repo").read_bytes() == CONTENT


def test_a_new_revision_goes_on_with_the_same_file(hub, unfinished):
    hub.commit = "3" * 40
    assert resolve("user/repo").read_bytes() == CONTENT
    assert hub.sent_bytes == len(CONTENT) - KEPT_BYTES


def test_a_changed_file_starts_again(hub, unfinished):
    hub.commit = "3" * 40
    hub.files["m.gguf"].write_bytes(CONTENT[::-1])
    assert resolve("user/repo").read_bytes() == CONTENT[::-1]


def test_a_connection_that_keeps_breaking_loses_nothing(hub):
    hub.breaks_after = 300_000
    assert resolve("user/repo").read_bytes() == CONTENT
    assert hub.sent_bytes == len(CONTENT)


@pytest.mark.parametrize("place", ["in transit", "on disk"])
def test_damage_is_found_and_not_kept(hub, unfinished, place):
    if place == "on disk":
        unfinished.write_bytes(bytes(KEPT_BYTES))
    else:
        hub.mode = "damaged"
    with pytest.raises(DownloadError, match="does not match its hash"):
        resolve("user/repo")
    hub.mode = ""
    assert resolve("user/repo").read_bytes() == CONTENT


def test_a_path_that_is_too_long_is_not_blamed_on_the_network(hub, monkeypatch):
    def refuse(*_):
        # wine has no such limit, so this plays what each system says.
        number = errno.ENOENT if sys.platform == "win32" else errno.ENAMETOOLONG
        raise OSError(number, "refused", "m" * 260)

    monkeypatch.setattr("orlop.files.download.download", refuse)
    with pytest.raises(DownloadError, match="too long; set HF_HOME"):
        resolve("user/repo")


def test_other_programs_find_the_download(hub):
    path = resolve("user/repo")
    found = hf_hub_download("user/repo", "m.gguf", revision=COMMIT, local_files_only=True)
    assert found == str(path)


@pytest.mark.parametrize("etag", [None, "no-hash"])
@pytest.mark.parametrize("mode", ["no size", "no length"])
@pytest.mark.parametrize("content", [CONTENT, b""], ids=["full", "empty"])
def test_a_file_whose_size_is_not_announced_arrives_whole(hub, mode, etag, content):
    hub.mode, hub.etag = mode, etag
    hub.files["m.gguf"].write_bytes(content)
    assert resolve("user/repo").stat().st_size == len(content)


@pytest.fixture
def parts(hub, tmp_path):
    """A model in two parts, of which the first has been downloaded."""
    hub.files = {f"m-0000{n}-of-00002.gguf": tmp_path / f"part{n}" for n in (1, 2)}
    for step, path in zip((1, -1), hub.files.values(), strict=True):
        path.write_bytes(CONTENT[::step])

    def interrupt(activity, done, total):
        if "00002-of" in activity:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve("user/repo", progress=interrupt)
    (draft,) = tmp_path.rglob("*.partial")
    draft.write_bytes(b"")
    hub.sent_bytes, hub.commit = 0, "3" * 40
    return list(hub.files.values())


@pytest.mark.parametrize("change", ["none", "changed", "no links"])
def test_a_new_revision_keeps_each_finished_part_that_is_the_same(hub, parts, monkeypatch, change):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "exFAT has no links")

    if change == "changed":
        parts[0].write_bytes(bytes(len(CONTENT)))
    elif change == "no links":
        monkeypatch.setattr(os, "link", refuse)
    reports = []
    first = resolve("user/repo", progress=lambda *report: reports.append(report))
    found = [first.with_name(name).read_bytes() for name in hub.files]
    assert found == [part.read_bytes() for part in parts]
    assert hub.sent_bytes == len(CONTENT) * (1 if change == "none" else 2)
    assert reports == sorted(reports)


def test_a_linked_part_counts_once(parts):
    resolve("user/repo")
    assert [model.size_bytes for model in cached_models()] == [2 * len(CONTENT)]


def test_a_new_revision_leaves_a_file_that_may_be_open_as_it_is(hub):
    earlier = resolve("user/repo")
    opened = stamp(earlier.stat())
    hub.commit = "3" * 40
    newer = download("user/repo", ["m.gguf"], hub.commit, None, silent) / "m.gguf"
    assert newer.read_bytes() == CONTENT and not newer.samefile(earlier)
    assert stamp(earlier.stat()) == opened


def test_what_was_fetched_of_a_file_that_has_changed_is_removed(hub, unfinished):
    hub.commit = "3" * 40
    hub.files["m.gguf"].write_bytes(CONTENT[::-1])
    present = []
    resolve("user/repo", progress=lambda *_: present.append(unfinished.exists()))
    assert not any(present)


def test_an_older_file_is_left_to_the_process_that_is_fetching_it(hub, tmp_path):
    newer = []

    def meanwhile(*_):
        if not newer:
            hub.commit, hub.files["m.gguf"] = "3" * 40, tmp_path / "newer"
            hub.files["m.gguf"].write_bytes(CONTENT[::-1])
            newer.append(resolve("user/repo"))

    assert resolve("user/repo", progress=meanwhile).read_bytes() == CONTENT
    assert newer[0].read_bytes() == CONTENT[::-1]


def test_a_disk_without_room_is_told_what_to_free(hub, unfinished, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    said = r"repo: m\.gguf needs another 1 MB, and 0 MB are free; free some space, or set HF_HOME"
    with pytest.raises(DownloadError, match=said):
        resolve("user/repo")
    assert unfinished.stat().st_size == KEPT_BYTES and not hub.sent_bytes


def test_no_part_is_fetched_unless_all_have_room(hub, monkeypatch):
    hub.files = {f"m-0000{n}-of-00003.gguf": hub.files["m.gguf"] for n in (1, 2, 3)}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * len(CONTENT) - 1))
    with pytest.raises(DownloadError, match="3 files need another 4 MB, and 3 MB are free"):
        resolve("user/repo")
    assert not hub.sent_bytes


def test_finished_and_begun_parts_need_no_room_again(hub, parts, tmp_path, monkeypatch):
    (draft,) = tmp_path.rglob("*.partial")
    draft.write_bytes(parts[1].read_bytes()[:KEPT_BYTES])
    rest_bytes = len(CONTENT) - KEPT_BYTES
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=rest_bytes))
    assert resolve("user/repo").read_bytes() == CONTENT
    assert hub.sent_bytes == rest_bytes


@pytest.mark.parametrize("number", [errno.EACCES, errno.EPERM, errno.EROFS])
def test_a_cache_that_cannot_be_written_is_not_called_full(hub, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "refused", "m.gguf")

    monkeypatch.setattr("orlop.files.download.exclusive", refuse)
    with pytest.raises(DownloadError, match="a folder that you can write to"):
        resolve("user/repo")


@pytest.mark.parametrize("mode", ["", "no size", "xet"])
def test_only_the_hub_gets_the_token(hub, tmp_path, monkeypatch, mode):
    hub.mode = mode
    with monkeypatch.context() as undone, local_hub.serving(Hub, tmp_path, undone) as storage:
        for name in ("files", "commit", "sent_bytes", "mode", "breaks_after", "asked"):
            setattr(storage, name, getattr(hub, name))
        undone.undo()
        storage.tokens, hub.storage = set(), local_hub.address(storage)
        assert resolve("user/repo", hf_token="hf_secret").read_bytes() == CONTENT
    assert ("api", "Bearer hf_secret") in hub.tokens
    assert storage.tokens == (set() if mode == "xet" else {("storage", None)})


@pytest.mark.parametrize("token", ["hf_secret\r\n", " hf_secret "])
def test_a_token_is_taken_without_the_space_around_it(hub, token):
    assert resolve("user/repo", hf_token=token).read_bytes() == CONTENT
    assert {sent for _, sent in hub.tokens} == {"Bearer hf_secret"}


@pytest.mark.parametrize("token", ["hf_secret\nhf_other", "hf_secret\u200b"])
def test_a_token_that_cannot_be_sent_is_blamed_and_not_shown(hub, token):
    with pytest.raises(DownloadError, match="the token") as raised:
        resolve("user/repo", hf_token=token)
    assert "secret" not in "".join(traceback.format_exception(raised.value))
