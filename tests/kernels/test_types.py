import gguf
import numpy as np
import pytest

from orlop import _core
from orlop.runtime.tables import share_tables


@pytest.mark.parametrize("name", _core.weight_types())
def test_any_bits_dequantise_exactly_as_in_the_gguf_package(name):
    quant = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(0, 256, (4096, gguf.GGML_QUANT_SIZES[quant][1]))
    blocks = blocks.astype(np.uint8)
    share_tables([name])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, quant).ravel()
    assert np.array_equal(_core.dequantize(name, blocks.tobytes()), expected, equal_nan=True)
