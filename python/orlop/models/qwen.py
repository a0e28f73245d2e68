"""Qwen2, Qwen3, Qwen3's expert models, and the text models of Qwen3-VL.

Their biases and head norms are found in the file, so only the rotation differs from Llama. Qwen3-VL
rotates by three positions, which are the same for text.
"""

from . import llama
from .graph import Graph


def build(graph: Graph) -> None:
    llama.build(graph, halves=True)
