"""GLM-4.5 and its successors: grouped-query attention, with DeepSeek's kind of experts."""

from .blocks import deepseek_feed_forward, head_dim, self_attention
from .graph import Graph
from .layer import onto
from .rope import rope


def build(graph: Graph) -> None:
    x = graph.embed()
    for layer in graph.layers():
        rotation = rope(layer, head_dim(layer), halves=True)
        self_attention(layer, layer.norm(x, "attn_norm"), rotation, onto(x))
        deepseek_feed_forward(layer, layer.norm(x, "post_attention_norm"), x, sigmoid=True)
    graph.predict(x)
