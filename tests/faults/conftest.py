import shutil

import pytest

import simulator
from orlop import _core
from orlop.machine import compile as compiler


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORLOP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def simulated_cards(monkeypatch):
    if _core.gpu_count() or not shutil.which("g++"):
        pytest.skip("the simulator needs g++, and no real GPU")
    monkeypatch.setattr(compiler, "compile_units", simulator.compile_units)
    simulator.install(devices=2)
    yield
    simulator.install(devices=0)
