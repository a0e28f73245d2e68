import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import orlop
import rig as rig_benchmark
from orlop.cli import main
from orlop.loading import Model
from orlop.machine import Switch, read_rig, rig_text
from planner.samples import (
    DENSE,
    EXPERTS,
    RIGS,
    card,
    desktop,
    hollow,
    rig_file,
    rig_too_small_for,
    tiny,
)
from synth_gguf.models import PRESETS
from synth_gguf.write import write_model

SHORT = ("-c", "256", "-n", "6", "--temp", "0")


@pytest.fixture
def cli(capsys, monkeypatch):
    def cli(*arguments, stdin=b"", terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin))
        stream.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stream)
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=end.value.code, out=out, err=err)

    return cli


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "orlop", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--kv-gpu-layers" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "networkx", "rich.console", "tokenizers", "orlop._core"}


def test_version(cli):
    assert cli("--version").out == f"orlop {orlop.__version__}\n"


def test_run_prints_only_the_reply_however_it_is_asked(cli):
    reply = json.loads(cli("run", tiny(DENSE), "-p", "Hi", "--json", *SHORT).out)
    assert len(reply["tokens"]) == reply["timings"]["generated_tokens"] == 6
    piped = cli("run", "-m", tiny(DENSE), *SHORT, stdin=b"Hi\n")
    assert (piped.status, piped.out) == (0, reply["text"] + "\n")
    assert "on the CPU" in piped.err


def test_a_plan_with_a_drafter_is_read_back_and_changes_no_reply(cli, tmp_path):
    rig = ("--emulate", rig_file(), "--exact")
    drafting = ("-md", tiny(EXPERTS), "-cd", 128, "--draft-max", 3)
    planned = cli("plan", tiny(DENSE), "-c", 256, "--json", *rig, *drafting).out
    assert json.loads(planned)["drafter"]["context"] == 128
    (tmp_path / "plan.json").write_text(planned)
    asked = ("run", tiny(DENSE), "-p", "Hi", *SHORT, *rig)
    drafted = cli(*asked, *drafting, "--plan", tmp_path / "plan.json")
    assert (drafted.status, drafted.out) == (0, cli(*asked, "--spec-type", "none").out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-md missing.gguf", "missing.gguf"),
        ("-md a.gguf -hfd user/repo", "named twice"),
        ("-md {model} --spec-type draft-mtp", "leave out -md"),
        ("--spec-draft-n-max -1", "--spec-draft-n-max"),
        ("--spec-draft-p-min 2", "0 to 1"),
        ("-cd 3", "-cd"),
    ],
)
def test_a_bad_drafting_flag_is_named(cli, flags, cause):
    result = cli("run", tiny(DENSE), "-p", "Hi", *SHORT, *flags.format(model=tiny(DENSE)).split())
    assert result.status
    assert cause in result.err.splitlines()[-1]


