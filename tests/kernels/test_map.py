import numpy as np
import pytest

from harness import Sketch, error, rms_norm
from orlop.models.layer import onto
from orlop.models.program import Output


@pytest.mark.parametrize(("group", "weights"), [(2560, 2560), (128, 128), (128, 2560)])
def test_norm_of_each_group(backend, tmp_path, group, weights):
    x = np.random.default_rng(0).normal(0, 3, (5, 2560))
    sketch = Sketch(tmp_path, x, 2560, initial=1.0)
    weight = np.resize(sketch.random("norm", (weights,), "F16"), 2560)
    sketch.layer.map(sketch.layer.norm(sketch.x, "norm"), group=group, into=onto(sketch.y, 0.5))
    expected = 1 + 0.5 * rms_norm(x.reshape(5, -1, group)).reshape(5, -1) * weight
    assert error(sketch.run(backend, [3]), expected) < 1e-5


@pytest.mark.parametrize("gates", [1, 4, 1100])
def test_gate_and_cap(backend, tmp_path, gates):
    inputs = np.random.default_rng(0).normal(0, 3, (3, 1100 + gates))
    sketch = Sketch(tmp_path, inputs, 1100)
    x, gate = sketch.x.split(1100, gates)
    sketch.layer.map(x, gate=gate, activation="sigmoid", cap=2.0, into=Output(sketch.y))
    gated = inputs[:, :1100] / (1 + np.exp(-np.repeat(inputs[:, 1100:], 1100 // gates, axis=1)))
    assert error(sketch.run(backend), 2 * np.tanh(gated / 2)) < 1e-5
