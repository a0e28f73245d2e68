"""Turns a model file's header into a Program. Each architecture is one short file."""

from collections.abc import Callable

from ..errors import UnsupportedError
from ..files import ModelFile
from . import granite, llama, qwen
from .graph import Graph
from .program import Program

ARCHITECTURES: dict[str, Callable[[Graph], None]] = {
    "granite": granite.build,
    "granitemoe": granite.build,
    "llama": llama.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
}


def build(file: ModelFile) -> Program:
    describe = ARCHITECTURES.get(file.architecture)
    if describe is None:
        raise UnsupportedError(
            f"{file.paths[0]} has the architecture {file.architecture!r}, which orlop cannot run; "
            f"use a model of one of these: {', '.join(sorted(ARCHITECTURES))}"
        )
    graph = Graph(file)
    describe(graph)
    return graph.program()


__all__ = ["ARCHITECTURES", "Program", "build"]
