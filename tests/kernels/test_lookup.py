import numpy as np
import pytest

from harness import Sketch, feed
from orlop.errors import FileError
from orlop.models.lookup import NGramHead, NGrams, lookup
from orlop.models.program import Output
from orlop.runtime import Cpu, DryRun, Settings, Stage

TABLE = "blk.0.table.weight"
BOUNDARY = 3
HEADS = [NGramHead(2, 0, 101), NGramHead(2, 101, 103), NGramHead(3, 204, 107)]
NGRAMS = NGrams([23703573157769, 2**63 + 12345, 8052911324071], BOUNDARY, HEADS)


def sketch_of(folder, width, shape, type_name="F32", **options):
    sketch = Sketch(folder, np.zeros((20, 4)), width)
    table = sketch.random("table", shape, type_name)
    sketch.layer.map(lookup(sketch.layer, TABLE, **options), into=Output(sketch.y))
    return sketch, table


def hashed(table, tokens):
    rows = []
    for position, token in enumerate(tokens):
        before = [BOUNDARY, BOUNDARY, *tokens][position : position + 2]
        ngram = [token, before[1], BOUNDARY if before[1] == BOUNDARY else before[0]]
        a, b, c = (t * m % 2**64 for t, m in zip(ngram, NGRAMS.multipliers, strict=True))
        rows.append([h.first_row + (a ^ b ^ c * (h.tokens == 3)) % h.rows for h in HEADS])
    return table[rows].reshape(len(tokens), -1)


@pytest.mark.parametrize(
    ("type_name", "columns"),
    [("F16", range(512)), ("Q6_K", range(200, 300)), ("Q8_0", range(64, 96))],
)
def test_rows_by_token(backend, tmp_path, type_name, columns):
    sketch, table = sketch_of(
        tmp_path, len(columns), (20, 512), type_name, columns=columns, scale=3.0
    )
    np.testing.assert_allclose(sketch.run(backend, [7, 10]), 3 * table[:, columns], rtol=1e-5)


def test_ngrams_follow_each_sequence(backend, tmp_path):
    sketch, table = sketch_of(tmp_path, 3 * 32, (311, 32), "Q5_0", ngrams=NGRAMS)
    first, second = [5, 9, BOUNDARY, 7, 8, 19, 1, 2], [4, BOUNDARY, BOUNDARY, 6]
    with sketch.start(backend, sequences=2) as runtime:
        runtime.submit([(0, first[:6], 6), (1, second[:3], 3)])
        found = runtime.logits()
        runtime.submit([(1, second[3:], 1), (0, [11], 1)])
        decoded = runtime.logits()[:1]
        assert runtime.truncate(0, 6) == 6
        again = feed(runtime, first[6:], [])
    np.testing.assert_allclose(np.vstack([found[:6], again]), hashed(table, first), rtol=1e-5)
    np.testing.assert_allclose(np.vstack([found[6:], decoded]), hashed(table, second), rtol=1e-5)


def test_in_a_later_stage(backend, tmp_path):
    sketch, table = sketch_of(tmp_path, 3 * 32, (311, 32), ngrams=NGRAMS)
    stages = Stage(Cpu(), (0, 0)), Stage(backend.card, (0, 1))
    with backend.start(
        sketch.program, Settings(context=20, chunk=8, threads=2), *stages
    ) as runtime:
        found = feed(runtime, range(12), [8])
    np.testing.assert_allclose(found, hashed(table, list(range(12))), rtol=1e-5)


def test_only_the_staged_rows_are_counted(tmp_path):
    def sizes(rows, chunk):
        sketch, _ = sketch_of(tmp_path, 3 * 32, (rows, 32), ngrams=NGRAMS)
        settings = Settings(context=4096, chunk=chunk, threads=1)
        return DryRun(sketch.program).sizes(settings, Stage(Cpu(), (0, 1)))

    assert sizes(311, 1024) == sizes(20000, 1024)
    residual_bytes, row_bytes = 4 * (4 + 96), 4 * 96
    grown = sizes(311, 2048).staging_bytes - sizes(311, 1024).staging_bytes
    assert grown >= 1024 * (residual_bytes + row_bytes)


@pytest.mark.parametrize(("width", "rows", "ngrams"), [(32, 19, None), (96, 310, NGRAMS)])
def test_refuses_a_short_table(backend, tmp_path, width, rows, ngrams):
    sketch, _ = sketch_of(tmp_path, width, (rows, 32), ngrams=ngrams)
    with pytest.raises(FileError, match="too small"):
        sketch.run(backend)