def test_run_takes_a_template_of_the_users_own(cli, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    flags = ["-p", "Hi", "--json", "--chat-template-file", tmp_path / "t.jinja", *SHORT]
    assert json.loads(cli("run", tiny(DENSE), *flags).out)["timings"]["prompt_tokens"] == 3


def test_raw_system_and_stop(cli):
    def run(*arguments):
        return json.loads(cli("run", tiny(DENSE), "-p", "Hi", "--json", *SHORT, *arguments).out)

    raw, plain, with_system = run("--raw"), run(), run("--system", "Be brief.")
    lengths = [reply["timings"]["prompt_tokens"] for reply in (raw, plain, with_system)]
    assert lengths == sorted(set(lengths))
    assert run("--stop", "absent!", "--stop", plain["text"][:2])["text"] == ""


def test_a_chat_keeps_its_history_until_cleared(cli):
    typed = b"Hi\nMore\n/clear\n" + b"x" * 300 + b"\nHi\n"
    result = cli("run", tiny(DENSE), "--json", *SHORT, stdin=typed, terminal=True)
    first, second, third = map(json.loads, result.out.splitlines())
    assert second["timings"]["reused_tokens"] >= first["timings"]["prompt_tokens"]
    assert third["tokens"] == first["tokens"]
    assert "the context holds 256" in result.err
    assert result.status == 0


def test_plan_explains_and_its_json_is_the_apis(cli):
    path, rig = hollow(EXPERTS).file.paths[0], RIGS / "desktop-8gb.toml"
    shown = cli("plan", path, "--machine", rig).out
    for words in ("RTX 4060: ", "expert cache", "Host memory", "miss the cache", "tokens/s"):
        assert words in shown
    printed = json.loads(cli("plan", path, "--machine", rig, "-c", 8192, "--json").out)
    assert printed == orlop.plan(path, machine=rig, context=8192).to_dict()


def test_plan_takes_a_pasted_server_line(cli):
    path, rig = hollow(EXPERTS, 12).file.paths[0], RIGS / "4070-3060.toml"
    line = r"-c 512 -ngl 99 -mg 0 -ot blk\.[0-3]\.=CUDA0 -ot blk\.[4-9]\.=CUDA1"
    placed = ("plan", "-m", path, "--machine", rig, *line.split())
    pasted = cli(*placed, "-fa", "on", "--jinja", "--port=8080", "--temp", 0.6)
    assert (pasted.status, pasted.out) == (0, cli(*placed).out)
    assert "nothing else fits these options" in " ".join(pasted.out.split())
    assert all(f"{flag} has no effect" in pasted.err for flag in ("-fa", "--port", "--temp"))
    assert "--lora is refused" in cli(*placed, "--lora", "a.gguf").err
    assert cli(*placed, "--absent").status == 2


@pytest.mark.parametrize(
    ("pasted", "own"),
    [
        ("-c 512 -ngl -1 -fitt 900,1024", "-c 512 -ngl -1 -fitt 1024"),
        ("--ctx_size 512", "-c 512"),
        ("-c 512 --cache_reuse 256", "-c 512"),
    ],
)
def test_plan_reads_the_servers_spellings_without_any_other_server_flag(cli, pasted, own):
    plan = ("plan", hollow(EXPERTS, 12).file.paths[0], "--machine", RIGS / "4070-3060.toml")
    result = cli(*plan, "--json", *pasted.split())
    assert (result.status, result.out) == (0, cli(*plan, "--json", *own.split()).out)


def test_llama_cpp_spellings(cli):
    flags = "-c 2048 -np 2 -t 3 -ctk f16 -ctv f16 -ub 128 -ngl 5 -dev CUDA1 --fit-target 512"
    path, rig = hollow(DENSE).file.paths[0], RIGS / "4070-3060.toml"
    plan = json.loads(cli("plan", "-m", path, "--machine", rig, "--json", *flags.split()).out)
    assert (plan["context"], plan["sequences"], plan["chunk"]) == (2048, 2, 128)
    assert [layer["device"] for layer in plan["layers"]] == [None] * 31 + [1] * 5


def test_probe_writes_a_rig(cli, tmp_path):
    result = cli("probe", "--out", tmp_path / "rig.toml")
    assert result.out == (tmp_path / "rig.toml").read_text()
    assert read_rig(tmp_path / "rig.toml").host.bandwidth_gbs > 0


def test_bench_reports_medians_beside_the_prediction(cli):
    rig = rig_too_small_for(tiny(EXPERTS), 96)
    flags = ("--prompt", 40, "--gen", 8, "-np", 2, "--emulate", rig, "--profile")
    report = json.loads(cli("bench", tiny(EXPERTS), *flags, "--json").out)
    assert report["decode_tps"] == sorted(run["decode_tps"] for run in report["runs"])[1]
    assert [run["decode_tokens"] for run in report["runs"]] == [16] * 3
    assert (report["plan"]["context"], report["emulated"]) == (96, True)
    assert report["limit"]["decode_tps"] > report["predicted"]["decode_tps"] > 0
    assert 0 < report["expert_hit_rate"] < 1
    assert report["host_bytes_per_token"] > 0
    assert report["profile"]["prefill"]
    shown = cli("bench", tiny(EXPERTS), *flags, "--runs", 1).out
    for words in ("emulated", "predicted", "limit", "hits", "link 20.0 GB/s", "One decode step"):
        assert words in shown


def test_bench_stays_inside_the_context(cli):
    result = cli("bench", tiny(DENSE), "-c", 32, "--runs", 1, "--json")
    assert [json.loads(result.out)[key] for key in ("prompt", "gen")] == [16, 16]
    assert "--prompt 16 --gen 16" in result.err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run absent.gguf -p Hi", "absent.gguf"),
        ("run RIG -p Hi", "GGUF"),
        ("run MODEL", "standard input is empty"),
        ("run MODEL -p Hi --top-p 3", "top_p"),
        ("run MODEL -p Hi --raw --system S", "--raw"),
        ("run MODEL -m MODEL", "named twice"),
        ("run MODEL --exatc", "--exact"),
        ("plan", "no model"),
        ("plan MODEL -c -5", "-c"),
        ("plan MODEL -c many", "-c"),
        ("plan MODEL -ctk q3_k", "q8_0"),
        ("plan MODEL -dev Vulkan0", "CUDA0"),
        ("plan MODEL -ngl some", "-ngl"),
        ("plan MODEL -ts half", "3,1"),
        ("plan MODEL -sm both", "layer or none"),
        ("plan MODEL -ot exps", "PATTERN=CPU"),
        ("plan MODEL --machine RIG --html absent/plan.html", "cannot write"),
        ("plan MODEL --machine absent.toml", "absent.toml"),
        ("plan MODEL --machine RIG --emulate RIG", "one of them"),
        ("plan MODEL --machine RIG -c 100000000", "fits"),
        ("plan MODEL --plan RIG", "not a saved plan"),
        ("bench MODEL --gen 0", "--gen"),
        ("sreve", "sreve"),
    ],
)
def test_a_failure_is_one_line(cli, line, said):
    names = {"MODEL": tiny(DENSE), "RIG": rig_file()}
    result = cli(*(names.get(word, word) for word in line.split()))
    assert result.status in (1, 2)
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert said in result.err


