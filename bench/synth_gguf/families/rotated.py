"""Models whose matrices are stored in a rotated basis. Any random matrix will do for one."""

import gguf
import numpy as np

from ..tables import Entries, Matrix, Norm, Table, Uniform, attention, feed_forward, nextn

WIDTH, INNER, SIZE = 256, 384, 128
KEY_HEADS, HEADS, DIM = 2, 6, 64
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
KINDS = {"attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out"}
KINDS |= {"ffn_gate", "ffn_up", "ffn_down"}


class RotatedTable(Table):
    """A tied model has the format's second version, and here no signs."""

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        super().add_hyperparameters(writer)
        layers = enumerate(self.layers)
        names = [f"blk.{i}.{name}.weight" for i, layer in layers for name in layer if name in KINDS]
        prefix = "prism.hadamard."
        writer.add_uint32(prefix + "version", 2 if self.tied else 1)
        writer.add_uint32(prefix + "block_size", SIZE)
        writer.add_string(prefix + "transform", "normalized-sylvester-walsh-hadamard")
        writer.add_string(prefix + "axis", "input-last-dimension")
        writer.add_string(prefix + "sign_mode", "identity" if self.tied else "explicit")
        writer.add_array(prefix + "weight_names", names + ["output.weight"] * (not self.tied))
        writer.add_array(prefix + "inverse_weight_names", ["token_embd.weight"])
        writer.add_bool(prefix + "tied_output", self.tied)
        if not self.tied:
            signs = np.random.default_rng(0).choice([-1, 1], WIDTH + INNER)
            writer.add_array(prefix + "sign_widths", [INNER, WIDTH])
            writer.add_array(prefix + "sign_values", signs.tolist())
            writer.add_bool(prefix + "gdn_v_grouped", True)


METADATA = {
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": DIM,
    "attention.value_length": DIM,
    "feed_forward_length": INNER,
    "rope.freq_base": 1e4,
}
COMMON: Entries = {"attn_norm": Norm(WIDTH), **feed_forward(WIDTH, INNER)}
ATTENTION: Entries = {
    **COMMON,
    **attention(WIDTH, 4, 2, DIM),
    "attn_q_norm": Norm(DIM, gain=2.0),
    "attn_k_norm": Norm(DIM),
}
GATED: Entries = {
    **ATTENTION,
    "attn_q": Matrix(2 * 4 * DIM, WIDTH),
    "post_attention_norm": Norm(WIDTH),
}
DELTA_NET: Entries = {
    **COMMON,
    "post_attention_norm": Norm(WIDTH),
    "attn_qkv": Matrix(CHANNELS, WIDTH),
    "attn_gate": Matrix(HEADS * DIM, WIDTH),
    "ssm_alpha": Matrix(HEADS, WIDTH),
    "ssm_beta": Matrix(HEADS, WIDTH),
    "ssm_conv1d": Matrix(CHANNELS, 4, quant="F32"),
    "ssm_dt.bias": Uniform(HEADS, low=-5.0, high=-2.0),
    "ssm_a": Uniform(HEADS, low=-4.0, high=-0.5),
    "ssm_norm": Norm(DIM),
    "ssm_out": Matrix(WIDTH, HEADS * DIM),
}

TABLES = {
    "qwen35-rotated": RotatedTable(
        "qwen35",
        WIDTH,
        {
            **METADATA,
            "full_attention_interval": 2,
            "rope.dimension_count": 32,
            "rope.dimension_sections": [6, 5, 5, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": HEADS * DIM,
            "ssm.state_size": DIM,
            "ssm.time_step_rank": HEADS,
            "ssm.group_count": KEY_HEADS,
        },
        [DELTA_NET, GATED],
        draft={**GATED, **nextn(WIDTH), "nextn.shared_head_norm": Norm(WIDTH)},
    ),
    "qwen3-rotated": RotatedTable(
        "qwen3",
        WIDTH,
        METADATA,
        [{**ATTENTION, "ffn_norm": Norm(WIDTH)}] * 2,
        {"output_norm": Norm(WIDTH, gain=0.1)},
        tied=True,
    ),
}
