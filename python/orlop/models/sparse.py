"""Attention that reads only the blocks of tokens that an indexer picks."""

from collections.abc import Iterator
from contextlib import contextmanager

from .layer import Input, Layer, operand
from .program import Cache, Rope, View


def pick_blocks(
    layer: Layer, q: Input, k: Input, rope: Rope | None, block: int, count: int
) -> View:
    """The `count` whole blocks of `block` tokens whose mean `k` best suits the heads of `q`."""
    dim, picks = operand(k).view.width, layer.graph.value(count + 1)
    layer.emit(
        "indexer",
        q=operand(q),
        k=operand(k),
        rope=rope,
        cache=layer.cache(Cache(1, dim, 0, block=block)),
        state=layer.state((block - 1) * dim),
        picks=picks,
    )
    return picks


@contextmanager
def only_blocks(layer: Layer, picks: View, block: int) -> Iterator[None]:
    """Attention written here sees the picked blocks, and the tokens after the last whole one."""
    start = len(layer.ops)
    yield
    for op in layer.ops[start:]:
        if op["op"] == "attention":
            op["picks"] = (picks, block)