def test_ctrl_c_is_quiet(cli, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(Model, "open", interrupt)
    assert vars(cli("plan", "model.gguf")) == {"status": 130, "out": "", "err": ""}


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "orlop", "plan", tiny(DENSE), "--machine", rig_file()]
    with os.fdopen(writer) as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (141, b"")


def test_the_page_stands_alone_and_shows_hostile_names_as_text(cli, tmp_path):
    hostile = "</title></svg><script>alert(1)</script><img src=x onerror='alert(\"2\")'>&lt;"
    path, rig, page = (tmp_path / name for name in ("model.gguf", "rig.toml", "plan.html"))
    write_model(path, hostile, replace(PRESETS[DENSE], vocab=1024), False, 0, hollow=True)
    gpu = replace(card(3, hostile), switch=Switch(hostile, 8))
    rig.write_text(rig_text(replace(desktop(gpu, gpu), name=hostile)))
    shown = cli("plan", path, "--machine", rig, "--html", page).out
    assert "-ctk q8_0 -ctv q8_0: an agent's turn is" in shown.partition("What would help most")[2]

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert texts.count(f"{hostile} on {hostile}") == 2
    assert not {"script", "img", "link"} & {tag for tag, _ in tags}
    assert not any({"src", "href", "onerror"} & set(attributes) for _, attributes in tags)
    assert [tag for tag, _ in tags].count("polyline") == 2
    assert {"The machine", "Memory at full context", "Time per token, by cause"} <= set(texts)


