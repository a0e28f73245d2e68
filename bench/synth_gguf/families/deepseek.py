"""The families that have DeepSeek's experts: deepseek2 in three layouts, mistral4 and glm4moe."""

from ..tables import (
    VOCABULARY,
    Bias,
    Entries,
    Matrix,
    Norm,
    Table,
    Value,
    attention,
    experts,
    feed_forward,
    nextn,
)

WIDTH, HEADS, RANK, ROTATED, PLAIN, VALUES, EXPERTS = 128, 4, 128, 32, 64, 32, 16
DENSE = feed_forward(WIDTH, 192)
ROUTED = {**experts(WIDTH, 64, EXPERTS), **feed_forward(WIDTH, 64, "_shexp")}
BIASED = {**ROUTED, "exp_probs_b.bias": Bias(EXPERTS, std=0.1)}
MERGED = {
    **{name: ROUTED[name] for name in ROUTED if name not in ("ffn_gate_exps", "ffn_up_exps")},
    "ffn_gate_up_exps": Matrix(EXPERTS, 2 * 64, WIDTH),
}
ROUTING: dict[str, Value] = {
    "feed_forward_length": 192,
    "leading_dense_block_count": 1,
    "expert_count": EXPERTS,
    "expert_used_count": 4,
    "expert_feed_forward_length": 64,
    "expert_shared_count": 1,
    "rope.freq_base": 1000.0,
    "rope.dimension_count": ROTATED,
}
SIGMOID: dict[str, Value] = {
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.8,
}
LATENT: dict[str, Value] = {
    **ROUTING,
    "attention.head_count": HEADS,
    "attention.kv_lora_rank": RANK,
}
ABSORBED: dict[str, Value] = {
    **LATENT,
    **SIGMOID,
    "attention.q_lora_rank": 128,
    "attention.head_count_kv": 1,
    "attention.key_length": RANK + ROTATED,
    "attention.value_length": RANK,
    "attention.key_length_mla": PLAIN + ROTATED,
    "attention.value_length_mla": VALUES,
}
YARN: dict[str, Value] = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 256,
}
COMMON: Entries = {
    "attn_norm": Norm(WIDTH),
    "attn_kv_a_mqa": Matrix(RANK + ROTATED, WIDTH),
    "attn_kv_a_norm": Norm(RANK),
    "attn_output": Matrix(WIDTH, HEADS * VALUES),
    "ffn_norm": Norm(WIDTH),
}
SPLIT: Entries = {
    **COMMON,
    "attn_q_a": Matrix(128, WIDTH),
    "attn_q_a_norm": Norm(128),
    "attn_q_b": Matrix(HEADS * (PLAIN + ROTATED), 128),
    "attn_k_b": Matrix(HEADS, RANK, PLAIN),
    "attn_v_b": Matrix(HEADS, VALUES, RANK),
}
UNSPLIT: Entries = {
    **COMMON,
    "attn_q": Matrix(HEADS * (PLAIN + ROTATED), WIDTH),
    "attn_kv_b": Matrix(HEADS * (PLAIN + VALUES), RANK),
}
GLM: Entries = {
    "attn_norm": Norm(WIDTH),
    **attention(WIDTH, 2, 1, 64),
    "attn_q.bias": Bias(128),
    "attn_k.bias": Bias(64),
    "attn_v.bias": Bias(64),
    "attn_q_norm": Norm(64, gain=2.0),
    "attn_k_norm": Norm(64),
    "post_attention_norm": Norm(WIDTH),
}
DRAFT: Entries = {**SPLIT, **BIASED, **nextn(WIDTH), "nextn.shared_head_norm": Norm(WIDTH)}
OWN_TABLES: Entries = {
    "nextn.embed_tokens": Matrix(VOCABULARY, WIDTH, gain=WIDTH**0.5),
    "nextn.shared_head_head": Matrix(VOCABULARY, WIDTH),
}

TABLES = {
    "deepseek2-v2": Table(
        "deepseek2",
        WIDTH,
        {
            **LATENT,
            **YARN,
            "rope.scaling.yarn_log_multiplier": 0.0707,
            "attention.q_lora_rank": 0,
            "attention.head_count_kv": HEADS,
            "attention.key_length": PLAIN + ROTATED,
            "attention.value_length": VALUES,
        },
        [{**UNSPLIT, **DENSE}, {**UNSPLIT, **ROUTED}],
    ),
    "deepseek2-v3": Table(
        "deepseek2",
        WIDTH,
        {
            **ABSORBED,
            **YARN,
            "rope.scaling.yarn_log_multiplier": 0.1,
            "expert_group_count": 4,
            "expert_group_used_count": 2,
        },
        [{**SPLIT, **DENSE}, {**SPLIT, **BIASED}],
        draft=DRAFT,
    ),
    "deepseek2-glm": Table(
        "deepseek2",
        WIDTH,
        {**ABSORBED, "expert_group_count": 1, "expert_group_used_count": 1},
        [{**SPLIT, **DENSE}, {**SPLIT, **BIASED}],
        draft={**DRAFT, **OWN_TABLES},
    ),
    "mistral4": Table(
        "mistral4",
        WIDTH,
        {
            **ABSORBED,
            **YARN,
            "rope.scaling.yarn_log_multiplier": 0.1,
            "leading_dense_block_count": 0,
            "expert_gating_func": 1,
            "expert_weights_scale": 1.0,
        },
        [{**SPLIT, **MERGED}] * 2,
    ),
    "glm4moe": Table(
        "glm4moe",
        WIDTH,
        {
            **ROUTING,
            **SIGMOID,
            "attention.head_count": 2,
            "attention.head_count_kv": 1,
            "nextn_predict_layers": 1,
        },
        [{**GLM, **DENSE}, {**GLM, **BIASED}, {**GLM, **BIASED, **nextn(WIDTH)}],
    ),
}
