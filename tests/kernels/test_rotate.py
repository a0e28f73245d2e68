import numpy as np
import pytest

from harness import Sketch, error, rms_norm


def sylvester(size):
    bits = np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return np.where(bits % 2, -1, 1) / np.sqrt(size)


@pytest.mark.parametrize(("size", "groups"), [(32, 1), (1024, 4)])
def test_a_normed_input_is_regrouped_flipped_and_mixed(backend, tmp_path, size, groups):
    width, rng = 3 * size, np.random.default_rng(1)
    x = rng.normal(0, 3, (4, width))
    sketch = Sketch(tmp_path, x, width)
    weight = sketch.random("norm", (width,))
    signs = sketch.tensor("signs", rng.choice([-1, 1], width))
    layer = sketch.layer
    fields = {"size": size, "signs": layer.floats("signs"), "head_dim": 16, "groups": groups}
    layer.emit("rotate", input=layer.norm(sketch.x, "norm"), out=sketch.y, **fields)
    regrouped = rms_norm(x, weight).reshape(4, -1, groups, 16).swapaxes(1, 2).reshape(4, width)
    expected = (regrouped * signs).reshape(4, 3, size) @ sylvester(size)
    assert error(sketch.run(backend, [3]), expected.reshape(4, width)) < 1e-5
