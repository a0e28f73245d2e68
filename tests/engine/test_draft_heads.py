"""A draft block in a file of its own, and using a block unasked. All weights are synthetic."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest

import orlop
from engine.loading import DENSE, HYBRID, Call, load, words
from engine.test_speculation import NEXTN, always_worth_it, with_block  # noqa: F401
from files.conftest import private_cache  # noqa: F401
from files.local_hub import hub  # noqa: F401
from orlop.errors import UsageError
from orlop.loading import Job, Model, make_job_plan
from orlop.options import Drafting
from orlop.planner import Constraints, Workload
from planner.samples import RIGS, card, desktop, folder, tiny
from synth_gguf.models import PRESETS, shrink
from synth_gguf.write import write_model, write_mtp

AUTO, MOE = Drafting.named(None, None), "qwen3.5-35b-a3b"


@cache
def apart(preset, with_tables=False):
    """The model and the head that `with_block` has in one file."""
    shape, root = shrink(PRESETS[preset]), folder() / f"apart-{preset}-{with_tables}"
    root.mkdir()
    write_model(root / "model.gguf", preset, shape, False, 0, False)
    write_mtp(root / "head.gguf", preset, shape, 0, False, with_tables)
    return root / "model.gguf", root / "head.gguf"


@pytest.mark.parametrize(("preset", "with_tables"), [(HYBRID, True), ("qwen3.8-flash-next", False)])
def test_a_separate_head_drafts_as_the_same_block_inside_the_file(preset, with_tables):
    def drafts(path, drafting):
        with load(preset, 512, path=path, drafting=drafting) as llm:
            drafter, seen = llm._loop._runner._speculator._drafter, []
            draft = drafter.draft
            drafter.draft = lambda *a: seen.extend((found := draft(*a)).values()) or found
            return Call(llm, words(0, 30), 12).reply, seen[0]

    model, head = apart(preset, with_tables)
    inside = drafts(with_block(preset), replace(NEXTN, max_tokens=3))
    assert drafts(model, replace(NEXTN, max_tokens=3, model=head)) == inside
    assert len(inside[1]) == 3


@pytest.mark.parametrize(
    ("model_name", "head_name"),
    [("m.gguf", "mtp-m.gguf"), ("m.gguf", "MTP/m-Q8_0.gguf"), ("Q4_0/m.gguf", "m-MTP.gguf")],
)
def test_a_suitable_head_is_found_beside_the_model(tmp_path, model_name, head_name):
    def put(source, name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        return shutil.copy(source, tmp_path / name)

    model = Model.open(put(apart(HYBRID)[0], model_name))
    put(apart(MOE)[1], "a-mtp.gguf")
    put(with_block(HYBRID), "b-mtp.gguf")
    (tmp_path / "c-mtp.gguf").write_bytes(b"GGUF")
    assert model.with_drafter(AUTO).drafter is None
    path = put(apart(HYBRID)[1], head_name)
    assert model.with_drafter(AUTO).drafter_file.paths == [path]
    assert model.with_drafter(Drafting.named("ngram", None)).drafter is None


def test_a_repositorys_head_is_planned_with_and_comes_with_its_model(hub):  # noqa: F811
    hub.files["m-Q4_K_M.gguf"], hub.files["m-Q8_0-MTP.gguf"] = apart(HYBRID)
    rig = RIGS / "desktop-8gb.toml"
    assert orlop.plan("user/repo", machine=rig, spec_type="draft-mtp").to_dict()["drafter"]
    head = Model.open("user/repo").with_drafter(AUTO).drafter_file
    assert head.paths[0].name == "m-Q8_0-MTP.gguf"


def test_a_head_that_would_not_be_used_is_downloaded_by_a_later_run(hub):  # noqa: F811
    hub.files["m-Q4_K_M.gguf"], hub.files["m-Q8_0-MTP.gguf"] = apart(HYBRID)
    with orlop.load("user/repo", context=64, threads=1, spec_type="none") as llm:
        assert [path.name for path in llm.file.paths[0].parent.iterdir()] == ["m-Q4_K_M.gguf"]
    assert Model.open("user/repo", offline=True).with_drafter(AUTO).drafter is None
    later = Model.open("user/repo", drafting=AUTO).with_drafter(AUTO)
    assert later.drafter and later.drafter_file.paths[0].name == "m-Q8_0-MTP.gguf"


@pytest.mark.parametrize("has_head", [True, False])
def test_the_hub_is_asked_for_a_head_only_once(hub, has_head):  # noqa: F811
    hub.files["m-Q4_K_M.gguf"] = apart(HYBRID)[0]
    hub.files |= {"mtp-m.gguf": apart(HYBRID)[1]} if has_head else {}
    Model.open("user/repo")
    hub.asked.clear()
    assert bool(Model.open("user/repo").with_drafter(AUTO).drafter) == has_head
    assert not hub.asked.is_set()


def test_the_wrong_kind_of_file_is_named():
    model = Model.open(apart(HYBRID)[0])
    with pytest.raises(UsageError, match="head of another model"):
        model.with_drafter(Drafting(model=apart(MOE)[1]))
    with pytest.raises(UsageError, match="needs a draft head"):
        model.with_drafter(Drafting(nextn=True, model=tiny(DENSE)))


def test_a_block_is_used_unasked_only_where_it_pays():
    def plan(path, machine, saved=None):
        job = Job(Workload(8192), Constraints(), machine, saved_plan=saved, drafting=AUTO)
        return make_job_plan(Model.open(path).with_drafter(AUTO), job).to_dict()

    path, machine = folder() / "hollow-block.gguf", desktop(card(6))
    write_model(path, "nextn", replace(PRESETS[HYBRID], layers=24, nextn=True), False, 0, True)
    offloaded = plan(path, machine)
    assert offloaded["drafter"] and "draft block is used" in json.dumps(offloaded["notes"])
    assert plan(path, machine, offloaded)["drafter"] == offloaded["drafter"]
    # A step of a tiny model costs less than drafting does.
    small = plan(with_block(HYBRID), machine)
    assert not small["drafter"] and "draft block is not used" in json.dumps(small["notes"])
    assert plan(with_block(HYBRID), machine, small)["drafter"] is None
