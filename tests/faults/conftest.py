import shutil

import pytest

import simulator
from files.conftest import private_cache
from files.local_hub import hub
from machine.conftest import fake
from orlop import _core
from orlop.machine import compile as compiler

__all__ = ["fake", "hub", "private_cache"]


@pytest.fixture
def simulated_cards(monkeypatch):
    if _core.gpu_count() or not shutil.which("g++"):
        pytest.skip("the simulator needs g++, and no real GPU")
    monkeypatch.setattr(compiler, "compile_units", simulator.compile_units)
    simulator.install(devices=2)
    yield
    simulator.install(devices=0)


@pytest.fixture
def card(backend, monkeypatch):
    """A device for `Placement.load`, on each back end."""
    monkeypatch.setattr(compiler, "compile_units", backend.compiler)
    return backend.card
