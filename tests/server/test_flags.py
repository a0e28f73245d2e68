"""llama-server's command lines and variables, as far as the settings that they make."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orlop import cli
from orlop.cli import serve_line
from orlop.loading import Job, Model
from orlop.server import run
from orlop.server.config import ServerConfig
from orlop.text.chat import BUILT_IN_TEMPLATES
from planner.samples import DENSE, rig_file, tiny
from served import CHAT
from server.scripted import HELLO, hosted


@pytest.fixture
def start(monkeypatch, capsys):
    """Run the command up to the point where it would open its port."""

    def start(*words, **variables):
        seen = SimpleNamespace(settings=None)

        def from_files(workload, constraints, real=Job.from_files, **files):
            seen.workload, seen.constraints = workload, constraints
            return real(workload, constraints, **files)

        with monkeypatch.context() as patch, pytest.raises(SystemExit) as end:
            for name, value in variables.items():
                patch.setenv(name, value)
            patch.setattr(Job, "from_files", from_files)
            patch.setattr(
                run, "serve", lambda it, load, *_: vars(seen).update(settings=it, load=load)
            )
            cli.main(["serve", *map(str, words)])
        seen.status, seen.log = end.value.code, capsys.readouterr().err
        return seen

    return start


def test_a_habitual_command_line_starts(start):
    line = (
        "-m m.gguf -c 8192 -ngl 99 -fa on --jinja -kvu --no-mmap --numa distribute -b 512 -ub 1024 "
        "--cache_reuse 256 -sm none -mg 1 --temp=0.6 --mirostat 0 --typical 1.0 -a one,two "
        "--spec-ngram-mod-n-max 8 -fa --port 9931 -n -1 --no-slots -no-kvu --cache-ram -1 "
        "-fitt 900,1024 -nkvo"
    )
    seen = start(*line.split())
    assert seen.status == 0, seen.log
    assert (seen.workload.context, seen.workload.sequences) == (8192, 4)
    assert (seen.constraints.chunk, seen.constraints.main_gpu) == (512, 1)
    assert (seen.constraints.spare_vram_mib, seen.constraints.kv_gpu_layers) == (1024, 0)
    settings = seen.settings
    assert (settings.aliases, settings.access.port, settings.slots) == (("one", "two"), 9931, False)
    assert settings.defaults["temperature"] == 0.6
    assert "-fa has no effect: orlop picks its own attention kernels" in seen.log
    assert "--kv-unified-per-slot" in seen.log
    assert "--jinja" not in seen.log and "--mirostat" not in seen.log


def test_samplers_have_llama_servers_flags(start):
    line = "-m m.gguf --sampler-seq dkt --dry-multiplier 0.8 --top-nsigma 1 --dynatemp-exp 2"
    seen = start(*line.split(), "--dry-sequence-breaker", r"\n", "--dry-sequence-breaker", "--")
    expected = {"samplers": "dkt", "dry_multiplier": 0.8, "top_n_sigma": 1, "dynatemp_exponent": 2}
    assert expected.items() <= seen.settings.defaults.items(), seen.log
    assert seen.settings.defaults["dry_sequence_breakers"] == ["\n", "--"]
    seen = start("-m", "m.gguf", "--dry-sequence-breaker", "none")
    assert seen.settings.defaults["dry_sequence_breakers"] == []
    assert "samplers is 'luck;top_k'" in start("-m", "m.gguf", "--samplers", "luck;top_k").log


def test_variables_work_and_the_command_line_wins(start):
    variables = {
        "LLAMA_ARG_CTX_SIZE": "1000",
        "LLAMA_ARG_N_PARALLEL": "3",
        "LLAMA_ARG_ENDPOINT_METRICS": "1",
        "LLAMA_ARG_ENDPOINT_SLOTS": "0",
        "LLAMA_ARG_CONTEXT_SHIFT": "1",
        "LLAMA_ARG_FLASH_ATTN": "on",
        "LLAMA_ARG_HOST": "::1",
        "LLAMA_API_KEY": "old",
    }
    seen = start("-c", 2000, "--api-key", "a,b", "--no-context-shift", **variables)
    assert (seen.workload.context, seen.workload.sequences) == (2000, 3)
    assert (seen.settings.metrics, seen.settings.slots) == (True, False)
    assert (seen.settings.access.host, seen.settings.access.keys) == ("::1", ("a", "b"))
    assert "LLAMA_ARG_FLASH_ATTN has no effect" in seen.log
    assert start("--no-jinja", "--chat-template", "chatml").status == 0
    assert "LLAMA_ARG_JINJA has no effect" in start(LLAMA_ARG_JINJA="0").log


def test_a_suggestion_ends_its_own_sentence(start):
    assert "--ctx-size? --lora" in start("--ctx-sise", "4", "--lora", "x").log


def test_refusals_are_listed_together(start):
    line = "--context-shift --lora-scaled a:1 --mirostat 2 --host 0.0.0.0 --chat-template vicuna"
    seen = start(*line.split(), "-ctk", "q5_1")
    assert (seen.status, seen.settings) == (1, None)
    for words in ("--context-shift", "--lora-scaled", "--mirostat", "--no-auth", "vicuna", "q5_1"):
        assert words in seen.log


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--ctx-sise 5", "did you mean --ctx-size?"),
        ("-abc", "there is no flag -abc"),
        ("--port", "needs a value"),
    ],
)
def test_a_line_that_cannot_be_parsed_has_status_2(start, line, cause):
    seen = start(*line.split())
    assert (seen.status, seen.settings) == (2, None)
    assert cause in seen.log


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--cors-origins *", "--api-key"),
        ("--api-key ,", "gives no key"),
        ("--api-key-file absent", "cannot read"),
        ("--slot-save-path absent", "not a folder"),
        ("--models-dir absent", "not a folder"),
        ("--models-dir . -m a.gguf", "leave out MODEL"),
        ("--json-schema {", "not a JSON object"),
        ("--logit-bias 5", "15043+1"),
        ("--override-kv a=1", "KEY=TYPE:VALUE"),
        ("--temp -1", "temperature"),
    ],
)
def test_a_slip_is_named(start, line, cause):
    seen = start(*line.split())
    assert (seen.status, seen.settings) == (1, None)
    assert cause in seen.log


@pytest.mark.parametrize("line", ["--host 0.0.0.0 --no-auth", "--cors-origins * --api-key k"])
def test_an_open_server_can_be_asked_for(start, line):
    assert start(*line.split()).status == 0


def test_no_flag_is_in_two_tables():
    names = [name for flag in serve_line.foreign_flags() for name in flag.spellings]
    assert len(names) == len(set(names))


def test_flags_are_defaults_that_a_request_overrides(start, loaded):
    line = (
        "--temp 0.3 --top-k 7 -n 9 -l 5-inf -l 6+1.5 --ignore-eos --no-cache-prompt -rea off -j {}"
    )
    with hosted(loaded, defaults=start(*line.split()).settings.defaults) as site:
        site.call(CHAT, {"messages": HELLO})
        assert site.engine.prompt.endswith("<think></think>")
        own = {"temperature": 1, "max_tokens": 2, "reasoning_effort": "high", "ignore_eos": False}
        site.call(CHAT, {"messages": HELLO, "grammar": 'root ::= "a"', **own})
        assert site.engine.prompt.endswith("assistant\n")
        plain, other = site.engine.requests
        assert site.call("/props")["default_generation_settings"]["params"]["top_k"] == 7
    assert (plain.sampling["temperature"], plain.max_tokens, plain.ignore_eos) == (0.3, 9, True)
    assert (plain.logit_bias, plain.reuse) == ({5: -math.inf, 6: 1.5}, False)
    assert plain.grammar is not None
    assert (other.sampling["temperature"], other.max_tokens, other.ignore_eos) == (1, 2, False)
    assert other.sampling["top_k"] == 7


def test_chatml_is_built_in(start):
    line = (tiny(DENSE), "--emulate", rig_file(), "-c", 256, "--chat-template", "chatml")
    with start(*line).load(lambda *_: None).engine as engine:
        assert engine.template.source == BUILT_IN_TEMPLATES["chatml"]


def test_flags_change_the_model(start, loaded, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{% for message in messages %}<{{ message.content }}>{% endfor %}")
    line = "--rope-scaling yarn --rope-scale 2 --override-kv general.sampling.temp=float:0.25"
    line += " --kv-unified-per-slot 500 -c 600 --chat-template-file"
    words = (*line.split(), template)
    service = start(tiny(DENSE), "--emulate", rig_file(), *words).load(lambda *_: None)
    engine = service.engine
    with engine:
        assert (engine.context, engine.template.render(HELLO)) == (500, "<Hello>")
        assert engine.file.metadata["general.sampling.temp"] == 0.25
        assert (
            service.trained_context == 2 * Model.open(tiny(DENSE)).dry_run.program.trained_context
        )
        assert abs(engine.logits(range(60)) - loaded.logits(range(60))).max() > 0.01


def test_a_command_line_without_options_gives_the_servers_own_defaults(start):
    assert replace(start("m.gguf").settings, defaults={}) == ServerConfig()


@pytest.mark.parametrize(
    ("words", "variables", "mmproj"),
    [
        ("", {}, True),
        ("-mm p.gguf --image-max-tokens -1 --no-mmproj-offload", {}, "p.gguf"),
        ("--no-mmproj", {"LLAMA_ARG_MMPROJ": "p.gguf"}, False),
        ("", {"LLAMA_ARG_MMPROJ_AUTO": "0"}, False),
        ("--mmproj-auto", {"LLAMA_ARG_MMPROJ_AUTO": "0"}, True),
    ],
)
def test_a_projector_is_named_or_left_out(start, monkeypatch, words, variables, mmproj):
    def opened(*_, **how):
        raise LookupError(how["mmproj"])

    monkeypatch.setattr(Model, "open", opened)
    with pytest.raises(LookupError) as raised:
        start("m.gguf", *words.split(), **variables).load(None)
    assert raised.value.args == (mmproj,)
