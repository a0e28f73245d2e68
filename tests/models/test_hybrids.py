"""What the recurrent families make of their metadata. test_reference.py checks their logits."""

import pytest

from orlop import models
from orlop.errors import FileError
from orlop.files import open_model
from orlop.runtime import DryRun
from synth_gguf.write import write_tiny


def tiny(folder, preset):
    write_tiny(folder / "model.gguf", preset)
    return open_model(folder / "model.gguf")


def test_nemotron_takes_either_key_for_epsilon(tmp_path):
    file = tiny(tmp_path, "nemotron-h")
    expected = models.build(file)
    del file.metadata["nemotron_h.attention.layer_norm_rms_epsilon"]
    assert models.build(file) == expected


@pytest.mark.parametrize("preset", ["qwen3.5-27b", "falcon-h1"])
def test_sizes_that_disagree_with_the_tensors_are_refused(tmp_path, preset):
    file = tiny(tmp_path, preset)
    for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count"):
        file.metadata[f"{file.architecture}.ssm.{key}"] += 1
        with pytest.raises(FileError, match=r"tensor blk\.0\."):
            DryRun(models.build(file))
        file.metadata[f"{file.architecture}.ssm.{key}"] -= 1
