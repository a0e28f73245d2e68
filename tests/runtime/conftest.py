from dataclasses import replace

import pytest

from orlop.files import open_model
from orlop.models import build
from synth_gguf.models import PRESETS, Experts, shrink
from synth_gguf.write import write_model


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """A synthetic expert model of four layers, whose experts come in two sizes."""
    path = tmp_path_factory.mktemp("runtime") / "experts.gguf"
    model = replace(shrink(PRESETS["qwen3-30b-a3b"]), layers=4, experts=Experts(24, 3, 256))
    write_model(path, "synthetic", model, skewed=True, seed=0, hollow=False)
    return build(open_model(path))
