"""Whole models in the published type mixes, against copies whose weights are plain floats."""

import math
from dataclasses import replace

import numpy as np
import pytest

from block_types import BLOCK_SIZES, dequantize
from harness import feed
from orlop import models
from orlop.errors import FileError, UnsupportedError
from orlop.files import TensorInfo, open_model
from orlop.runtime import Settings, Stage
from synth_gguf.models import PRESETS, shrink
from synth_gguf.write import write_model, write_mtp, write_tiny

FLASH_NEXT = "qwen3.8-flash-next"


def tiny(folder, preset, mix, nextn=False):
    model = replace(shrink(PRESETS[preset]), mix=mix, nextn=nextn)
    write_model(folder / "model.gguf", preset, model, skewed=False, seed=0, hollow=False)
    return open_model(folder / "model.gguf")


def stored(file, name):
    tensor = file.tensors[name]
    return np.fromfile(file.paths[0], np.uint8, tensor.nbytes, offset=tensor.offset)


def as_floats(file):
    """The same model in F32, with the scale of each NVFP4 matrix multiplied in."""
    path, tensors = file.paths[0].with_name("floats.bin"), {}
    scaled = {name for name, tensor in file.tensors.items() if tensor.type == "NVFP4"}
    with path.open("wb") as out:
        for name, tensor in file.tensors.items():
            stem, _, ending = name.rpartition(".")
            if ending.endswith("scale") and f"{stem}.weight" in scaled:
                continue
            blocks = stored(file, name).reshape(-1, BLOCK_SIZES[tensor.type][1])
            values = dequantize(blocks, tensor.type).reshape(math.prod(tensor.shape[:-2]), -1)
            if name in scaled:
                values = values * file.read(f"{stem}.scale")[:, None]
            tensors[name] = TensorInfo(name, "F32", tensor.shape, 0, out.tell(), values.nbytes)
            out.write(values.tobytes() + bytes(-values.nbytes % 32))
    return replace(file, paths=[path], tensors=tensors)


def logits(backend, file, cached=False):
    program = models.build(file)
    layers = tuple(range(len(program.layers)))
    stages = [Stage(backend.card, (0, len(layers)), cached_layers=layers)] if cached else []
    with backend.start(program, Settings(context=64, chunk=24, threads=2), *stages) as runtime:
        return feed(runtime, range(300, 332), [24, 3])


@pytest.mark.parametrize(
    ("preset", "mix", "cached", "types"),
    [
        (FLASH_NEXT, "IQ2_M", True, {"IQ1_M", "IQ2_XS", "IQ3_XXS", "Q2_0", "IQ4_NL"}),
        ("qwen3.5-35b-a3b", "NVFP4", False, {"NVFP4"}),
        ("qwen3.5-35b-a3b", "NVFP4", True, {"NVFP4"}),
        ("gemma4-26b-a4b", "NVFP4", True, {"NVFP4"}),
        *(("qwen3-8b", mix, False, {mix}) for mix in ("NVFP4", "Q2_0", "Q1_0", "TQ1_0", "TQ2_0")),
    ],
)
def test_a_mix_computes_what_its_floats_do(backend, tmp_path, preset, mix, cached, types):
    if backend.simulated:
        pytest.skip("too slow to build for the simulator")
    file = tiny(tmp_path, preset, mix)
    assert types <= {tensor.type for tensor in file.tensors.values()}
    expected = logits(backend, as_floats(file))
    errors = (logits(backend, file, cached) - expected).std(axis=1) / expected.std(axis=1)
    assert np.median(errors) < 0.06


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        ("version", 3, UnsupportedError, "version = 3"),
        ("block_size", 96, UnsupportedError, "block_size = 96"),
        ("block_size", 256, FileError, "does not divide a width of 384"),
        ("weight_names", ["blk.0.ffn_up.weight"], UnsupportedError, "ffn_up"),
        ("weight_names", ["blk.7.ffn_up.weight"], UnsupportedError, "ffn_up"),
        ("weight_names", "output.weight", FileError, "not a list"),
        ("inverse_weight_names", ["output.weight"], UnsupportedError, "output.weight"),
        ("sign_widths", [640], FileError, "lacks the signs"),
        ("sign_values", [2] * 640, FileError, "lacks the signs"),
    ],
)
def test_a_rotation_that_cannot_be_applied_is_refused(tmp_path, key, value, error, cause):
    write_tiny(tmp_path / "model.gguf", "qwen35-rotated")
    file = open_model(tmp_path / "model.gguf")
    with pytest.raises(error, match=cause):
        models.build(replace(file, metadata={**file.metadata, f"prism.hadamard.{key}": value}))


def test_a_separate_draft_file_has_the_block_that_nextn_adds(tmp_path):
    whole = tiny(tmp_path, FLASH_NEXT, "IQ2_XS", nextn=True)
    model = replace(shrink(PRESETS[FLASH_NEXT]), mix="IQ2_XS")
    write_mtp(tmp_path / "mtp.gguf", "draft", model, seed=0, hollow=False)
    draft = open_model(tmp_path / "mtp.gguf")
    prefix = f"blk.{model.layers}."
    assert set(draft.tensors) == {name for name in whole.tensors if name.startswith(prefix)}
    assert all(np.array_equal(stored(draft, name), stored(whole, name)) for name in draft.tensors)
