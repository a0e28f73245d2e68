import numpy as np
import pytest

from harness import Sketch, error
from orlop.errors import UnsupportedError
from orlop.models.layer import onto
from orlop.models.program import Output
from orlop.models.recurrent import conv, unzip


@pytest.mark.parametrize(("taps", "dilation", "biased"), [(4, 1, True), (4, 3, False)])
def test_history_is_carried_between_steps(backend, tmp_path, taps, dilation, biased):
    x = np.random.default_rng(0).normal(0, 5, (60, 301))
    sketch = Sketch(tmp_path, x, 301, initial=1.0)
    weight = sketch.random("conv", (301, taps), "F16")
    bias = sketch.random("conv.bias", (301,)) if biased else 0
    conv(sketch.layer, sketch.x, "conv", taps, dilation=dilation, into=onto(sketch.y, 0.5))
    padded = np.pad(x, (((taps - 1) * dilation, 0), (0, 0)))
    sums = bias + sum(weight[:, i] * padded[i * dilation :][:60] for i in range(taps))

    found = sketch.run(backend, [2, 1, 35, 2, 16])
    assert error(found, 1 + 0.5 * sums / (1 + np.exp(-sums))) < 1e-5
    assert np.array_equal(found, sketch.run(backend, exact=True))


def test_a_long_history_is_refused(backend, tmp_path):
    sketch = Sketch(tmp_path, np.ones((2, 8)), 8)
    sketch.random("conv", (8, 18))
    conv(sketch.layer, sketch.x, "conv", 18, into=Output(sketch.y))
    with pytest.raises(UnsupportedError, match="17 earlier tokens"):
        sketch.run(backend)


@pytest.mark.parametrize("run", [5, 300])
def test_unzip(backend, tmp_path, run):
    x = np.random.default_rng(0).normal(0, 1, (4, 3, 2, run)).astype(np.float32)
    sketch = Sketch(tmp_path, x.reshape(4, -1), 6 * run)
    halves = unzip(sketch.layer, sketch.x, run).split(*[sketch.x.width // 2] * 2)
    for half, out in zip(halves, sketch.y.split(3 * run, 3 * run), strict=True):
        sketch.layer.map(half, into=Output(out))
    assert np.array_equal(sketch.run(backend, [3]), x.swapaxes(1, 2).reshape(4, -1))
