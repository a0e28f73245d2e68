import numpy as np
import pytest

from harness import Sketch, error, rms_norm
from orlop.models.streams import Streams

COUNT, RANK = 4, 64


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


class Model:
    """`y` is the streams. The inputs are as wide as one of them."""

    def __init__(self, folder, width, tokens):
        rng = np.random.default_rng(0)
        self.width, self.wide = width, COUNT * width
        self.inputs = rng.normal(0, 1, (tokens, width))
        self.x = rng.normal(0, 1, (tokens, COUNT, width)) * [[0.5], [1], [2], [8]]
        hyper = {"hyper_connection.low_rank": RANK}
        initial = self.x.reshape(tokens, -1)
        self.sketch = Sketch(folder, self.inputs, self.wide, initial=initial, hyper=hyper)

    def norm(self, name):
        weights = self.sketch.tensor(name, self.sketch.rng.normal(1, 0.3, self.wide))
        return weights.reshape(COUNT, -1)

    def streams(self):
        layer = self.sketch.layer
        layer.graph.width = self.width
        return Streams(layer, self.sketch.y)

    def mixer(self, name, merged):
        """Adds the tensors, and returns the reference: streams to (input, shares)."""
        sketch, gains = self.sketch, self.norm(f"{name}_norm")
        both = sketch.rng.normal(0, COUNT * self.wide**-0.5, (RANK + COUNT, self.wide))
        if merged:
            both = sketch.tensor(f"{name}_down_inject", both)
        else:
            both[:RANK] = sketch.tensor(f"{name}_down", both[:RANK])
            both[RANK:] = sketch.tensor(f"{name}_inject", both[RANK:], "Q8_0")
        up = sketch.tensor(f"{name}_up", sketch.rng.normal(0, 0.3, (self.wide, RANK)))

        def read(x):
            normed = rms_norm(x, gains)
            low, shares = np.hsplit(normed.reshape(len(x), -1) @ both.T / COUNT, [RANK])
            gates = sigmoid(silu(low) @ up.T).reshape(x.shape)
            return np.mean(normed * gates, axis=1), 2 * sigmoid(shares)

        return read


@pytest.mark.parametrize(("width", "merged"), [(72, False), (72, True), (4104, True)])
def test_two_blocks_read_and_write(backend, tmp_path, width, merged):
    if backend.simulated and width > 72:
        pytest.skip("slow to simulate")
    model = Model(tmp_path, width, 7)
    mixers = [model.mixer(name, merged) for name in "ab"]
    streams = model.streams()
    streams.write(streams.write_and_read(streams.read("a"), "b"))
    x = model.x
    for read in mixers:
        result, shares = read(x)
        x = x + shares[:, :, None] * result[:, None]
    added = model.sketch.run(backend, [5]) - model.x.reshape(7, -1)
    assert error(added, (x - model.x).reshape(7, -1)) < 2e-3


@pytest.mark.parametrize("width", [72, 4104])
def test_gated_embedding(backend, tmp_path, width):
    if width > 72 and backend.simulated:
        pytest.skip("slow to simulate")
    model, taps, dilation = Model(tmp_path, width, 16), 4, 3
    sketch, embedding = model.sketch, model.inputs[:, :64]
    key, value = sketch.random("e_key", (model.wide, 64)), sketch.random("e_value", (width, 64))
    query_gains, key_gains, gains = (model.norm(f"e_norm_{n}") for n in ("query", "key", "conv"))
    weights = sketch.tensor("e_conv1d", sketch.rng.normal(0, 0.5, (model.wide, taps)))
    model.streams().add_gated(sketch.x.split(64)[0], "e", taps, dilation)

    keys = rms_norm((embedding @ key.T).reshape(model.x.shape), key_gains)
    scores = np.sum(keys * rms_norm(model.x, query_gains), axis=2, keepdims=True) / width**0.5
    gated = sigmoid(np.sign(scores) * abs(scores) ** 0.5) * (embedding @ value.T)[:, None]
    padded = np.pad(rms_norm(gated, gains).reshape(16, -1), [((taps - 1) * dilation, 0), (0, 0)])
    sums = sum(padded[tap * dilation :][:16] * weights[:, tap] for tap in range(taps))
    added = sketch.run(backend, [2, 11]) - model.x.reshape(16, -1)
    assert error(added, gated.reshape(16, -1) + silu(sums)) < 5e-3
