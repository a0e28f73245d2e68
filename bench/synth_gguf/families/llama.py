"""Llama and its close relatives."""

from dataclasses import replace

import numpy as np

from ..tables import VOCABULARY, Bias, Matrix, Norm, Table, attention, experts, feed_forward

WIDTH = 128
METADATA = {"attention.head_count": 2, "attention.head_count_kv": 1, "feed_forward_length": 192}
ATTENTION = {"attn_norm": Norm(WIDTH), **attention(WIDTH, 2, 1, 64), "ffn_norm": Norm(WIDTH)}
DENSE = {**ATTENTION, **feed_forward(WIDTH, 192)}
BIASES = {"attn_q.bias": Bias(128), "attn_k.bias": Bias(64), "attn_v.bias": Bias(64)}

GRANITE = Table(
    "granite",
    WIDTH,
    {
        **METADATA,
        "embedding_scale": 6.0,
        "residual_scale": 0.6,
        "attention.scale": 0.09,
        "logit_scale": 4.0,
    },
    [DENSE] * 2,
    {"token_embd": Matrix(VOCABULARY, WIDTH)},
    tied=True,
)

TABLES = {
    "llama": Table(
        "llama",
        WIDTH,
        {**METADATA, "rope.freq_base": 500.0},
        [DENSE] * 2,
        {"rope_freqs.weight": np.clip(np.arange(32.0) - 7, 1, 8)},
    ),
    "qwen2": Table(
        "qwen2",
        WIDTH,
        {
            **METADATA,
            "rope.freq_base": 1000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 256,
        },
        [DENSE | BIASES] * 2,
    ),
    "granite": GRANITE,
    "granitemoe": replace(
        GRANITE,
        arch="granitemoe",
        metadata={
            **GRANITE.metadata,
            "feed_forward_length": 64,
            "expert_count": 8,
            "expert_used_count": 3,
            "expert_shared_feed_forward_length": 96,
        },
        layers=[{**ATTENTION, **experts(WIDTH, 64, 8), **feed_forward(WIDTH, 96, "_shexp")}] * 2,
    ),
}
