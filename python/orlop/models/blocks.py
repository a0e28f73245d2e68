"""The halves of a transformer layer, as most families have them."""

from ..errors import UnsupportedError
from .layer import Input, Layer, onto
from .program import Cache, Output, Rope, View

_SIGMOID_GATING = 2  # after 0 for unstated and 1 for softmax


def head_dim(layer: Layer) -> int:
    even_share = layer.graph.width // layer.hyper.count("attention.head_count")
    return layer.hyper.count("attention.key_length", even_share or None)


def window(layer: Layer, period: int) -> int:
    """Zero for full attention, which every `period`-th layer has unless the file has a pattern."""
    hyper, key = layer.hyper, "attention.sliding_window_pattern"
    if isinstance(hyper.raw(key), list):
        slides = hyper.flag(key)
    else:
        period = hyper.count(key, period, least=0)
        slides = not period or (layer.index + 1) % period > 0
    return hyper.count("attention.sliding_window") if slides else 0


def self_attention(
    layer: Layer,
    x: Input,
    rope: Rope | None,
    into: Output,
    *,
    scale: float | None = None,
    window: int = 0,
) -> None:
    """Grouped-query attention. Queries and keys are normalised if the file has norms for them."""
    heads, k_dim = layer.hyper.count("attention.head_count"), head_dim(layer)
    kv_heads = layer.hyper.count("attention.head_count_kv", heads)
    v_dim = layer.hyper.count("attention.value_length", k_dim)
    if layer.has("attn_qkv"):
        q, k, v = layer.linear(x, "attn_qkv").split(
            heads * k_dim, kv_heads * k_dim, kv_heads * v_dim
        )
    else:
        q, k, v = layer.linears(x, "attn_q", "attn_k", "attn_v")
    normed = layer.has("attn_q_norm")
    mixed = layer.attention(
        layer.norm(q, "attn_q_norm") if normed else q,
        layer.norm(k, "attn_k_norm") if normed else k,
        v,
        layer.cache(Cache(kv_heads, k_dim, v_dim, window=window)),
        rope,
        scale,
    )
    layer.linear(mixed, "attn_output", into)


def feed_forward(layer: Layer, x: Input, into: Output) -> None:
    """Dense, or softmax-routed experts with an optional shared one, as the file has it."""
    if not layer.has("ffn_gate_inp"):
        layer.feed_forward(x, into=into)
        return
    layer.experts(x, layer.linear(x, "ffn_gate_inp"), into=into)
    if layer.has("ffn_up_shexp"):
        with layer.meanwhile():
            layer.feed_forward(x, "_shexp", into=into)


def deepseek_feed_forward(layer: Layer, x: Input, residual: View, *, sigmoid: bool) -> None:
    """Dense, or experts weighted as the metadata says. `sigmoid` is for files that do not say."""
    hyper = layer.hyper
    if not layer.has("ffn_gate_inp"):
        layer.feed_forward(x, into=onto(residual))
        return
    gating = hyper.optional_count("expert_gating_func")
    if gating > _SIGMOID_GATING:
        raise UnsupportedError(
            f"{layer.graph.file.paths[0]} scores its experts with function {gating}, which orlop "
            "does not have; use another model"
        )
    layer.experts(
        x,
        layer.linear(x, "ffn_gate_inp"),
        sigmoid=gating == _SIGMOID_GATING if gating else sigmoid,
        normalise=hyper.flag("expert_weights_norm"),
        into=onto(residual, hyper.number("expert_weights_scale", 0.0) or 1.0),
    )
    if layer.has("ffn_up_shexp"):
        with layer.meanwhile():
            layer.feed_forward(x, "_shexp", into=onto(residual))
