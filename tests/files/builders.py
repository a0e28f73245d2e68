"""Small GGUF files and safetensors folders."""

import json

import gguf
import numpy as np

from orlop.text.byte_level import ALPHABET

TENSORS = {f"t{i}": np.arange(64 * 3, dtype=np.float32).reshape(3, 64) + i for i in range(3)}


def write_gguf(path, architecture="llama", keys=(), alignment=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(keys).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors(path, tensors):
    """Store as BF16, which holds the values of `model_tensors` exactly."""
    header, data = {}, b""
    for name, values in tensors.items():
        raw = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        span = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": span}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def model_tensors(family):
    shapes = {
        "input_layernorm.weight": (16,),
        "post_attention_layernorm.weight": (16,),
        "self_attn.q_proj.weight": (16, 16),
        "self_attn.k_proj.weight": (8, 16),
        "self_attn.v_proj.weight": (8, 16),
        "self_attn.o_proj.weight": (16, 16),
    }
    mlp = {"gate_proj.weight": (6, 16), "up_proj.weight": (6, 16), "down_proj.weight": (16, 6)}
    if family == "Qwen2":
        shapes["self_attn.q_proj.bias"] = (16,)
    if family.startswith("Qwen3"):
        shapes |= {"self_attn.q_norm.weight": (8,), "self_attn.k_norm.weight": (8,)}
    if family == "Qwen3Moe":
        shapes["mlp.gate.weight"] = (3, 16)
        shapes |= {f"mlp.experts.{i}.{name}": s for i in range(3) for name, s in mlp.items()}
    elif family == "GraniteMoe":
        shapes["block_sparse_moe.router.layer.weight"] = (3, 16)
        shapes["block_sparse_moe.input_linear.weight"] = (3, 12, 16)
        shapes["block_sparse_moe.output_linear.weight"] = (3, 16, 6)
    else:
        shapes |= {f"mlp.{name}": shape for name, shape in mlp.items()}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens.weight": (260, 16), "model.norm.weight": (16,)}
    rng = np.random.default_rng(0)
    return {name: rng.integers(-128, 128, shape) / 64 for name, shape in shapes.items()}


def write_folder(folder, family="Llama", tensors=None, shards=1, tokenizer=(), **config):
    folder.mkdir(exist_ok=True)
    tensors = tensors or model_tensors(family)
    files = {
        "config.json": {
            "architectures": [f"{family}ForCausalLM"],
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "intermediate_size": 6,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "vocab_size": 260,
            "max_position_embeddings": 512,
            "tie_word_embeddings": True,
            **config,
        },
        "tokenizer.json": {
            "added_tokens": [{"id": 257, "content": "<end>", "special": True}],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "model": {
                "type": "BPE",
                "vocab": {text: id for id, text in enumerate([*ALPHABET, "ab"])},
                "merges": [["a", "b"]],
            },
            **dict(tokenizer),
        },
        "tokenizer_config.json": {"eos_token": "<end>", "chat_template": "{{ messages }}"},
    }
    names = [f"part{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    homes = {tensor: names[i % shards] for i, tensor in enumerate(tensors)}
    if shards > 1:
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for name in names:
        write_safetensors(folder / name, {k: v for k, v in tensors.items() if homes[k] == name})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return tensors
