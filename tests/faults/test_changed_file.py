"""A model's file is replaced, overwritten or cut while the model is loaded."""

import shutil
import sys

import numpy as np
import pytest

from harness import Backend, feed
from orlop.errors import FileError
from orlop.files import open_model
from orlop.models import build
from orlop.runtime import Cpu, Settings, Virtual
from planner.samples import EXPERTS, tiny

TOKENS = [3, 1, 4, 1, 5]


@pytest.fixture(params=[Cpu(), Virtual()], ids=["cpu", "virtual"])
def loaded(request, tmp_path):
    path = tmp_path / "model.gguf"
    shutil.copy2(tiny(EXPERTS), path)
    backend = Backend("", request.param, request.param, None)
    with backend.start(build(open_model(path)), Settings(context=64, chunk=8)) as runtime:
        expected = feed(runtime, TOKENS, [3])
        runtime.truncate(0, 0)
        yield path, runtime, expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to replace an open file")
def test_a_file_that_is_replaced_by_another_gives_the_same_logits(loaded):
    path, runtime, expected = loaded
    other = path.with_name("other")
    other.write_bytes(b"another model")
    other.replace(path)
    np.testing.assert_array_equal(feed(runtime, TOKENS, [3]), expected)


@pytest.mark.parametrize("kept", [0, 0.5, 1], ids=["emptied", "cut", "overwritten"])
def test_a_file_that_is_written_to_fails_every_step_and_says_why(loaded, kept):
    path, runtime, _ = loaded
    path.write_bytes(bytes(int(kept * path.stat().st_size)))
    for _ in range(2):
        with pytest.raises(FileError, match=r"model\.gguf has changed") as raised:
            feed(runtime, TOKENS, [3])
        assert raised.value.hint == "load the model again"
        assert runtime.length(0) == 0
