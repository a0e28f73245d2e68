"""Phi-3 and Phi-4: Llama with merged matrices, LongRoPE, and in some models a window."""

from .blocks import head_dim, self_attention
from .graph import Graph
from .layer import onto
from .rope import rope


def build(graph: Graph) -> None:
    x = graph.embed()
    size = graph.hyper.optional_count("attention.sliding_window")
    # The long-context models state a window that is longer than their context.
    size = size if size < graph.trained_context else 0
    for layer in graph.layers():
        layer.aliases["ffn_gate_up"] = "ffn_up"
        rotation = rope(layer, head_dim(layer), halves=True)
        self_attention(layer, layer.norm(x, "attn_norm"), rotation, onto(x), window=size)
        layer.feed_forward(layer.norm(x, "ffn_norm"), into=onto(x))
    graph.predict(x)
