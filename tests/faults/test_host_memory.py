"""The system refuses each mapping of a load and of a session in turn, on a virtual device."""

import ctypes
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from faults.loading import CACHED, EVERY, HOST_KV, SESSION, Placement, ask
from orlop.errors import Error
from orlop.runtime import Virtual
from planner.samples import EXPERTS, HYBRID
from simulator import build


def test_a_refused_mapping_ends_in_an_answer_or_an_error_and_leaks_no_other(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path / "mappings.so"
    build.gxx("-shared -fPIC", Path(__file__).with_name("mappings.cpp"), "-o", library)
    environment = {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "faults.test_host_memory"]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=600)


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"mappings_{name}")


def session(placement, folder):
    """Its answers. A slot file that cannot be written or read may fail by itself."""
    with placement.load(Virtual()) as engine:
        answers = [ask(engine, prompt) for prompt in SESSION]
        for work in (engine.save_slot, engine.restore_slot):
            try:
                work(0, Path(folder, "slot")).result()
            except Error as error:
                print(f"  {error}")
        answers.append(ask(engine, SESSION[-1]))
        assert engine.health() is None
    return answers


def sweep(placement, folder):
    counter("refused").value = -1
    expected = session(placement, folder)
    for number in itertools.count():
        counter("asked").value, counter("refused").value = 0, number
        try:
            answers = session(placement, folder)
        except Error as error:
            print(f"Mapping {number}: {error}")
            assert "memory" in str(error)
        else:
            print(f"Mapping {number}: answered")
            np.testing.assert_array_equal(answers, expected)
        assert counter("held").value == 0
        if counter("asked").value <= number:
            assert number >= 5
            return


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sweep(Placement(EXPERTS, CACHED | HOST_KV, exact=True), scratch)
        if EVERY:
            sweep(Placement(HYBRID, exact=True), scratch)
