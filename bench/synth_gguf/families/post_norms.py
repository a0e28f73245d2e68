"""Gemma 3 and Muse Glimmer, which have windows, and a norm after each block."""

from ..tables import VOCABULARY, Matrix, Norm, Table, Value
from .llama import DENSE, HEAD_NORMS, METADATA, WIDTH

LAYER = {
    **DENSE,
    **HEAD_NORMS,
    "post_attention_norm": Norm(WIDTH, gain=0.7),
    "post_ffw_norm": Norm(WIDTH, gain=0.7),
}
WINDOWED: dict[str, Value] = {
    **METADATA,
    "attention.sliding_window": 16,
    "final_logit_softcapping": 3.0,
    "rope.freq_base": 500.0,
}

TABLES = {
    "gemma3": Table(
        "gemma3",
        WIDTH,
        {
            **WINDOWED,
            "attention.sliding_window_pattern": 2,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
        [LAYER] * 2,
        {"token_embd": Matrix(VOCABULARY, WIDTH)},
        tied=True,
    ),
    "muse-glimmer": Table(
        "muse-glimmer",
        WIDTH,
        {
            **WINDOWED,
            "attention.sliding_window_pattern": [True, False],
            "attention.layer_norm_rms_epsilon": 0.01,  # far from that of the norms after blocks
            "logit_scale": 1.7,
        },
        [{**LAYER, "attn_gate": Matrix(128, WIDTH)}] * 2,
        {"token_embd": Matrix(VOCABULARY, WIDTH, gain=3.0)},
    ),
}
