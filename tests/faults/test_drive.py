"""A read of an expert fails, comes back short or stalls, in a prompt and in a decode step."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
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
from orlop.scheduler.scheduler import MAX_FAILED_STEPS
from planner.samples import rig_file
from runtime.test_tiers import SETTINGS, TOKENS, tiered, write
from served import Answer, Server, orlop
from simulator import build

FAILS, ENDS, SHORT, STALLS = range(1, 5)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("reads") / "reads.so"
    build.gxx("-shared -fPIC", Path(__file__).with_name("reads.cpp"), "-o", path)
    return path


def test_a_bad_read_ends_in_a_wait_or_an_error_and_never_in_wrong_logits(
    backend, library, tmp_path
):
    if backend.name not in ("cpu", "cuda"):
        pytest.skip("too slow for the simulator")
    environment = {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "faults.test_drive", write(tmp_path / "m.gguf"), backend.name]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=600)


def test_a_drive_that_fails_ends_requests_and_never_the_server(library, tmp_path):
    always, once = tmp_path / "always", tmp_path / "once"
    variables = (f"LD_PRELOAD={library}", f"READS_FAIL={always}", f"READS_FAIL_ONCE={once}")
    rig = rig_file(12 << 20, host_gib=0.04)
    arguments = (write(tmp_path / "m.gguf"), "--emulate", rig, "--exact", "-t", 1, "-c", 256)
    body = {"prompt": TOKENS[:80], "temperature": 0, "n_predict": 8, "cache_prompt": False}
    with Server(*arguments, program=["env", *variables, *orlop()]) as server:
        expected = server.call("/completion", body)["tokens"]
        once.touch()
        together = [server.begin("/completion", body) for _ in range(2)]
        assert [Answer(each).json()["tokens"] for each in together] == [expected] * 2
        assert not once.exists()

        always.touch()
        for _ in range(MAX_FAILED_STEPS + 1):
            error = server.send("/completion", body).json()["error"]
            assert error["code"] == 503 and re.match(r"cannot read .*m\.gguf", error["message"])
        assert server.call("/health") == {"status": "ok"}
        always.unlink()
        assert server.call("/completion", body)["tokens"] == expected
        assert server.stop() == 0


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


def fail_reads_ahead(model):
    """A read that no step waited for must not fail a later step, on a drive that is well again."""
    runtime = start(model, SETTINGS, [tiered(model, Virtual(), 0.5)], compile_units)
    for step, token in enumerate(TOKENS * 2):
        if step % 20 == 0:
            variable("fault").value, over = FAILS, False
        try:
            runtime.submit([(0, [token], 1)])
            runtime.logits()
        except FileError:
            assert not over
            runtime.truncate(0, 0)
        if not over and variable("fault").value == 0:
            time.sleep(0.2)  # for the reader to report
            over = True
        if step % 100 == 99:
            runtime.truncate(0, 0)
    runtime.close()


if __name__ == "__main__":
    path, on_gpu = Path(sys.argv[1]), sys.argv[2] == "cuda"
    model = DryRun(build_program(open_model(path)))
    for exact, steps in [(True, [64]), (True, []), (False, [])]:
        # A GPU gives up on the CPU after 0.9 s, which must not hold for the drive.
        variable("stall_ms").value = (2000 if exact else 10_000) if on_gpu else 100
        sweep(model, Cuda() if on_gpu else Virtual(), exact, steps)
    fail_reads_ahead(model)
