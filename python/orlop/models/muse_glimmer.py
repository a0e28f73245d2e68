"""Muse Glimmer: gated attention, rotated only in windowed layers, and a norm after each block."""

from .blocks import attend, attention_inputs, head_dim, window
from .graph import Graph
from .layer import onto
from .program import Output
from .rope import rope

POST_NORM_EPSILON = 1e-8


def build(graph: Graph) -> None:
    hyper = graph.hyper
    x = graph.embed()
    suffix = "_swa" if "rope.freq_base_swa" in hyper else ""
    for layer in graph.layers():
        if layer.index == 0:
            layer.map(layer.norm(x, None), into=Output(x))
        size, rotation = window(layer, period=4), None
        if size:
            rotation = rope(layer, head_dim(layer), halves=False, suffix=suffix, scaled=False)
        q, k, v, gate = attention_inputs(layer, layer.norm(x, "attn_norm"), gated=True)
        normed = layer.norm(q, "attn_q_norm"), layer.norm(k, "attn_k_norm")
        mixed = attend(layer, *normed, v, rotation, window=size)
        layer.map(mixed, gate=gate, activation="sigmoid", into=Output(mixed))
        result = layer.linear(mixed, "attn_output")
        layer.map(layer.norm(result, "post_attention_norm", POST_NORM_EPSILON), into=onto(x))
        result = layer.feed_forward(layer.norm(x, "ffn_norm"))
        layer.map(layer.norm(result, "post_ffw_norm", POST_NORM_EPSILON), into=onto(x))
    cap = hyper.number("final_logit_softcapping", 30.0)
    graph.predict(x, scale=hyper.number("logit_scale") or 1.0, cap=cap)
