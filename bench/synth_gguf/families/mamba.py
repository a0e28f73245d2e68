"""Mamba-2 hybrids: Nemotron-H dense and with latent experts, Falcon-H1, and Granite 4."""

from dataclasses import replace

from ..models import Mamba
from ..tables import (
    Bias,
    Entries,
    Matrix,
    Norm,
    Table,
    Uniform,
    Value,
    attention,
    experts,
    feed_forward,
    nextn,
)
from .llama import GRANITE

WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER = 128, 4, 2, 64, 192
EXPERTS, LATENT = 8, 64
ATTENTION = {"attn_norm": Norm(WIDTH), **attention(WIDTH, HEADS, KV_HEADS, HEAD_DIM)}


def metadata(spec: Mamba) -> dict[str, Value]:
    return {
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "feed_forward_length": INNER,
        "ssm.conv_kernel": spec.conv_kernel,
        "ssm.inner_size": spec.heads * spec.head_dim,
        "ssm.state_size": spec.state,
        "ssm.time_step_rank": spec.heads,
        "ssm.group_count": spec.groups,
    }


def mamba(spec: Mamba, *, normed: bool = True) -> Entries:
    inner = spec.heads * spec.head_dim
    channels = inner + 2 * spec.groups * spec.state
    return {
        "attn_norm": Norm(WIDTH),
        "ssm_in": Matrix(inner + channels + spec.heads, WIDTH),
        "ssm_conv1d": Matrix(channels, spec.conv_kernel, quant="F32"),
        "ssm_conv1d.bias": Bias(channels),
        "ssm_dt.bias": Uniform(spec.heads, low=-5.0, high=-2.0),
        "ssm_a": Uniform(spec.heads, 1, low=-4.0, high=-0.5),
        "ssm_d": Uniform(spec.heads, 1, low=0.3, high=1.0),
        **({"ssm_norm": Norm(spec.groups, inner // spec.groups)} if normed else {}),
        "ssm_out": Matrix(WIDTH, inner),
    }


def squared_relu(width: int, suffix: str = "", *stack: int) -> Entries:
    return {
        f"ffn_up{suffix}": Matrix(*stack, INNER, width),
        f"ffn_down{suffix}": Matrix(*stack, width, INNER, gain=0.4),
    }


def nemotron(arch: str, block: Entries, more: dict[str, Value]) -> Table:
    spec = Mamba(heads=6, groups=2, head_dim=80)
    block = {"attn_norm": Norm(WIDTH), **block}
    # With experts last, a choice that rounding flips does not spread to later tokens.
    layers = [mamba(spec), ATTENTION, mamba(spec), block]
    kinds: dict[str, Value] = {
        "attention.head_count_kv": [KV_HEADS * (layer is ATTENTION) for layer in layers],
        "feed_forward_length": [INNER * (layer is block) for layer in layers],
        "attention.layer_norm_epsilon": 1e-6,
    }
    table = Table(arch, WIDTH, metadata(spec) | kinds | more, layers)
    if "ffn_gate_inp" not in block:
        return table
    norms = {name: Norm(WIDTH) for name in ("post_attention_norm", "nextn.shared_head_norm")}
    return replace(
        table,
        draft={**ATTENTION, **block, **norms, **nextn(WIDTH)},
        draft_metadata={"attention.head_count_kv": KV_HEADS, "feed_forward_length": INNER},
    )


def falcon(spec: Mamba, *, normed: bool) -> Table:
    layer = {
        **ATTENTION,
        **mamba(spec, normed=normed),
        "ffn_norm": Uniform(WIDTH, low=0.5, high=1.5),  # published with no `.weight`
        **feed_forward(WIDTH, INNER),
    }
    return Table("falcon-h1", WIDTH, metadata(spec) | {"rope.freq_base": 1e11}, [layer] * 2)


def granite(spec: Mamba) -> Table:
    more: dict[str, Value] = {
        "attention.head_count_kv": [0, KV_HEADS],
        "rope.scaling.finetuned": False,
        "expert_count": EXPERTS,
        "expert_used_count": 3,
        "expert_shared_feed_forward_length": INNER,
    }
    routed = {
        "ffn_norm": Norm(WIDTH),
        **experts(WIDTH, INNER, EXPERTS),
        **feed_forward(WIDTH, INNER, "_shexp"),
    }
    return replace(
        GRANITE,
        arch="granitehybrid",
        metadata={**GRANITE.metadata, **metadata(spec), **more},
        layers=[{**mamba(spec), **routed}, {**ATTENTION, **routed}],
    )


TABLES = {
    "granitehybrid": granite(Mamba(heads=4, groups=1)),
    "nemotron-h": nemotron("nemotron_h", {**squared_relu(WIDTH), "ffn_up.bias": Bias(INNER)}, {}),
    "nemotron-h-latent": nemotron(
        "nemotron_h_moe",
        {
            "ffn_gate_inp": Matrix(EXPERTS, WIDTH, quant="F32"),
            "exp_probs_b.bias": Bias(EXPERTS, std=0.1),
            "ffn_latent_down": Matrix(LATENT, WIDTH),
            "ffn_latent_up": Matrix(WIDTH, LATENT),
            **squared_relu(LATENT, "_exps", EXPERTS),
            **squared_relu(WIDTH, "_shexp"),
        },
        {
            "expert_count": EXPERTS,
            "expert_used_count": 3,
            "expert_feed_forward_length": INNER,
            "expert_shared_feed_forward_length": INNER,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
            "moe_latent_size": LATENT,
        },
    ),
    "falcon-h1": falcon(Mamba(heads=3, groups=1, state=256), normed=True),
    "falcon-h1-unnormed": falcon(Mamba(heads=4, groups=1, head_dim=32, state=64), normed=False),
}
