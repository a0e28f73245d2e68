"""Reads what Ollama's own converter writes as if llama.cpp's had written it.

The weights are the same. Names differ, and one blob also holds the encoders and the draft head.
"""

from dataclasses import replace

from orlop.files.header import TensorInfo
from orlop.files.metadata import Metadata

Tensors = dict[str, TensorInfo]

_NOT_THE_TEXT_MODEL = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_ARCHITECTURES = {
    "gptoss": "gpt-oss",
    "glm4moelite": "deepseek2",
    "nemotron_h_omni": "nemotron_h_moe",
}
_DELTA_NET = {".ssm_dt": ".ssm_dt.bias"}
_LATENT = {
    ".ffn_latent_in.weight": ".ffn_latent_down.weight",
    ".ffn_latent_out.weight": ".ffn_latent_up.weight",
}
_TENSOR_ENDINGS = {
    "qwen3next": _DELTA_NET,
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET,
    "gemma4": {".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"},
    "nemotron_h_moe": _LATENT,
    "nemotron_h_omni": _LATENT,
    "gptoss": {
        ".attn_out.weight": ".attn_output.weight",
        ".attn_out.bias": ".attn_output.bias",
        ".attn_sinks": ".attn_sinks.weight",
        ".ffn_norm.weight": ".post_attention_norm.weight",
    },
}
_YARN = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
}
_KEYS = {
    "gemma3": {
        **_YARN,
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
    },
    "mistral3": {
        **_YARN,
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
}
# Its files of the Gemma 3 models that take images leave these out.
_GEMMA3_DEFAULTS = {
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 8.0,
}


def translate(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """A file from another converter comes back as it is."""
    given = metadata["general.architecture"]
    endings = _TENSOR_ENDINGS.get(given, {})
    kept = {}
    for name, tensor in tensors.items():
        if name.startswith(_NOT_THE_TEXT_MODEL):
            continue
        for old, new in endings.items():
            if name.endswith(old) and (usual := name.removesuffix(old) + new) not in tensors:
                tensor = replace(tensor, name=usual)
        kept[tensor.name] = tensor
    keys = _metadata(metadata, given)
    if given == "gemma3" and (table := kept.get("token_embd.weight")):
        # The vocabulary may end with a token for images, which has no embedding.
        listed = keys.array("tokenizer.ggml.tokens")
        if listed and table.shape and listed[1] == table.shape[0] + 1:
            keys["tokenizer.ggml.tokens"] = keys["tokenizer.ggml.tokens"][:-1]
    return keys, kept


def _metadata(metadata: Metadata, given: str) -> Metadata:
    usual = _ARCHITECTURES.get(given, given)
    keys = Metadata(
        (usual + key.removeprefix(given) if key.startswith(f"{given}.") else key, value)
        for key, value in metadata.data.items()
    )
    keys["general.architecture"] = usual
    for old, new in _KEYS.get(given, {}).items():
        if f"{given}.{old}" in keys:
            keys.setdefault(f"{given}.{new}", keys[f"{given}.{old}"])
    if given == "gptoss":
        keys.setdefault("gpt-oss.rope.scaling.type", "yarn")
        keys["tokenizer.ggml.pre"] = "gpt-4o"
    elif given == "glm4moelite":
        # Its plain keys have a head's size and its `_mla` keys the latent one: the other way round.
        head_size = keys.get("deepseek2.attention.key_length")
        keys["deepseek2.attention.key_length_mla"] = head_size
        keys["deepseek2.attention.value_length_mla"] = head_size
        keys["tokenizer.ggml.pre"] = "glm4"
    elif given == "gemma3" and "gemma3.vision.block_count" in keys:
        for key, value in _GEMMA3_DEFAULTS.items():
            keys.setdefault(f"gemma3.{key}", value)
    elif given == "mistral3" and keys.get("tokenizer.ggml.pre", "default") == "default":
        keys["tokenizer.ggml.pre"] = "tekken"
    elif given == "gemma4" and keys.get("tokenizer.ggml.model") == "llama":
        keys["tokenizer.ggml.model"] = "gemma4" if "tokenizer.ggml.merges" in keys else "llama"
    return keys
