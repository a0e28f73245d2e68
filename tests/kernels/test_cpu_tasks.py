"""The CPU's share of a decode step, and the kernels that hand it over and take it back."""

import numpy as np
import pytest

from harness import Sketch, error, feed, rms_norm
from kernels.test_attention import LATENT, PLAIN, QUANTISED, Model, Shape
from orlop.models.program import Cache, Output
from orlop.runtime import Settings, Stage

SHAPES = {
    "plain": PLAIN,
    "quantised": QUANTISED,
    "latent": LATENT,
    "sinks": Shape(6, Cache(2, 64, 64), norms=False, sinks=True),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_cpu_attends_to_the_oldest_pages(backend, tmp_path, name):
    if backend.simulated and name != "plain":
        pytest.skip("slow to simulate")
    model = Model(tmp_path, SHAPES[name], 260)
    # Half of each history goes to the CPU: two pages, none, and one.
    lengths = [256, 5, 130]
    settings = Settings(context=512, chunk=128, sequences=3, threads=2, cpu_gbs=1, **model.types)
    stage = Stage(backend.card, (0, 1), host_kv_layers=(0,), link_gbs=1)
    with backend.start(model.sketch.program, settings, stage) as runtime:
        for sequence, length in enumerate(lengths):
            for start in range(0, length, 128):
                runtime.submit([(sequence, range(start, min(start + 128, length)), 0)])
        runtime.submit([(sequence, [length], 1) for sequence, length in enumerate(lengths)])
        for row, length in zip(runtime.logits(), lengths, strict=True):
            model.check(row[None], range(length + 1), last=1)
        stats = runtime.stats()
    assert stats["cpu_bytes"] == stats["link_bytes"] == stats["host_kv_bytes"][0] / 2


@pytest.mark.parametrize("cpu_gbs", [1e-9, 1e9], ids=["link", "cpu"])
def test_products_take_either_road(backend, tmp_path, cpu_gbs):
    inputs = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    sketch = Sketch(tmp_path, inputs, 72, initial=1.0)
    norm = sketch.tensor("norm", sketch.rng.uniform(0.5, 1.5, 256))
    shapes = {"a": (4104, 256), "b": (40, 256), "c": (72, 4104), "d": (72, 40)}
    a, b, c, d = (sketch.random(name, shape, "F16") for name, shape in shapes.items())
    bias = sketch.tensor("b.bias", sketch.rng.normal(0, 1, 40))
    layer = sketch.layer
    for x, name in zip(layer.linears(layer.norm(sketch.x, "norm"), "a", "b"), "cd", strict=True):
        layer.linear(x, name, into=Output(sketch.y, scale=0.5, accumulate=True))
    x = rms_norm(inputs, norm)
    expected = 1 + (x @ a.T @ c.T + (x @ b.T + bias) @ d.T) / 2

    settings = Settings(context=8, chunk=4, sequences=2, threads=2, cpu_gbs=cpu_gbs)
    stage = Stage(backend.card, (0, 1), host_layers=(0,), cache_limit_slabs=0)
    with backend.start(sketch.program, settings, stage) as runtime:
        first = feed(runtime, range(6), [4])
        runtime.submit([(1, [6], 1), (0, [7], 1)])
        assert error(np.vstack([first, runtime.logits()]), expected) < 0.02
        stats = runtime.stats()
    assert (stats["cpu_bytes"] > 0, stats["link_bytes"] > 0) == (cpu_gbs > 1, cpu_gbs < 1)
