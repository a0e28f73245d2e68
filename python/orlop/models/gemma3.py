"""Gemma 3: five windowed layers for each full one, and a norm after each block."""

from .blocks import attend, attention_inputs, head_dim, window
from .graph import Graph
from .layer import Layer, onto
from .rope import rope

LAYERS_OF_27B = 62


def build(graph: Graph) -> None:
    hyper = graph.hyper
    x = graph.embed(graph.width**0.5)
    for layer in graph.layers():
        size = window(layer, period=6) if hyper.optional_count("attention.sliding_window") else 0
        suffix = "_swa" if size else ""
        rotation = rope(layer, head_dim(layer), halves=True, suffix=suffix, scaled=not size)
        q, k, v = attention_inputs(layer, layer.norm(x, "attn_norm"))
        normed = layer.norm(q, "attn_q_norm"), layer.norm(k, "attn_k_norm")
        mixed = attend(layer, *normed, v, rotation, scale=_score_scale(layer), window=size)
        result = layer.linear(mixed, "attn_output")
        layer.map(layer.norm(result, "post_attention_norm"), into=onto(x))
        result = layer.feed_forward(layer.norm(x, "ffn_norm"), activation="gelu")
        layer.map(layer.norm(result, "post_ffw_norm"), into=onto(x))
    graph.predict(x, cap=hyper.number("final_logit_softcapping", 0.0))


def _score_scale(layer: Layer) -> float:
    """The 27B model goes by a head's share of the width, and its files do not say so."""
    share = layer.graph.width / layer.hyper.count("attention.head_count")
    dim = share if layer.graph.layer_count == LAYERS_OF_27B else head_dim(layer)
    return layer.hyper.number("attention.scale", 0.0) or dim**-0.5
