"""What the blocks of each type stand for: by the gguf package, or here for the types it lacks."""

import gguf
import numpy as np

from orlop.files.tensor_types import TENSOR_TYPES

BLOCK_SIZES = {name: (values, size) for name, values, size in TENSOR_TYPES.values()}
# These have a half and then a stream of fields, lowest bit first, each of which picks a level.
LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2), "PQ2_0": (-1, 0, 1, 2)}


def dequantize(blocks, type_name):
    """`blocks` has the bytes of one block in each row."""
    if type_name == "PTQ1_0":  # planes of bytes, each a fraction with digits in base 3
        planes = ((blocks[:, :16], 5), (blocks[:, 16:24], 5), (blocks[:, 24:26], 4))
        digits = [
            plane.astype(int) * 3**n // 256 % 3 for plane, top in planes for n in range(1, top + 1)
        ]
        return np.float32(np.hstack(digits) - 1) * blocks[:, 26:].copy().view("<f2")
    if type_name not in LEVELS:
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    bits = bits.reshape(len(blocks), BLOCK_SIZES[type_name][0], -1)
    fields = np.packbits(bits, axis=2, bitorder="little")[:, :, 0]
    return np.float32(LEVELS[type_name])[fields] * blocks[:, :2].copy().view("<f2")