def test_placement_flags_reach_the_plan(cli):
    flags = (
        "-c 512 -ts 1,3 -sm row -ncmoe 2 -ncffn 1 -nkvo -b 64 -ot 5.ffn_up_exps=CPU,absent=CUDA0"
    )
    path, rig = hollow(EXPERTS, 12).file.paths[0], RIGS / "4070-3060.toml"
    result = cli("plan", path, "--machine", rig, "--json", *flags.split())
    plan = json.loads(result.out)
    found = {key: [x["index"] for x in plan["layers"] if x[key]] for key in plan["layers"][0]}
    assert found["device"] == list(range(3, 12))
    assert (found["experts_cached"], found["dense_on_host"]) == ([0, 1, 5], [0])
    assert (found["kv_resident"], plan["chunk"]) == ([], 64)
    assert "-sm row has no effect" in result.err
    assert "absent matches no tensor" in result.err


def test_the_rig_benchmark_writes_figures_a_table_and_plots(monkeypatch, tmp_path):
    (tmp_path / "rig.toml").write_text(rig_text(desktop(card(1), card(1, link_gbs=0.5))))
    flags = "--prompt 130 --gen 2 --runs 1 --splits 1 --kv-layers 1 --points 2 --fact-tokens 200"
    flags += " --no-cpu-share --sweeps cards,split,kv,context,fact --out"
    arguments = [str(tiny(DENSE)), "--emulate", str(tmp_path / "rig.toml"), *flags.split()]
    monkeypatch.setattr(sys, "argv", ["rig.py", *arguments, str(tmp_path)])
    assert rig_benchmark.main() == 1, "random weights cannot find the fact"

    sweeps = json.loads((tmp_path / "results.json").read_text())["sweeps"]
    assert [row["layers"] for row in sweeps["cards"][1:]] == ["2 on 0", "2 on 1"]
    assert [row.get("pick") for row in sweeps["split"]] == [True, None]
    residency = [[x["kv_resident"] for x in r["report"]["plan"]["layers"]] for r in sweeps["kv"]]
    assert residency == [[1, 0], [0, 1]]
    assert [row["depth"] for row in sweeps["context"]] == [7, 66, 132]
    assert [row["kv_on_host"] > 0.3 for row in sweeps["fact"]] == [False, True]
    assert "slowest link first" in (tmp_path / "results.md").read_text()
    for name in ("split", "kv", "context"):
        assert ElementTree.parse(tmp_path / f"{name}.svg").find("{*}polyline") is not None


def test_the_rig_benchmark_tries_every_role_and_writes_one_report(monkeypatch, tmp_path):
    rig_path, out = tmp_path / "rig.toml", tmp_path / "out"
    rig_path.write_text(rig_text(desktop(card(1), card(1, link_gbs=0.5))))
    flags = "--prompt 20 --gen 2 --runs 1 --splits 1 --within 1000 --sweeps roles --out"
    arguments = [str(tiny(EXPERTS)), "--emulate", str(rig_path), *flags.split(), str(out)]
    monkeypatch.setattr(sys, "argv", ["rig.py", *arguments])
    assert rig_benchmark.main() == 0

    page = (out / "results.md").read_text()
    rows = json.loads(page.partition("```json")[2].partition("```")[0])["sweeps"]["roles"]
    assert [row["role"] for row in rows[1:]] == [*["one card", "expert card"] * 2, "layer split"]
    assert all(row["decode_tps"] > 0 < row["predicted_decode_tps"] for row in rows)
    assert "times as fast as the best layer split" in page and "[[gpu]]" in page
    assert str(tmp_path) not in page and str(tiny(EXPERTS).parent) not in page


def test_an_emulated_rig_is_planned_with_its_own_links_and_room_and_its_players_rates():
    rig = read_rig(RIGS / "4070-3060.toml")
    player = read_rig(RIGS.parent.parent / "bench" / "results" / "rows.toml")
    rig = replace(rig, gpus=(replace(rig.gpus[0], multiprocessors=None), rig.gpus[1]))
    played = rig_benchmark.as_played(rig, player)
    assert [(gpu.link_gbs, gpu.tflops) for gpu in played.gpus] == [(24.5, 1070), (3.3, 25)]
    assert [gpu.free_bytes for gpu in played.gpus] == [gpu.free_bytes for gpu in rig.gpus]
    assert (played.host.free_bytes, played.host.bandwidth_gbs) == (rig.host.free_bytes, 88.1)
