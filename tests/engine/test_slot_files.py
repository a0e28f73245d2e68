import shutil
import sys
from pathlib import Path

import pytest

from engine.loading import DENSE, HYBRID, KINDS, Call, load, words
from orlop.engine import load_engine
from orlop.errors import FileError, UsageError
from orlop.loading import Job, Model
from orlop.planner import Constraints, Workload
from planner.samples import rig_file, tiny

PROMPT = words(0, 150)


@pytest.mark.parametrize("preset", KINDS)
def test_a_restart_on_another_placement_changes_neither_reuse_nor_text(tmp_path, preset):
    def go_on(llm):
        calls = []
        for prompt in (PROMPT + first.tokens + [5, 6], [*PROMPT[:145], 7], [*PROMPT[:80], 8]):
            calls.append(Call(llm, prompt))
            calls[-1].end  # noqa: B018
        return [(call.cached, call.reply) for call in calls]

    path = tmp_path / "slot"
    with load(preset, 256) as llm:
        first = Call(llm, PROMPT, 20, checkpoints=[70])
        first.next()
        saved = llm.save_slot(0, path).result()
        expected = go_on(llm)
    assert (saved.tokens, saved.file_bytes) == (169, path.stat().st_size)
    assert list(tmp_path.iterdir()) == [path]
    # On Windows the folder decides who may read a new file.
    assert path.stat().st_mode & 0o777 == 0o600 or sys.platform == "win32"
    assert [cached for cached, _ in expected] == (
        [169, 145, 80] if preset == DENSE else [169, 142, 70]
    )
    with load(preset, 320, slots=2, rig=rig_file(1 << 30)) as llm:
        assert llm.plan.layout.parts[-1].gpu == 0
        assert llm.restore_slot(1, path).result().tokens == llm.slots()[1].tokens == 169
        assert go_on(llm) == expected


def test_files_need_no_host_cache_and_an_empty_slot_is_saved_too(tmp_path):
    with load(HYBRID, 256, cache_ram_mib=0) as llm:
        assert llm.save_slot(0, tmp_path / "empty").result().tokens == 0
        prompt = PROMPT + Call(llm, PROMPT).tokens
        llm.save_slot(0, tmp_path / "full").result()
        expected = Call(llm, prompt).reply
        assert llm.restore_slot(0, tmp_path / "empty").result().tokens == llm.slots()[0].tokens == 0
        llm.restore_slot(0, tmp_path / "full").result()
        again = Call(llm, prompt)
        assert (again.reply, again.cached) == (expected, 153)
        assert llm.erase_slot(0).result() == 157


def test_bad_files_are_refused_and_harm_nothing(tmp_path):
    def save(name, **options):
        with load(DENSE, **{"context": 256, **options}) as other:
            Call(other, words(1, options.get("context", 20)), 1).end  # noqa: B018
            other.save_slot(0, tmp_path / name).result()

    tuned = shutil.copy(tiny(DENSE), tmp_path / "tuned.gguf")
    with load(DENSE, 256) as llm:
        tensor = llm.file.tensors["blk.0.attn_norm.weight"]
        with tuned.open("r+b") as file:
            file.seek(tensor.offset)
            file.write(bytes(4))
        save("tuned", path=tuned)
        save("quantised", k_type="q8_0")
        save("long", context=257)

        expected = Call(llm, PROMPT).reply
        llm.save_slot(0, tmp_path / "good").result()
        good, kv_bytes = (tmp_path / "good").read_bytes(), llm.stats()["kv_bytes"]
        (tmp_path / "link").symlink_to("good")
        (tmp_path / "folder").mkdir()
        named = {"tuned": "another model", "quantised": "KV types", "long": "257 tokens"}
        named |= {"link": "cannot read", "missing": "cannot read", "folder": "not a plain file"}
        for name, reason in named.items():
            with pytest.raises(FileError, match=reason):
                llm.restore_slot(0, tmp_path / name).result()

        contents = [(good[:size], "cut short") for size in (0, 30, 100, len(good) - 1)]
        contents += [(good + b"\0", "damaged"), (b"qsgg" + good[4:], "not written by orlop")]
        for at in (*range(0, 80, 3), len(good) // 2, len(good) - 1):
            contents.append((good[:at] + bytes([good[at] ^ 0x81]) + good[at + 1 :], "slot file"))
        for content, reason in contents:
            (tmp_path / "bad").write_bytes(content)
            with pytest.raises(FileError, match=reason):
                llm.restore_slot(0, tmp_path / "bad").result()
        with pytest.raises(FileError, match="cannot write"):
            llm.save_slot(0, tmp_path / "folder").result()
        with pytest.raises(UsageError, match="no slot 1"):
            llm.save_slot(1, tmp_path / "good")

        again = Call(llm, PROMPT)
        assert (again.reply, again.cached, llm.stats()["kv_bytes"]) == (expected, 149, kv_bytes)
        assert not list(tmp_path.glob(".*"))


def test_a_save_replaces_only_a_slot_file(tmp_path):
    model = shutil.copy(tiny(DENSE), tmp_path / "model.gguf")
    (tmp_path / "empty").touch()
    with load(DENSE, 256, path=model) as llm:
        for _ in range(2):
            llm.save_slot(0, tmp_path / "slot").result()
        (tmp_path / "link").symlink_to("slot")
        for name in ("model.gguf", "empty", "link"):
            with pytest.raises(FileError, match="not a slot file"):
                llm.save_slot(0, tmp_path / name).result()
    assert model.read_bytes() == tiny(DENSE).read_bytes()


def test_nothing_is_saved_in_the_name_of_a_file_that_changed_after_loading(tmp_path):
    model = shutil.copy(tiny(DENSE), tmp_path / "model.gguf")
    with load(DENSE, 256, path=model) as llm:
        assert Call(llm, PROMPT).reply
        model.write_bytes(model.read_bytes()[:-64] + bytes(64))
        with pytest.raises(FileError, match="changed"):
            llm.save_slot(0, tmp_path / "slot").result()
    assert list(tmp_path.iterdir()) == [model]


def test_a_file_that_changes_between_its_header_and_its_weights_is_refused(tmp_path):
    path = shutil.copy(tiny(DENSE), tmp_path / "model.gguf")
    model, job = Model.open(path), Job(Workload(256), Constraints(threads=1))
    Path(shutil.copy(path, tmp_path / "new")).replace(path)
    with pytest.raises(FileError, match="changed"):
        load_engine(model, job)
