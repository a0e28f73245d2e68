"""Falcon-H1: attention and Mamba-2 side by side. Its multipliers are folded into the weights."""

from .blocks import head_dim, self_attention
from .graph import Graph
from .layer import onto
from .recurrent import mamba
from .rope import rope


def build(graph: Graph) -> None:
    x = graph.embed()
    for layer in graph.layers():
        # Both mixers read this copy, since the first one changes the residual.
        normed = layer.map(layer.norm(x, "attn_norm"))
        rotation = rope(layer, head_dim(layer), halves=True)
        scale = layer.hyper.number("attention.scale", 0.0)
        self_attention(layer, normed, rotation, onto(x), scale=scale)
        mamba(layer, normed, onto(x))
        layer.feed_forward(layer.norm(x, "ffn_norm"), into=onto(x))
    graph.predict(x)
