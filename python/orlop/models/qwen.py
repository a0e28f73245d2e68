"""Qwen2, Qwen3 and Qwen3's expert models.

Their biases and head norms are found in the file, so only the rotation differs from Llama.
"""

from . import llama
from .graph import Graph


def build(graph: Graph) -> None:
    llama.build(graph, halves=True)
