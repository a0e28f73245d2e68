"""A model stored as Ollama's converter stores it gives the same Program as the usual file."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from orlop import models
from orlop.files import open_model
from synth_gguf.write import write_tiny

ENCODERS = ("v.blk.0.attn_q.weight", "a.conv.weight", "mm.0.weight", "mtp.fc.weight")
GPT_OSS = {
    "attn_output": "attn_out",
    "attn_sinks.weight": "attn_sinks",
    "post_attention_norm": "ffn_norm",
}


def rewrite(source, target, architecture, renames, changes):
    """A change to None removes the key."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, architecture)
    prefix = reader.fields["general.architecture"].contents() + "."
    for key, field in reader.fields.items():
        value = changes.get(key.removeprefix(prefix), field.contents())
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key.replace(prefix, f"{architecture}."), value, *field.types)
    for tensor in reader.tensors:
        name = tensor.name
        for old, new in renames.items():
            name = name.replace(old, new)
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    for name in ENCODERS:
        writer.add_tensor(name, np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def unplaced(file):
    """The Program, less where in which file each weight lies."""
    program = models.build(file)
    weights = [replace(weight, source=weight.source.get("floats")) for weight in program.weights]
    return replace(program, files=[], weights=weights)


@pytest.mark.parametrize(
    ("preset", "architecture", "renames", "changes", "tokenizer"),
    [
        ("qwen3.5-35b-a3b", "qwen35moe", {"ssm_dt.bias": "ssm_dt"}, {}, {}),
        (
            "gemma4-26b-a4b",
            "gemma4",
            {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
            {"tokenizer.ggml.model": "llama"},
            {"model": "gemma4"},
        ),
        (
            "nemotron-h-latent",
            "nemotron_h_omni",
            {"latent_down": "latent_in", "latent_up": "latent_out"},
            {},
            {},
        ),
        ("gpt-oss", "gptoss", GPT_OSS, {"rope.scaling.type": None}, {"pre": "gpt-4o"}),
    ],
)
def test_same_program(tmp_path, preset, architecture, renames, changes, tokenizer):
    write_tiny(tmp_path / "usual.gguf", preset)
    rewrite(tmp_path / "usual.gguf", tmp_path / "sha256-0", architecture, renames, changes)
    blob = open_model(tmp_path / "sha256-0")
    assert unplaced(blob) == unplaced(open_model(tmp_path / "usual.gguf"))
    assert {key: blob.metadata[f"tokenizer.ggml.{key}"] for key in tokenizer} == tokenizer


def test_glm_flash_has_its_head_size_under_the_plain_key(tmp_path):
    write_tiny(tmp_path / "usual.gguf", "deepseek2-glm")
    sizes = {"attention.key_length": 96, "attention.key_length_mla": 160}
    rewrite(tmp_path / "usual.gguf", tmp_path / "sha256-0", "glm4moelite", {}, sizes)
    blob = open_model(tmp_path / "sha256-0")
    assert blob.architecture == "deepseek2"
    for kind in ("key", "value"):
        assert blob.metadata[f"deepseek2.attention.{kind}_length_mla"] == 96
