from dataclasses import dataclass

import gguf
import numpy as np
import pytest

from harness import Sketch, error, feed, rms_norm
from orlop.errors import UnsupportedError
from orlop.models.program import Cache, Output, Rope
from orlop.models.sparse import only_blocks, pick_blocks
from orlop.runtime import DryRun, Settings


@dataclass(frozen=True)
class Shape:
    heads: int
    cache: Cache
    index_heads: int
    index_dim: int
    block: int
    count: int
    kv_type: str = "f16"


PUBLISHED = Shape(24, Cache(2, 256, 256), 4, 128, block=4, count=512)
SHAPES = {
    "plain": Shape(12, Cache(2, 256, 256), 4, 128, block=4, count=21),
    "quantised": Shape(3, Cache(1, 64, 64), 3, 32, block=8, count=9, kv_type="q8_0"),
    "pairs": Shape(2, Cache(2, 32, 32), 1, 64, block=2, count=40),
}
FREQUENCIES = np.geomspace(1, 1e-4, 16).astype(np.float32)


def rotated(x, positions):
    angles = np.reshape(positions, (-1, 1, 1)) * FREQUENCIES.astype(float)
    turned = (x[..., :16] + 1j * x[..., 16:32]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., 32:]], axis=-1)


def stored(x, kv_type):
    quant = gguf.GGMLQuantizationType[kv_type.upper()]
    return gguf.dequantize(gguf.quantize(x.astype(np.float32), quant), quant).astype(float)


