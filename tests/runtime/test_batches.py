"""What a batch can say besides its tokens: rotary positions, and rows of embeddings."""

import gguf
import numpy as np
import pytest

from harness import error
from orlop.errors import UsageError
from orlop.runtime import Settings
from planner.samples import DENSE, program, tiny

SETTINGS = Settings(context=64, chunk=4)


def last_logits(runtime, starts):
    """After a prompt and two single tokens, whose rotary positions begin at `starts`."""
    runtime.truncate(0, 0)
    for tokens, start in zip([[1, 2, 3, 4], [5], [6]], starts, strict=True):
        runtime.submit([(0, tokens, 1)], rotary_positions=[start])
    return runtime.logits()


def test_only_the_distances_between_rotary_positions_matter(backend):
    with backend.start(program(DENSE), SETTINGS) as runtime:
        plain, shifted, apart = (
            last_logits(runtime, starts) for starts in [(0, 4, 5), (900, 904, 905), (0, 40, 41)]
        )
        assert runtime.length(0) == 6
    assert error(shifted, plain) < 0.03
    assert error(apart, plain) > 3 * error(shifted, plain)


def test_rows_of_embeddings_stand_for_tokens(backend):
    table = next(t for t in gguf.GGUFReader(tiny(DENSE)).tensors if t.name == "token_embd.weight")
    rows = gguf.dequantize(table.data[[7, 8, 9]], table.tensor_type)
    with backend.start(program(DENSE), SETTINGS) as runtime:
        runtime.submit([(0, [7, 8, 9], 3)])
        expected = runtime.logits()
        runtime.truncate(0, 0)
        with pytest.raises(UsageError, match="a row for each token"):
            runtime.submit([(0, [0, 0], 2)], embeddings=rows)
        runtime.submit([(0, [0, 0, 0], 3)], embeddings=rows)
        np.testing.assert_array_equal(runtime.logits(), expected)
