"""A read of an expert fails, comes back short or stalls, in a prompt and in a decode step."""

import ctypes
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness import feed
from orlop.errors import FileError
from orlop.files import open_model
from orlop.machine.compile import compile_units
from orlop.models import build as build_program
from orlop.runtime import Cuda, DryRun, Virtual, start
from runtime.test_tiers import SETTINGS, TOKENS, tiered, write
from simulator import build

FAILS, ENDS, SHORT, STALLS = range(1, 5)


def test_a_bad_read_ends_in_a_wait_or_an_error_and_never_in_wrong_logits(backend, tmp_path):
    if backend.name not in ("cpu", "cuda") or not shutil.which("g++"):
        pytest.skip("needs g++, and is too slow for the simulator")
    library = tmp_path / "reads.so"
    build.gxx("-shared -fPIC", Path(__file__).with_name("reads.cpp"), "-o", library)
    environment = {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "faults.test_drive", write(tmp_path / "m.gguf"), backend.name]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=600)


def variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), f"reads_{name}")


def sweep(model, card, exact, steps):
    settings = replace(SETTINGS, exact=exact)
    stage = replace(tiered(model, card, 0.1, settings), read_ahead=False)
    runtime = start(model, settings, [stage], compile_units)

    def run():
        runtime.truncate(0, 0)
        return feed(runtime, TOKENS[: max(sum(steps), 3)], steps)

    def check(found):
        if exact:
            np.testing.assert_array_equal(found, expected)
        assert np.median(np.std(found - expected, axis=1)) < 0.05 * expected.std()

    expected = run()
    for fault in (FAILS, ENDS, SHORT, STALLS):
        variable("fault").value = fault
        if fault in (FAILS, ENDS) and exact:
            with pytest.raises(FileError, match=r"cannot read .*m\.gguf"):
                run()
        # Without `exact`, the read may be one in the background, whose failure concerns no step.
        elif fault in (FAILS, ENDS):
            try:
                check(run())
            except FileError as error:
                assert "cannot read" in error.cause
        check(run())
        assert variable("fault").value == 0
    runtime.close()


if __name__ == "__main__":
    path, on_gpu = Path(sys.argv[1]), sys.argv[2] == "cuda"
    model = DryRun(build_program(open_model(path)))
    for exact, steps in [(True, [64]), (True, []), (False, [])]:
        # A GPU gives up on the CPU after 0.9 s, which must not hold for the drive.
        variable("stall_ms").value = (2000 if exact else 10_000) if on_gpu else 100
        sweep(model, Cuda() if on_gpu else Virtual(), exact, steps)
