"""gpt-oss: attention with sinks, windowed in every other layer, and experts with biases."""

from .blocks import head_dim, self_attention, window
from .graph import Graph
from .layer import onto
from .rope import rope


def build(graph: Graph) -> None:
    x = graph.embed()
    for layer in graph.layers():
        rotation = rope(layer, head_dim(layer), halves=True)
        size = window(layer, period=2)
        self_attention(layer, layer.norm(x, "attn_norm"), rotation, onto(x), window=size)
        normed = layer.norm(x, "post_attention_norm")
        scores = layer.linear(normed, "ffn_gate_inp")
        layer.experts(normed, scores, activation="swiglu_oai", into=onto(x))
    graph.predict(x)
