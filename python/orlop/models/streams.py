"""A residual of several streams side by side, which blocks read and write through learnt gates."""

from dataclasses import replace

from .layer import Layer, onto
from .program import Operand, Output, Projection, View
from .recurrent import conv


class Streams:
    """One layer's use of the residual `x`. A *mixer* is the tensors that share a name's start."""

    def __init__(self, layer: Layer, x: View) -> None:
        self._layer, self._x = layer, x
        self._width = layer.graph.width
        self._count = x.width // self._width
        # These are wide, so every mixer of the layer uses the same.
        self._normed, self._gates = layer.graph.value(x.width), layer.graph.value(x.width)
        self._shares = layer.graph.value(self._count)
        # All that reads the normalised streams would divide by their number.
        self._scale = 1 / self._count

    def read(self, mixer: str, *, writes: bool = True) -> View:
        """A block's input. If it `writes`, also works out each stream's share of its result."""
        normed = self._layer.norm(self._x, f"{mixer}_norm")
        self._layer.map(normed, group=self._width, into=Output(self._normed, self._scale))
        return self._mix(mixer, writes)

    def write(self, result: View) -> None:
        self._write(result, None)

    def write_and_read(self, result: View, mixer: str) -> View:
        """`write` and then `read`, with one kernel fewer."""
        self._write(result, mixer)
        return self._mix(mixer, writes=True)

    def _write(self, result: View, mixer: str | None) -> None:
        self._layer.emit(
            "write_streams",
            streams=self._layer.norm(self._x, f"{mixer}_norm") if mixer else Operand(self._x),
            input=result,
            shares=self._shares,
            normed=self._normed,
            scale=self._scale,
        )

    def _mix(self, mixer: str, writes: bool) -> View:
        layer, tensors, wide = self._layer, self._layer.graph.tensors, self._x.width
        rank, share_weights = layer.hyper.count("hyper_connection.low_rank"), None
        if layer.has(merged := f"{mixer}_down_inject"):
            down, share_weights = tensors.head_rows(
                layer.name(merged), 1, [rank, self._count], wide
            )
        else:
            down = tensors.matrix(layer.name(f"{mixer}_down"), rank, wide)
            if writes:
                share_weights = tensors.matrix(layer.name(f"{mixer}_inject"), self._count, wide)
        if share_weights is not None:
            # So few rows would not pay for a matrix kernel's launch.
            tensors.weights[share_weights] = replace(tensors.weights[share_weights], as_floats=True)
        block = {
            "up": Projection(down),
            "activation": "silu",
            "down": layer.projection(f"{mixer}_up", wide, rank),
        }
        gates, out = self._gates, layer.graph.value(self._width)
        layer.emit("feed_forward", input=Operand(self._normed), block=block, out=Output(gates))
        shares = None if share_weights is None else (share_weights, self._shares)
        layer.emit("read_streams", normed=self._normed, gates=gates, shares=shares, out=out)
        return out

    def add_gated(self, embedding: View, mixer: str, taps: int, dilation: int) -> None:
        """Add an embedding to each stream as far as the two agree, and a convolution of that."""
        layer = self._layer
        keys = layer.linear(embedding, f"{mixer}_key", Output(self._gates))
        layer.emit(
            "gate_streams",
            streams=layer.norm(self._x, f"{mixer}_norm_query"),
            keys=layer.norm(keys, f"{mixer}_norm_key"),
            value=layer.linear(embedding, f"{mixer}_value", layer.output(None, self._width)),
            added=layer.norm(self._normed, f"{mixer}_norm_conv"),
        )
        conv(layer, self._normed, f"{mixer}_conv1d", taps, dilation=dilation, into=onto(self._x))
