import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from files.builders import model_tensors, write_folder
from orlop import models
from orlop.errors import FileError, UnsupportedError
from orlop.files import cache_dir, open_model, resolve
from orlop.files.inventory import cached_models
from orlop.text import Tokenizer

LAYER = "model.layers.0."


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "mon modèle"


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Qwen3Moe", "GraniteMoe", "SmolLM3"])
@pytest.mark.parametrize("shards", [1, 3])
def test_every_value_arrives_unchanged(folder, family, shards):
    given = write_folder(folder, family, shards=shards)
    model = open_model(resolve(folder))
    assert (model.architecture, model.name) == (family.lower(), folder.name)
    values = np.concatenate([model.read(name).ravel() for name in model.tensors])
    np.testing.assert_array_equal(np.sort(values), np.sort(np.concatenate([*given.values()], None)))
    for tensor in model.tensors.values():
        wide = len(tensor.shape) == 1 or "gate_inp" in tensor.name
        assert tensor.type == ("F32" if wide else "BF16")
    order = range(8) if family.startswith("Qwen") else [0, 4, 1, 5, 2, 6, 3, 7]
    queries = given[LAYER + "self_attn.q_proj.weight"].reshape(2, 8, 16)[:, order]
    np.testing.assert_array_equal(model.read("blk.0.attn_q.weight"), queries.reshape(16, 16))


def test_experts_are_stacked_or_pulled_apart(tmp_path):
    given = write_folder(tmp_path / "qwen", "Qwen3Moe")
    up = open_model(resolve(tmp_path / "qwen")).read("blk.0.ffn_up_exps.weight")
    np.testing.assert_array_equal(up[2], given[LAYER + "mlp.experts.2.up_proj.weight"])
    fused = write_folder(tmp_path / "g", "GraniteMoe")[
        LAYER + "block_sparse_moe.input_linear.weight"
    ]
    model = open_model(resolve(tmp_path / "g"))
    np.testing.assert_array_equal(model.read("blk.0.ffn_gate_exps.weight"), fused[:, :6])
    np.testing.assert_array_equal(model.read("blk.0.ffn_up_exps.weight"), fused[:, 6:])


def test_llama3_factors_keep_fast_frequencies_and_divide_slow_ones(folder):
    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 128}
    write_folder(folder, rope_scaling=scaling)
    kept = (128 * 0.1 / (2 * np.pi) - 1) / 3
    factors = open_model(resolve(folder)).read("rope_freqs.weight")
    np.testing.assert_allclose(factors, [1, 1 / (kept + (1 - kept) / 8), 8, 8], rtol=1e-6)


def test_yarn_becomes_metadata(folder):
    write_folder(folder, "Qwen2", rope_parameters={"type": "yarn", "factor": 4, "rope_theta": 1e6})
    metadata = open_model(resolve(folder)).metadata
    keys = ("freq_base", "scaling.type", "scaling.factor", "scaling.original_context_length")
    assert [metadata[f"qwen2.rope.{key}"] for key in keys] == [1e6, "yarn", 4, 512]


def test_a_stated_attention_factor_replaces_yarns_own(folder):
    write_folder(folder, rope_parameters={"type": "yarn", "factor": 4, "attention_factor": 1.5})
    (first,) = models.build(open_model(resolve(folder))).layers
    assert next(op for op in first if op["op"] == "attention")["rope"].scale == pytest.approx(1.5)


def test_the_tokenizer_and_template_come_along(folder):
    write_folder(folder)
    model = open_model(resolve(folder / "model.safetensors"))
    tokenizer = Tokenizer.from_file(model)
    assert (tokenizer.encode("abc<end>"), tokenizer.eos_id) == ([256, ord("c"), 257], 257)
    assert (len(tokenizer), model.metadata["tokenizer.chat_template"]) == (260, "{{ messages }}")


