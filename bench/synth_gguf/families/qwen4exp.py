"""What the Flash-Next preset lacks: merged tensors, a dense attention layer and a scaled table."""

from collections.abc import Iterator

import gguf
import numpy as np

from ..blocks import Tensor
from ..metadata import NGRAM_MULTIPLIERS
from ..tables import VOCABULARY, Entries, Matrix, Norm, Table, Uniform, feed_forward, nextn

WIDTH, STREAMS, RANK = 256, 4, 32
WIDE = STREAMS * WIDTH
HEADS, HEAD_DIM = 4, 64
INDEX_HEADS, INDEX_DIM = 8, 64
KEY_HEADS, VALUE_HEADS, STATE = 2, 4, 128
EXPERTS, INNER = 8, 64
TABLE_SIZES = [211, 223, 227, 229]


class StreamsTable(Table):
    """The last mixer stands in for the output norm, and the hash has constants of 64 bits."""

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        super().add_hyperparameters(writer)
        constants = {
            "layer_multipliers": list(NGRAM_MULTIPLIERS),
            "head_offsets": [sum(TABLE_SIZES[:head]) for head in range(len(TABLE_SIZES))],
            "head_vocab_sizes": TABLE_SIZES,
        }
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        for key, values in constants.items():
            writer.add_key_value(f"{self.arch}.ple.{key}", values, *kinds)

    def all_tensors(self, seed: int) -> Iterator[Tensor]:
        return (each for each in super().all_tensors(seed) if each.name != "output_norm.weight")


def mixer(name: str, down: str = "down_inject", rows: int = RANK + STREAMS) -> Entries:
    return {
        f"{name}_norm": Norm(WIDE, gain=2.0),
        f"{name}_{down}": Matrix(rows, WIDE, gain=STREAMS / 2),
        f"{name}_up": Matrix(WIDE, RANK, gain=2.0),
    }


COMMON: Entries = {
    **mixer("hc_attn"),
    **mixer("hc_ffn"),
    "ffn_gate_inp": Matrix(EXPERTS, WIDTH, quant="F32"),
    "ffn_gate_up_exps": Matrix(EXPERTS, 2 * INNER, WIDTH),
    "ffn_down_exps": Matrix(EXPERTS, WIDTH, INNER),
    "ffn_gate_inp_shexp": Matrix(WIDTH, quant="F32"),
    **feed_forward(WIDTH, INNER, "_shexp"),
}
DELTA_NET: Entries = {
    "attn_qkv_gate": Matrix(2 * (KEY_HEADS + VALUE_HEADS) * STATE, WIDTH),
    "ssm_beta_alpha": Matrix(2 * VALUE_HEADS, WIDTH),
    "ssm_conv1d": Matrix((2 * KEY_HEADS + VALUE_HEADS) * STATE, 4, quant="F32"),
    "ssm_dt.bias": Uniform(VALUE_HEADS, low=-6.0, high=-2.0),
    "ssm_a": Uniform(VALUE_HEADS, low=-16.0, high=-1.0),
    "ssm_norm": Norm(STATE),
    "ssm_out": Matrix(WIDTH, VALUE_HEADS * STATE),
}
ATTENTION: Entries = {
    "attn_q": Matrix(2 * HEADS * HEAD_DIM, WIDTH),
    "attn_k": Matrix(2 * HEAD_DIM, WIDTH),
    "attn_v": Matrix(2 * HEAD_DIM, WIDTH),
    "attn_q_norm": Norm(HEAD_DIM, gain=2.0),
    "attn_k_norm": Norm(HEAD_DIM),
    "attn_output": Matrix(WIDTH, HEADS * HEAD_DIM, gain=3.0),
    "indexer.q_proj": Matrix(INDEX_HEADS * INDEX_DIM, WIDTH, quant="BF16"),
    "indexer.k_proj": Matrix(INDEX_DIM, WIDTH, quant="BF16"),
    "indexer.q_norm": Norm(INDEX_DIM),
    "indexer.k_norm": Norm(INDEX_DIM),
}
NGRAMS: Entries = {
    "ple_key": Matrix(WIDE, WIDTH),
    "ple_value": Matrix(WIDTH, WIDTH),
    **{f"ple_norm_{name}": Norm(WIDE) for name in ("key", "query", "conv")},
    "ple_conv1d": Matrix(WIDE, 4, gain=0.5, quant="F16"),
}

TABLES = {
    "qwen4exp-merged": StreamsTable(
        "qwen4exp",
        WIDTH,
        {
            "attention.head_count": HEADS,
            "attention.head_count_kv": 2,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
            "attention.indexer.head_count": INDEX_HEADS,
            "attention.indexer.key_length": INDEX_DIM,
            "attention.indexer.top_k": 32,
            "attention.compress_ratios": [0, 4, 0, 0],
            "full_attention_interval": 2,
            "rope.freq_base": 1e4,
            "rope.dimension_count": 32,
            "rope.dimension_sections": [6, 5, 5, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": STATE,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.inner_size": VALUE_HEADS * STATE,
            "expert_count": EXPERTS,
            "expert_used_count": 2,
            "expert_feed_forward_length": INNER,
            "expert_shared_feed_forward_length": INNER,
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": RANK,
            "embedding_length_per_layer_input": WIDTH // len(TABLE_SIZES),
            "ple.layers": [2],
            "ple.ngram_size": len(NGRAM_MULTIPLIERS),
            "ple.heads_per_ngram": 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 142,  # a token of the recorded prompt
        },
        [{**COMMON, **each} for each in (DELTA_NET, ATTENTION, {**DELTA_NET, **NGRAMS}, ATTENTION)],
        {
            # Loud enough that one flipped expert does not go on to flip those of later tokens.
            "token_embd": Matrix(VOCABULARY, WIDTH, gain=4 * WIDTH**0.5),
            **mixer("output_hc", "down", RANK),
            "per_layer_token_embd": Matrix(896, WIDTH // len(TABLE_SIZES)),
            "per_layer_token_embd.scale": np.array([8.0]),
        },
        draft={
            **COMMON,
            **ATTENTION,
            **nextn(WIDTH, STREAMS),
            **mixer("nextn.hc_head", "down", RANK),
        },
        draft_metadata={"attention.compress_ratios": 4},
    )
}
