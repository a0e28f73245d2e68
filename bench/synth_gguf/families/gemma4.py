"""The small Gemma 4 models, which have per-layer inputs and layers that share KV."""

import numpy as np

from ..tables import VOCABULARY, Entries, Matrix, Norm, Table, attention, feed_forward

WIDTH, PER_LAYER = 128, 64
SLIDING = [True, True, False, True, False]
OWNERS = 3


def layer(index: int) -> Entries:
    head_dim = 64 if SLIDING[index] else 96
    entries: Entries = {
        "attn_norm": Norm(WIDTH),
        **attention(WIDTH, 2, 1, head_dim),
        "attn_q_norm": Norm(head_dim, gain=1.5 * head_dim**-0.5),
        "attn_k_norm": Norm(head_dim),
        "post_attention_norm": Norm(WIDTH, gain=0.5),
        "ffn_norm": Norm(WIDTH),
        **feed_forward(WIDTH, 128 if index < OWNERS else 192),
        "post_ffw_norm": Norm(WIDTH, gain=0.5),
        "inp_gate": Matrix(PER_LAYER, WIDTH, gain=0.5),
        "proj": Matrix(WIDTH, PER_LAYER),
        "post_norm": Norm(WIDTH, gain=0.5),
        "layer_output_scale.weight": np.array([1.1 - 0.1 * index]),
    }
    # Published files differ in whether a layer that shares KV keeps the tensors it cannot use.
    dropped = ("attn_k", "attn_v", "attn_k_norm") if index == OWNERS else ()
    return {name: entry for name, entry in entries.items() if name not in dropped}


TABLES = {
    "gemma4-e": Table(
        "gemma4",
        WIDTH,
        {
            "attention.head_count": 2,
            "attention.head_count_kv": 1,
            "attention.key_length": 96,
            "attention.value_length": 96,
            "attention.key_length_swa": 64,
            "attention.value_length_swa": 64,
            "attention.sliding_window": 16,
            "attention.sliding_window_pattern": SLIDING,
            "attention.shared_kv_layers": len(SLIDING) - OWNERS,
            "embedding_length_per_layer_input": PER_LAYER,
            "feed_forward_length": [128, 128, 128, 192, 192],
            "final_logit_softcapping": 3.0,
            "rope.dimension_count": 96,
            "rope.dimension_count_swa": 64,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e3,
        },
        [layer(index) for index in range(len(SLIDING))],
        {
            "token_embd": Matrix(VOCABULARY, WIDTH, gain=2.0),
            "rope_freqs.weight": np.where(np.arange(48) < 12, 1.0, 1e30),
            "per_layer_token_embd": Matrix(VOCABULARY, len(SLIDING) * PER_LAYER, gain=2.0),
            "per_layer_model_proj": Matrix(len(SLIDING) * PER_LAYER, WIDTH),
            "per_layer_proj_norm": Norm(PER_LAYER),
        },
        tied=True,
    )
}
