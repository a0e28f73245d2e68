"""Everything that people save as text reads the same whichever editor or shell wrote it."""

import codecs
import io
import json
import sys

import pytest

from files.builders import write_folder
from orlop.cli.overrides import TEMPLATE_KEY, Overrides
from orlop.cli.piped import with_piped_text
from orlop.cli.serve_options import Network, Replies
from orlop.errors import Error
from orlop.files import open_model, resolve
from orlop.loading import Job
from orlop.machine import read_rig
from orlop.planner import Constraints, Workload
from orlop.text_files import MAX_BYTES

TEMPLATE = "{{ messages }}\nBüro\n"


def piped(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
        return with_piped_text(None, raw=False)


def imported(path):
    folder = path.with_suffix(".model")
    write_folder(folder)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}', encoding="utf-8-sig")
    (folder / "chat_template.jinja").write_bytes(path.read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORLOP_CACHE", str(path.parent / "cache"))
        return open_model(resolve(folder)).metadata[TEMPLATE_KEY]


# How each is read, a clean file, and what that gives.
READERS = {
    "rig": (
        lambda path: read_rig(path).name,
        '# A rig\nname = "Büro"\n[host]\nfree_gib = 8\ncores = 2\nbandwidth_gbs = 40\n',
        "Büro",
    ),
    "plan": (
        lambda path: Job.from_files(Workload(), Constraints(), plan=path).saved_plan,
        '{\n"notes": ["Büro"]}\n',
        {"notes": ["Büro"]},
    ),
    "template": (
        lambda path: Overrides(template_file=str(path)).metadata()[TEMPLATE_KEY],
        TEMPLATE,
        TEMPLATE,
    ),
    "imported template": (imported, TEMPLATE, TEMPLATE),
    "grammar": (
        lambda path: Replies(grammar_file=str(path)).fields()["grammar"],
        'root ::=\n"Büro"\n',
        'root ::=\n"Büro"\n',
    ),
    "schema": (
        lambda path: Replies(json_schema_file=str(path)).fields()["json_schema"],
        json.dumps({"const": "Büro"}, indent=1, ensure_ascii=False),
        {"const": "Büro"},
    ),
    "keys": (
        lambda path: Network(api_key_file=str(path)).access().keys,
        "first\n# Büro\nsecond\n",
        ("first", "second"),
    ),
    "prompt": (piped, "Hello\nBüro\n", "Hello\nBüro"),
}


@pytest.mark.parametrize("kind", READERS)
def test_marks_line_endings_and_wide_characters_change_nothing(tmp_path, kind):
    read, clean, expected = READERS[kind]
    windows = clean.replace("\n", "\r\n")
    forms = [windows.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")]
    forms += [codecs.BOM_UTF16_BE + windows.encode("utf-16-be"), clean.encode("utf-32")]
    forms += [
        2 * codecs.BOM_UTF8 + clean.encode(),
        clean.replace("\n", "\r").encode(),
        clean.encode(),
    ]
    for index, data in enumerate(forms):
        (path := tmp_path / f"form{index}.txt").write_bytes(data)
        assert read(path) == expected


@pytest.mark.parametrize("kind", READERS)
def test_what_cannot_be_read_for_certain_is_refused_with_the_cause(tmp_path, kind):
    read, clean, _ = READERS[kind]
    forms = {
        "line 2 is not UTF-8": clean.encode("cp1252"),
        "it is not UTF-8 or UTF-16": clean.encode("utf-16")[:-1],
        # As `>>` in PowerShell leaves a file that something else began.
        "zero bytes": clean.encode() + "more".encode("utf-16-le"),
    }
    for index, (cause, data) in enumerate(forms.items()):
        (path := tmp_path / f"form{index}.txt").write_bytes(data)
        with pytest.raises(Error, match=f"^.*{cause}.*save it as UTF-8.*$"):
            read(path)


@pytest.mark.parametrize("kind", ["rig", "plan", "template"])
def test_a_huge_or_empty_file_a_folder_and_an_impossible_name(tmp_path, kind):
    read, _, _ = READERS[kind]
    (tmp_path / "huge").write_bytes(b" " * (MAX_BYTES + 1))
    causes = {tmp_path / "huge": "larger than 4 MiB", tmp_path: "directory", "a\0": "not a path"}
    (tmp_path / "empty").write_text("\r\n", encoding="utf-16")
    causes[tmp_path / "empty"] = "it is empty"
    for path, cause in causes.items():
        with pytest.raises(Error, match=cause):
            read(path)
