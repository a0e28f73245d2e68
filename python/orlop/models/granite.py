"""Granite, dense or with experts: Llama with four scale factors. Hybrids have Mamba-2 layers."""

from .blocks import feed_forward, head_dim, self_attention
from .graph import Graph
from .layer import onto
from .recurrent import mamba
from .rope import rope


def build(graph: Graph) -> None:
    hyper = graph.hyper
    x = graph.embed(scale=hyper.number("embedding_scale", 0.0) or 1.0)
    residual = onto(x, scale=hyper.number("residual_scale", 0.0) or 1.0)
    rotates = hyper.flag("rope.scaling.finetuned", True)
    for layer in graph.layers():
        if layer.has("ssm_in"):
            mamba(layer, layer.norm(x, "attn_norm"), residual)
        else:
            rotation = rope(layer, head_dim(layer), halves=False) if rotates else None
            scale = hyper.number("attention.scale", 0.0)
            self_attention(layer, layer.norm(x, "attn_norm"), rotation, residual, scale=scale)
        feed_forward(layer, layer.norm(x, "ffn_norm"), residual)
    # Bamba, which is stored as a hybrid, has none of the factors.
    divisor = hyper.number("logit_scale", 0.0 if graph.states else None)
    graph.predict(x, scale=1 / (divisor or 1.0))
