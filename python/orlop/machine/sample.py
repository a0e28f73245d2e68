"""Cuts a model down to programs that are quick to load, and that run the model's own kernels."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from ..models.program import Op, Operand, Output, Program, Projection, View
from ..runtime import LayerCost

FILLED = 0.6
"""Of its room. A smaller sample would be lost in a step's noise, or be found in a cache."""
MAX_EXPERT_LAYERS = 4
SMALL_WEIGHTS = 8 << 20


def dense_layers(program: Program, costs: Sequence[LayerCost], max_bytes: int) -> int:
    """How many first layers to time. Their mix of kinds is the nearest to the whole model's."""
    kinds = [
        (*(op["op"] for op in ops), bool(cost.window))
        for ops, cost in zip(program.layers, costs, strict=False)
    ]
    sizes = list(accumulate(cost.dense_bytes for cost in costs[:-1]))
    counts = [count for count, size in enumerate(sizes, 1) if size <= max_bytes]
    enough = [count for count in counts if sizes[count - 1] >= FILLED * max_bytes]
    whole = Counter(kinds)

    def mismatch(count: int) -> float:
        some = Counter(kinds[:count])
        return round(sum(abs(some[kind] / count - n / len(kinds)) for kind, n in whole.items()), 1)

    return min(enough or counts[-1:], key=mismatch, default=0)


def expert_layers(
    program: Program, costs: Sequence[LayerCost], max_bytes: int
) -> tuple[tuple[int, ...], int]:
    """Layers from all over the model, and how many experts of each there is room for."""
    routed = [index for index, cost in enumerate(costs) if cost.experts]
    if not routed:
        return (), 0
    expert_bytes = max(costs[index].expert_bytes for index in routed)
    room = max_bytes // expert_bytes
    experts = min(room, program.values[0] // 2, *(costs[index].experts for index in routed))
    if experts < max(costs[index].experts_used for index in routed):
        return (), 0
    count = min(room // experts, MAX_EXPERT_LAYERS, len(routed))
    return tuple(routed[(2 * n + 1) * len(routed) // (2 * count)] for n in range(count)), experts


def empty(program: Program, layers: int) -> Program:
    """What every step does besides its layers. Each other sample starts with the same.

    That is the table lookups of the first `layers`, and one small product. A stage with no weights
    would be cut into so many slabs that keeping track of them took longer than the step.
    The product reads the embedding and writes a value of its own, since leftovers in the residual
    could overflow, which costs each later product a second pass.
    """

    def distance(part: Projection) -> float:
        matrix = program.weights[part.weight]
        return abs(math.log(matrix.rows * matrix.columns / SMALL_WEIGHTS))

    lookups = [op for ops in program.layers[:layers] for op in ops if op["op"] == "lookup"]
    products = [op for ops in reversed(program.layers) for op in ops if op["op"] == "linear"]
    narrow = (op for op in products if op["input"].view.width <= program.values[0])
    part = min((part for op in narrow for part, _ in op["parts"]), key=distance)
    matrix = program.weights[part.weight]
    own = Output(View(len(program.values), 0, matrix.rows))
    product = {"op": "linear", "input": Operand(View(0, 0, matrix.columns)), "parts": [(part, own)]}
    start = replace(program, values=[*program.values, matrix.rows], layers=[[*lookups, product]])
    return replace(start, revisits=[], head=[], logits=0, encoder=None)


def with_head(program: Program, layers: int) -> Program:
    return replace(empty(program, layers), head=program.head, logits=program.logits)


def with_dense(program: Program, layers: int) -> Program:
    """The first layers, without their experts."""

    def without_experts(op: Op) -> list[Op]:
        if op["op"] != "experts":
            return [op]
        if op["out"].accumulate:
            return list(op["meanwhile"])
        # What reads the experts' sum must find numbers there, since a NaN can cost a second pass.
        width = op["out"].view.width
        copy = {"op": "map", "input": Operand(View(0, 0, width)), "group": width, "gate": None}
        return [*op["meanwhile"], copy | {"activation": "identity", "cap": 0.0, "out": op["out"]}]

    kept = [[new for op in ops for new in without_experts(op)] for ops in program.layers[:layers]]
    start = empty(program, layers)
    return replace(start, layers=[*start.layers, *kept])


def with_experts(program: Program, layers: int, routed: Sequence[int], experts: int) -> Program:
    """The first `experts` of each of the `routed` layers, and nothing else.

    Columns of a token's embedding stand for the router's scores. They are other columns each time,
    so a layer that is listed twice reads other experts.
    """
    start, width = empty(program, layers), program.values[0]
    weights, values, sample = list(start.weights), list(start.values), list(start.layers)
    for turn, index in enumerate(routed):
        op = next(op for op in program.layers[index] if op["op"] == "experts")
        for name in ("gate", "up", "down"):
            for weight in vars(op["block"][name]).values() if op["block"][name] else ():
                if weight is not None:
                    whole = program.weights[weight]
                    source = dict(whole.source)
                    if "floats" in source:
                        source["floats"] = source["floats"][: experts * whole.rows * whole.columns]
                    weights[weight] = replace(whole, experts=experts, source=source)
        values.append(op["out"].view.width)
        first = (width - experts) * (turn + 1) // len(routed) // 8 * 8
        own = {name: op[name] for name in ("op", "used", "scoring", "normalise", "block")} | {
            "input": Operand(View(0, 0, op["input"].view.width), op["input"].norm),
            "logits": View(0, first, experts),
            "meanwhile": [],
            "out": Output(View(len(values) - 1, 0, values[-1])),
        }
        sample.append([own])
    return replace(start, weights=weights, values=values, layers=sample)
