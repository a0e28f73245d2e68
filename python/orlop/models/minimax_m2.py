"""MiniMax-M2: queries and keys are normalised across all heads, and every layer has experts."""

from .blocks import attend, attention_inputs, deepseek_feed_forward, head_dim
from .graph import Graph
from .layer import onto
from .program import Output
from .rope import rope


def build(graph: Graph) -> None:
    x = graph.embed()
    for layer in graph.layers():
        q, k, v = attention_inputs(layer, layer.norm(x, "attn_norm"))
        layer.map(layer.norm(q, "attn_q_norm"), into=Output(q))
        layer.map(layer.norm(k, "attn_k_norm"), into=Output(k))
        mixed = attend(layer, q, k, v, rope(layer, head_dim(layer), halves=True))
        layer.linear(mixed, "attn_output", onto(x))
        deepseek_feed_forward(layer, layer.norm(x, "ffn_norm"), x, sigmoid=True, normalise=True)
    graph.predict(x)
