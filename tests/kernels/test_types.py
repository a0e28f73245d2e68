import numpy as np
import pytest

from block_types import BLOCK_SIZES, dequantize
from orlop import _core
from orlop.runtime.tables import share_tables


@pytest.mark.parametrize("name", _core.weight_types())
def test_any_bits_dequantise_exactly_as_in_the_gguf_package(name):
    blocks = np.random.default_rng(0).integers(0, 256, (4096, BLOCK_SIZES[name][1]))
    blocks = blocks.astype(np.uint8)
    share_tables([name])
    with np.errstate(all="ignore"):
        expected = dequantize(blocks, name).ravel()
    assert np.array_equal(_core.dequantize(name, blocks.tobytes()), expected, equal_nan=True)