class Model:
    """An indexer and its attention. A result is the attention's, followed by the picks' bits."""

    def __init__(self, folder, shape, tokens=200):
        self.shape, cache, rng = shape, shape.cache, np.random.default_rng(0)
        sizes = [(heads, cache.k_dim) for heads in (shape.heads, cache.kv_heads, cache.kv_heads)]
        sizes += [(shape.index_heads, shape.index_dim), (1, shape.index_dim)]
        self.inputs = [rng.standard_normal((tokens, *size), np.float32) for size in sizes]
        rows = [x.reshape(tokens, -1) for x in self.inputs]
        self.widths = (shape.heads * cache.v_dim, shape.count + 1)
        self.sketch = sketch = Sketch(folder, np.hstack(rows), sum(self.widths))
        self.gains = [sketch.tensor(name, rng.normal(1, 0.3, shape.index_dim)) for name in "qk"]
        sketch.tensor("rope", FREQUENCIES)

        layer = sketch.layer
        rope = Rope(layer.floats("rope"), halves=True)
        q, k, v, index_q, index_k = sketch.x.split(*(x.shape[1] for x in rows))
        normed = layer.norm(index_q, "q"), layer.norm(index_k, "k")
        picks = pick_blocks(layer, *normed, rope, shape.block, shape.count)
        with only_blocks(layer, picks, shape.block):
            out = layer.attention(q, k, v, layer.cache(cache), rope)
        for x, y in zip((out, picks), sketch.y.split(*self.widths), strict=True):
            layer.map(x, into=Output(y))

    def start(self, backend, **settings):
        types = {"k_type": self.shape.kv_type, "v_type": self.shape.kv_type}
        return self.sketch.start(backend, **types | settings)

    def check(self, found, tokens):
        """`found` is for the last of `tokens`. Rounding may swap blocks of near-equal scores."""
        shape, block = self.shape, self.shape.block
        tokens, positions = np.array(tokens), np.arange(len(tokens))
        last = positions[-len(found) :]
        q, k, v, index_q, index_k = self.inputs
        index_q = rotated(rms_norm(index_q[tokens[last]], self.gains[0]), last)
        means = index_k[tokens[: len(tokens) // block * block]].reshape(-1, block, shape.index_dim)
        means = rms_norm(means.mean(axis=1, keepdims=True), self.gains[1])
        index_k = rotated(means, block * np.arange(len(means)))[:, 0]
        outputs, all_picks = np.hsplit(found, [self.widths[0]])
        expected = []
        for position, queries, picks in zip(last, index_q, all_picks.view(np.uint32), strict=True):
            whole = (position + 1) // block
            scores = np.maximum(queries @ index_k[:whole].T, 0).sum(axis=0)
            picks = picks[: min(whole, shape.count) + 1].astype(int)
            assert picks[-1] == whole
            assert (np.diff(picks) > 0).all()
            if whole > shape.count:
                assert scores[picks[:-1]].min() > np.delete(scores, picks[:-1]).max() - 0.05
            seen = (picks[:, None] * block + np.arange(block)).ravel()
            seen = seen[seen <= position]
            keys = stored(rotated(k[tokens[seen]], seen), shape.kv_type)
            heads = rotated(q[tokens[[position]]], position).reshape(len(k[0]), -1, k.shape[2])
            weights = np.exp(heads @ keys.transpose(1, 2, 0) / k.shape[2] ** 0.5)
            sums = weights @ stored(v[tokens[seen]], shape.kv_type).transpose(1, 0, 2)
            expected.append((sums / weights.sum(axis=2, keepdims=True)).ravel())
        assert error(outputs, np.array(expected)) < (0.005 if shape.kv_type == "f16" else 0.02)

    def run_together(self, backend, steps, **settings):
        """Each step gives a count for each sequence. Returns each one's tokens and results."""
        rng = np.random.default_rng(1)
        tokens = [rng.integers(200, size=n).tolist() for n in np.sum(steps, axis=0)]
        results = [[] for _ in tokens]
        room = {"context": 2048, "chunk": max(map(sum, steps)), "sequences": len(tokens)}
        with self.start(backend, **room | settings) as runtime:
            for step in steps:
                spans = [(s, tokens[s][len(results[s]) :][:n], n) for s, n in enumerate(step) if n]
                runtime.submit(spans)
                rows = iter(runtime.logits())
                for sequence, _, count in spans:
                    results[sequence] += [next(rows) for _ in range(count)]
        return tokens, [np.array(rows) for rows in results]


@pytest.mark.parametrize("name", SHAPES)
def test_prefill_and_decode(backend, tmp_path, name):
    model = Model(tmp_path, SHAPES[name])
    with model.start(backend) as runtime:
        # Steps end inside blocks and on either side of the budget. Decode enters a new page.
        model.check(feed(runtime, range(133), [1, 70, 2, 49]), range(133))


def test_sequences_share_steps(backend, tmp_path):
    model = Model(tmp_path, SHAPES["quantised"])
    steps = [(85, 1, 0, 94), (3, 1, 2, 1), (1, 1, 1, 1), (0, 10, 17, 1), (1, 0, 1, 1), (1, 1, 5, 1)]
    for tokens, found in zip(*model.run_together(backend, steps), strict=True):
        model.check(found, tokens)


def test_exact_bits_depend_on_the_sequence_alone(backend, tmp_path):
    model = Model(tmp_path, SHAPES["quantised"])
    (tokens,), (alone,) = model.run_together(backend, [(100,)], exact=True, context=100)
    model.check(alone, tokens)
    steps = [(1, 5), (62, 1), (1, 1), (22, 0), (2, 9), (9, 0), (1, 1), (1, 0), (1, 0)]
    (same_tokens, _), (together, _) = model.run_together(backend, steps, exact=True)
    assert same_tokens == tokens
    np.testing.assert_array_equal(*(x[:, : model.widths[0]] for x in (together, alone)))


def test_equal_scores_favour_earlier_blocks(backend, tmp_path):
    shape = SHAPES["pairs"]
    model = Model(tmp_path, shape)
    with model.start(backend) as runtime:
        found = feed(runtime, range(100), [98])
    # With one head, about half of all scores are zero.
    model.check(found, range(100))
    *_, q, k = model.inputs
    keys = rms_norm(k[:100].reshape(50, 2, -1).mean(axis=1, keepdims=True), model.gains[1])
    query = rotated(rms_norm(q[[99]], model.gains[0]), 99)[0, 0]
    scores = np.maximum(rotated(keys, 2 * np.arange(50))[:, 0] @ query, 0)
    assert np.count_nonzero(scores) < shape.count
    best = np.argsort(-scores, kind="stable")[: shape.count]
    assert found[-1, model.widths[0] : -1].view(np.uint32).tolist() == sorted(best)


def test_long_history(backend, tmp_path):
    """Enough blocks for several rounds of every loop, and a context that splits the scores."""
    if backend.simulated:
        pytest.skip("slow to simulate")
    on_gpu = backend.name.startswith("cuda")
    model, chunk = (
        Model(tmp_path, PUBLISHED if on_gpu else SHAPES["pairs"]),
        4096 if on_gpu else 500,
    )
    tokens = np.random.default_rng(1).integers(200, size=18 * chunk + 26).tolist()
    with model.start(backend, context=262144, chunk=chunk) as runtime:
        found = []
        for count in [chunk] * 18 + [20, 3, 1, 1, 1]:
            done = runtime.length(0)
            runtime.submit([(0, tokens[done : done + count], min(count, 20))])
            found.append(runtime.logits())
    model.check(np.concatenate(found)[-46:], tokens)


def test_costs_count_a_key_per_block_and_reads_up_to_the_budget(tmp_path):
    dry_run = DryRun(Model(tmp_path, PUBLISHED).sketch.program)
    cost, _ = dry_run.layer_costs(Settings(context=262144, k_type="q8_0", v_type="q8_0"))
    assert cost.kv_bytes == 262144 * (4 * 272 + 2 * 128 // 4)
    assert cost.window == 2048 + 4


def test_refuses_blocks_that_straddle_pages(backend, tmp_path):
    model = Model(tmp_path, Shape(2, Cache(2, 32, 32), 1, 64, block=3, count=4))
    with pytest.raises(UnsupportedError, match="blocks of 3 tokens"), model.start(backend):
        pass
