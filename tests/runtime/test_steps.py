from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness import feed
from orlop.errors import ContextError, FileError, UsageError
from orlop.runtime import Cpu, DryRun, Settings, Stage, start

SETTINGS = Settings(context=100, chunk=80, sequences=2, exact=True)
TOKENS = list(range(80))


def load(program, progress=lambda *_: None):
    return start(DryRun(program), SETTINGS, [Stage(Cpu(), (0, 4))], None, progress)


@pytest.mark.parametrize(
    ("spans", "kind"),
    [
        ([], UsageError),
        ([(0, [], 0)], UsageError),
        ([(0, [1], 2)], UsageError),
        ([(2, [1], 1)], UsageError),
        ([(0, [1024], 1)], UsageError),
        ([(0, [-1], 1)], UsageError),
        ([(0, [1], 1), (0, [1], 1)], UsageError),
        ([(0, [1] * 81, 1)], UsageError),
        ([(1, [1] * 31, 1)], ContextError),
    ],
)
def test_a_refused_step_changes_nothing(program, spans, kind):
    runtime = load(program)
    expected = feed(runtime, TOKENS, [80], sequence=1)
    runtime.truncate(1, 0)
    feed(runtime, TOKENS[:70], [70])
    with pytest.raises(kind):
        runtime.submit(spans)
    assert np.array_equal(feed(runtime, TOKENS[70:], [10]), expected[70:])


@pytest.mark.parametrize("length", [0, 63, 64, 65])
def test_a_truncated_sequence_goes_on_as_if_it_had_been_that_short(program, length):
    runtime = load(program)
    expected = feed(runtime, TOKENS, [80])
    assert runtime.truncate(0, length) == length == runtime.length(0)
    assert np.array_equal(feed(runtime, TOKENS[length:], [10]), expected[length:])


def test_a_closed_runtime_says_so(program):
    runtime = load(program)
    runtime.close()
    runtime.close()
    with pytest.raises(UsageError, match="closed"):
        runtime.submit([(0, [1], 1)])


def test_an_interrupt_stops_loading(program):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(program, interrupt)


def test_a_file_cut_after_its_header_was_read_is_refused(program, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(Path(program.files[0]).read_bytes()[:-4096])
    with pytest.raises(FileError, match="ends before tensor"):
        load(replace(program, files=[str(cut)]))
