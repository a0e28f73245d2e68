"""Llama, and what is stored as Llama: Mistral, Mixtral and SmolLM."""

from .blocks import feed_forward, head_dim, self_attention
from .graph import Graph
from .layer import onto
from .rope import rope


def build(graph: Graph, *, halves: bool = False) -> None:
    x = graph.embed()
    for layer in graph.layers():
        rotation = rope(layer, head_dim(layer), halves=halves)
        self_attention(layer, layer.norm(x, "attn_norm"), rotation, onto(x))
        feed_forward(layer, layer.norm(x, "ffn_norm"), onto(x))
    graph.predict(x)
