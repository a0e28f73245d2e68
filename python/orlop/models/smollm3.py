"""SmolLM3: Llama, except that every fourth layer does not rotate."""

from .blocks import feed_forward, head_dim, self_attention
from .graph import Graph
from .layer import onto
from .rope import rope


def build(graph: Graph) -> None:
    x = graph.embed()
    for layer in graph.layers():
        rotates = layer.hyper.flag("attention.rope_pattern", (layer.index + 1) % 4 > 0)
        rotation = rope(layer, head_dim(layer), halves=False) if rotates else None
        self_attention(layer, layer.norm(x, "attn_norm"), rotation, onto(x))
        feed_forward(layer, layer.norm(x, "ffn_norm"), onto(x))
    graph.predict(x)
