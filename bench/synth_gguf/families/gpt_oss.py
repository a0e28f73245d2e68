"""gpt-oss."""

from ..tables import Bias, Norm, Table, Uniform, attention, experts

WIDTH = 128
LAYER = {
    "attn_norm": Norm(WIDTH),
    **attention(WIDTH, 2, 1, 64),
    "attn_q.bias": Bias(128),
    "attn_k.bias": Bias(64),
    "attn_v.bias": Bias(64),
    "attn_output.bias": Bias(WIDTH),
    "attn_sinks.weight": Uniform(2, low=3.0, high=6.0),
    "post_attention_norm": Norm(WIDTH),
    **experts(WIDTH, 96, 8, "MXFP4"),
    "ffn_gate_inp.bias": Bias(8),
    "ffn_gate_exps.bias": Bias(8, 96),
    "ffn_up_exps.bias": Bias(8, 96),
    "ffn_down_exps.bias": Bias(8, WIDTH),
}
METADATA = {
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.sliding_window": 16,
}
TABLES = {
    "gpt-oss": Table(
        "gpt-oss",
        WIDTH,
        {
            **METADATA,
            "feed_forward_length": 96,
            "expert_feed_forward_length": 96,
            "expert_count": 8,
            "expert_used_count": 4,
            "rope.freq_base": 1500.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 256,
        },
        [LAYER] * 2,
    )
}