@pytest.mark.parametrize(("proto", "expected"), [(False, [4, 3]), (True, [1, 5])])
def test_sentencepiece_scores_come_from_its_model_or_the_merges(folder, proto, expected):
    vocab = {text: id for id, text in enumerate(["\u2581", "a", "b", "c", "ab", "bc"])}
    write_folder(
        folder,
        tokenizer={"model": {"byte_fallback": True, "vocab": vocab, "merges": ["a b", "b c"]}},
    )
    if proto:
        pieces = [(b"ab", -2), (b"bc", -1)]
        fields = [
            b"\n\x0b\n\x02" + t + b"\x15" + struct.pack("<f", s) + b"\x18\1" for t, s in pieces
        ]
        (folder / "tokenizer.model").write_bytes(b"".join(fields))
    assert Tokenizer.load(resolve(folder)).encode("abc") == [0, *expected]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"architectures": ["T5Model"]}, UnsupportedError, "T5Model"),
        ({"quantization_config": {}}, UnsupportedError, "already quantised"),
        ({"rope_scaling": {"type": "longrope"}}, UnsupportedError, "longrope"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}}, UnsupportedError, "Whitespace"),
        ({"tensors": model_tensors("Llama") | {"x": np.ones(1)}}, UnsupportedError, "'x'"),
        ({"family": "SmolLM3", "no_rope_layers": [0]}, UnsupportedError, "every fourth"),
        ({"family": "SmolLM3", "use_sliding_window": True}, UnsupportedError, "sliding window"),
        ({"hidden_size": None}, FileError, "lacks 'hidden_size'"),
        ({"intermediate_size": 7}, FileError, "gate_proj"),
        ({"tie_word_embeddings": False}, FileError, "lm_head"),
    ],
)
def test_refusals_name_the_cause_and_leave_no_file(folder, changes, error, message):
    write_folder(folder, **changes)
    with pytest.raises(error, match=message):
        resolve(folder)
    assert not [path for path in cache_dir().rglob("*.gguf*") if path.suffix != ".lock"]


def test_unfinished_weights_are_refused(folder):
    write_folder(folder, shards=2)
    part = folder / "part1.safetensors"
    os.truncate(part, part.stat().st_size - 1)
    with pytest.raises(FileError, match="cut short"):
        resolve(folder)
    part.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FileError, match="Git LFS"):
        resolve(folder)
    index = {"weight_map": {"a": "../x.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FileError, match="outside its folder"):
        resolve(folder)


def test_a_folder_is_imported_again_only_when_it_changes(folder):
    write_folder(folder)
    reports = []
    first = resolve(folder, progress=lambda *report: reports.append(report))
    assert reports[-1][1] == reports[-1][2] > 0
    assert resolve(folder, progress=lambda *_: pytest.fail("imported twice")) == first
    (folder / "eval_results.json").write_text("{}")
    assert resolve(folder, progress=lambda *_: pytest.fail("imported twice")) == first
    write_folder(folder, max_position_embeddings=1024)
    assert open_model(resolve(folder)).metadata["llama.context_length"] == 1024
    assert list(cache_dir().rglob("*.gguf")) == [resolve(folder)]


def test_weights_that_are_refused_leave_the_earlier_import(folder):
    write_folder(folder, shards=2)
    earlier = resolve(folder)
    os.truncate(folder / "part1.safetensors", 100)
    with pytest.raises(FileError):
        resolve(folder)
    assert earlier.exists()


def test_a_listing_removes_what_a_killed_import_left_and_spares_a_running_one(folder):
    write_folder(folder)
    code = "import os, sys; from orlop.files import resolve\n"
    code += "resolve(sys.argv[1], progress=lambda *_: os._exit(1))"
    subprocess.run([sys.executable, "-c", code, folder], check=False)
    assert list(cache_dir().rglob("*.partial"))
    assert not cached_models() and not list(cache_dir().rglob("*.partial"))
    assert open_model(resolve(folder, progress=lambda *_: cached_models())).architecture == "llama"


def test_an_interrupted_import_leaves_nothing_that_looks_finished(folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_folder(folder)
    with pytest.raises(KeyboardInterrupt):
        resolve(folder, progress=interrupt)
    assert not [path for path in cache_dir().rglob("*.gguf*") if path.suffix != ".lock"]


def test_of_two_processes_only_one_imports(folder):
    write_folder(folder)
    code = (
        "import sys, time, orlop.files as files\n"
        "path = files.resolve(sys.argv[1], progress=lambda *_: (print('work'), time.sleep(0.03)))\n"
        "print(len(files.open_model(path).tensors))"
    )
    command = [sys.executable, "-c", code, folder]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = sorted(process.communicate()[0] for process in processes)
    assert outputs[0] == "11\n"
    assert outputs[1].endswith("work\n11\n")
