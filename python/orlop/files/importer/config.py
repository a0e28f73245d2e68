"""Translates config.json to GGUF metadata."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orlop.errors import UnsupportedError
from orlop.files.importer.sources import read_json, reading

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3moe",
    "GraniteMoeForCausalLM": "granitemoe",
    "SmolLM3ForCausalLM": "smollm3",
}
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_YARN_OPTIONS = {
    "extrapolation_factor": "yarn_ext_factor",
    "attn_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}

Metadata = dict[str, int | float | str]


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"cannot import safetensors {what}; use a GGUF release of the model")


def _size(value: Any) -> int:
    if not isinstance(value, int) or not 0 < value < 1 << 31:
        raise ValueError(f"{value!r} is not a size")
    return value


class Config:
    """A model's sizes. Missing values get the defaults of the `transformers` library."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given = {key: value for key, value in given.items() if value is not None}
        name = (given.get("architectures") or [given.get("model_type", "unnamed")])[0]
        if name not in ARCHITECTURES:
            raise _unsupported(f"of the architecture {name}")
        if "quantization_config" in given or "quantization" in given:
            raise _unsupported("that are already quantised")
        if given.get("hidden_act", "silu") != "silu":
            raise _unsupported(f"with the activation {given['hidden_act']}")
        if given.get("norm_topk_prob") is False:
            raise _unsupported("whose expert weights are not normalised")

        self.architecture = ARCHITECTURES[name]
        self.qwen = self.architecture.startswith("qwen")
        self.layers = _size(given["num_hidden_layers"])
        self.width = _size(given["hidden_size"])
        self.vocabulary = _size(given["vocab_size"])
        self.heads = _size(given["num_attention_heads"])
        self.kv_heads = _size(given.get("num_key_value_heads", self.heads))
        usual_head = 128 if self.architecture == "qwen3" else self.width // self.heads
        self.head_size = _size(given.get("head_dim", usual_head))
        self.ffn_width = _size(given["intermediate_size"])
        self.tied = bool(given.get("tie_word_embeddings", False))
        self.experts = self.expert_width = 0
        if self.architecture.endswith("moe"):
            self.experts = _size(given.get("num_local_experts") or given["num_experts"])
            self.expert_width = _size(given.get("moe_intermediate_size", self.ffn_width))
        if self.architecture == "smollm3":
            self._check_smollm3()
        if self.vocabulary > 1 << 21 or self.head_size > 1 << 12 or self.head_size % 2:
            raise ValueError("its vocab_size or head_dim is impossible")

        self._rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        self._rope_kind = self._rope.get("rope_type", self._rope.get("type", "default"))
        self._rope_base = float(self._rope.get("rope_theta", given.get("rope_theta", 10000)))
        self.metadata = self._metadata() | self._rope_metadata()
        """Keys without the architecture's prefix."""
        self.rope_factors = self._llama3_factors() if self._rope_kind == "llama3" else None

    def _check_smollm3(self) -> None:
        """llama.cpp would run any other arrangement of layers as if it were the published one."""
        given = self._given
        rotating = given.get("no_rope_layers", ())
        if given.get("no_rope_layer_interval", 4) != 4 or any(
            bool(rotates) != ((layer + 1) % 4 > 0) for layer, rotates in enumerate(rotating)
        ):
            raise _unsupported("of a SmolLM3 whose no_rope_layers are not every fourth layer")
        if given.get("use_sliding_window") or "sliding_attention" in given.get("layer_types", ()):
            raise _unsupported("of a SmolLM3 with a sliding window")

    def _metadata(self) -> Metadata:
        given = self._given
        keys: Metadata = {
            "block_count": self.layers,
            "context_length": _size(given["max_position_embeddings"]),
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": float(given.get("rms_norm_eps", 1e-6)),
            "rope.freq_base": self._rope_base,
        }
        if self.architecture in ("llama", "qwen3") or "head_dim" in given:
            keys["attention.key_length"] = keys["attention.value_length"] = self.head_size
        if not self.qwen:
            keys |= {"vocab_size": self.vocabulary, "rope.dimension_count": self.head_size}
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = _size(given["num_experts_per_tok"])
        if self.architecture == "qwen3moe":
            keys["expert_feed_forward_length"] = self.expert_width
        if self.architecture == "granitemoe":
            keys |= {key: float(given.get(name, 1)) for name, key in _GRANITE_SCALES.items()}
        return keys

    def _rope_metadata(self) -> Metadata:
        rope, kind = self._rope, self._rope_kind
        # Dynamic scaling changes nothing inside the trained context.
        if kind in ("default", "dynamic", "llama3"):
            return {}
        if kind not in ("linear", "yarn"):
            raise _unsupported(f"with {kind} rope scaling")
        keys: Metadata = {"type": kind, "factor": float(rope["factor"])}
        if kind == "yarn":
            original = rope.get("original_max_position_embeddings")
            keys["original_context_length"] = _size(
                original or self._given["max_position_embeddings"]
            )
            for name, key in _YARN_OPTIONS.items():
                if rope.get(name) is not None:
                    keys[key] = float(rope[name])
            if rope.get("attention_factor") is not None:
                # It replaces YaRN's own factor, which GGUF's key multiplies.
                own = 1 + 0.1 * math.log(max(float(rope["factor"]), 1.0))
                keys["attn_factor"] = float(rope["attention_factor"]) / own
            if rope.get("truncate") is not None:
                keys["yarn_truncate"] = bool(rope["truncate"])
        return {f"rope.scaling.{key}": value for key, value in keys.items()}

    def _llama3_factors(self) -> NDArray[np.float32]:
        """Divisors of the frequencies: 1 for those that turn often in the original context."""
        rope = self._rope
        low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
        frequencies = self._rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope.get("original_max_position_embeddings", 8192) * frequencies / math.tau
        kept = np.interp(turns, (low, high), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / rope.get("factor", 8.0)), np.float32)


def check_config(folder: Path) -> Config:
    """Read config.json, refusing a model that cannot be imported."""
    with reading(folder / "config.json"):
        return Config(read_json(folder / "config.json"))
