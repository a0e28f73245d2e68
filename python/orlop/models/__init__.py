"""Turns a model file's header into a Program. Each architecture is one short file."""

from collections.abc import Callable

from ..errors import UnsupportedError
from ..files import ModelFile
from . import (
    deepseek2,
    falcon_h1,
    gemma4,
    glm4moe,
    gpt_oss,
    granite,
    llama,
    nemotron_h,
    qwen,
    qwen4exp,
    qwen35,
)
from .graph import Graph
from .program import Program

ARCHITECTURES: dict[str, Callable[[Graph], None]] = {
    "deepseek2": deepseek2.build,
    "falcon-h1": falcon_h1.build,
    "gemma4": gemma4.build,
    "glm4moe": glm4moe.build,
    "gpt-oss": gpt_oss.build,
    "granite": granite.build,
    "granitemoe": granite.build,
    "llama": llama.build,
    "nemotron_h": nemotron_h.build,
    "nemotron_h_moe": nemotron_h.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "qwen4exp": qwen4exp.build,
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
