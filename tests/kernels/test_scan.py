"""Both recurrent operations, `delta_net` and `scan`."""

import numpy as np
import pytest

from harness import Sketch, error, feed
from orlop.errors import FileError, UnsupportedError
from orlop.models.program import Output
from orlop.models.recurrent import conv, recur


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def make(folder, op, tokens, heads, key_heads, key_dim, value_dim, *, convolved=False):
    """A sketch of the operation, and a function from tokens to their expected results."""
    rng = np.random.default_rng(0)
    keys, width = key_heads * key_dim, heads * value_dim
    widths = [keys, keys, width, heads, heads if op == "delta_net" else width]
    inputs = rng.normal(0, 1, (tokens, sum(widths)))
    inputs[tokens // 2, sum(widths[:3])] = 200  # a step that a plain softplus overflows on
    padding = -sum(widths) % 4
    padded = np.pad(inputs, ((0, 0), (0, padding)))
    sketch = Sketch(folder, padded, width, hyper={"ssm.state_size": key_dim})
    bias = sketch.tensor("ssm_dt.bias", rng.uniform(-4, -1, heads))
    rate = sketch.tensor("ssm_a", -rng.uniform(0.1, 2, heads))
    skip = sketch.tensor("ssm_d", rng.normal(0, 1, heads)) if op == "scan" else None
    if convolved:
        sketch.random("conv", (width, 4))

    layer = sketch.layer
    q, k, v, step, extra = sketch.x.split(*widths)
    if convolved:
        v = conv(layer, v, "conv", 4)
    if op == "scan":
        result = recur(layer, op, q, k, v, step, skip=layer.floats("ssm_d"), gate=extra)
    else:
        result = recur(layer, op, q, k, v, step, strength=extra, epsilon=1e-6)
    layer.map(result, into=Output(sketch.y))

    def expected():
        state = np.zeros((heads, key_dim, value_dim))
        for row in inputs:
            q, k, v, step, extra = np.split(row, np.cumsum(widths)[:-1])
            q, k, v = q.reshape(-1, key_dim), k.reshape(-1, key_dim), v.reshape(heads, -1)
            dt = np.logaddexp(0, step + bias)
            state *= np.exp(rate * dt)[:, None, None]
            if op == "scan":
                q, k = (np.repeat(x, heads // key_heads, axis=0) for x in (q, k))
                state += np.einsum("hk,hv,h->hkv", k, v, dt)
                read = np.einsum("hk,hkv->hv", q, state) + skip[:, None] * v
                yield read.ravel() * extra * sigmoid(extra)
            else:
                q, k = (np.tile(x, (heads // key_heads, 1)) for x in (q, k))
                q, k = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
                missing = v - np.einsum("hk,hkv->hv", k, state)
                state += np.einsum("hk,hv,h->hkv", k, missing, sigmoid(extra))
                yield np.einsum("hk,hkv->hv", q, state).ravel() / np.sqrt(key_dim)

    return sketch, lambda: np.array(list(expected()))


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("delta_net", (4, 2, 128, 128)),
        ("delta_net", (3, 1, 160, 8)),
        ("scan", (4, 2, 128, 80)),
        ("scan", (3, 1, 256, 64)),
    ],
)
def test_any_steps_give_the_same_bits(backend, tmp_path, op, shape):
    sketch, expected = make(tmp_path, op, 58, *shape)
    found = sketch.run(backend, [1, 35, 1, 2, 16])
    assert error(found, expected()) < 2e-5
    assert np.array_equal(found, sketch.run(backend, exact=True))


@pytest.mark.parametrize(
    ("op", "shape"), [("delta_net", (48, 16, 128, 128)), ("scan", (64, 8, 128, 64))]
)
def test_published_sizes(backend, tmp_path, op, shape):
    if backend.simulated:
        pytest.skip("too slow to simulate")
    sketch, expected = make(tmp_path, op, 70, *shape)
    assert error(sketch.run(backend, [67]), expected()) < 2e-5


@pytest.mark.parametrize("op", ["delta_net", "scan"])
def test_sequences_keep_their_own_state(backend, tmp_path, op):
    """More sequences than one launch takes, in shuffled order, on the state of earlier ones."""
    count, rng = 18, np.random.default_rng(1)
    sketch, _ = make(tmp_path, op, 9, 2, 1, 128, 8, convolved=True)
    prompts = [rng.integers(9, size=3 + index % 3).tolist() for index in range(count)]
    with sketch.start(backend, context=64 * count, chunk=128, sequences=count) as runtime:
        alone = []
        for index, prompt in enumerate(prompts):
            alone.append(feed(runtime, prompt, [len(prompt)], index))
            runtime.truncate(index, 0)

        order = rng.permutation(count).tolist()
        runtime.submit([(i, prompts[-1 - i][:-1], 1) for i in order])
        assert np.array_equal(runtime.logits(), [alone[-1 - i][-2] for i in order])
        runtime.submit([(i, prompts[-1 - i][-1:], 1) for i in order[:3]])
        assert np.array_equal(runtime.logits(), [alone[-1 - i][-1] for i in order[:3]])


@pytest.mark.parametrize(
    ("shape", "failure"),
    [
        ((2, 1, 48, 8), UnsupportedError),
        ((2, 1, 32, 12), UnsupportedError),
        ((3, 2, 32, 8), FileError),
    ],
)
def test_odd_sizes_are_refused(backend, tmp_path, shape, failure):
    sketch, _ = make(tmp_path, "scan", 2, *shape)
    with pytest.raises(failure, match="recurrent"):
        sketch.run(backend)
