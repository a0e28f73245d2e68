"""Whatever sends a model to the CPU, a warning says so. tests/machine has old drivers and cards."""

import pytest

from orlop import _core, runtime
from orlop.engine import load_engine
from orlop.errors import DeviceError, OutOfMemoryError
from orlop.loading import Job, Model, make_job_plan
from orlop.machine import cards, probe
from orlop.planner import Constraints, Workload
from planner.samples import DENSE, rig_file, tiny


@pytest.fixture
def bus(tmp_path, monkeypatch):
    def plug(vendor, kind, device="0x2882"):
        folder = tmp_path / "bus" / f"{vendor}-{kind}-{device}"
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")
        (folder / "device").write_text(f"{device}\n")

    monkeypatch.setattr(cards, "PCI_DEVICES", tmp_path / "bus")
    return plug


def test_a_missing_driver_is_named_only_where_there_is_a_card(fake, bus, caplog):
    fake.driver = None
    bus("0x8086", "0x030000")
    bus("0x10de", "0x020000")
    assert (probe.probe().gpus, caplog.text) == ((), "")
    bus("0x10de", "0x030200")
    assert probe.probe().gpus == ()
    assert "Running on the CPU" in caplog.text
    assert "install driver 535" in caplog.text


def test_an_rtx_50_card_without_a_driver_is_sent_to_the_one_that_it_needs(fake, bus, caplog):
    fake.driver = None
    bus("0x10de", "0x030000")
    bus("0x10de", "0x030000", device="0x2b85")
    assert probe.probe().gpus == ()
    assert "install driver 580" in caplog.text


def test_hidden_cards_are_named(fake, monkeypatch, caplog):
    monkeypatch.setattr(_core, "gpu_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe.probe().gpus == ()
    assert "Running on the CPU" in caplog.text
    assert "CUDA_VISIBLE_DEVICES is ''" in caplog.text


def test_a_card_that_cannot_be_measured(fake, monkeypatch, caplog):
    def fail(ordinal):
        raise DeviceError("error 999")

    monkeypatch.setattr(_core, "measure_gpu", fail)
    assert probe.probe().gpus == ()
    assert "Running on the CPU" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"chunk": 32}, {"gpu_layers": 99}], ids=str)
def test_a_card_that_is_full(caplog, flags):
    job = Job.from_files(Workload(128), Constraints(**flags), machine=rig_file(1 << 10))
    plan = make_job_plan(Model.open(tiny(DENSE)), job)
    assert [part.gpu for part in plan.layout.parts] == [None]
    assert "Running on the CPU" in caplog.text
    assert "cannot hold any share" in caplog.text


def test_a_card_that_refuses_every_allocation(monkeypatch, caplog):
    real = runtime.start

    def start(model, settings, stages, *rest):
        if not isinstance(stages[-1].device, runtime.Cpu):
            raise OutOfMemoryError("the GPU is out of memory; close programs that use it")
        return real(model, settings, stages, *rest)

    monkeypatch.setattr(runtime, "start", start)
    job = Job.from_files(Workload(128), Constraints(chunk=32), machine=rig_file(16 << 20))
    with load_engine(Model.open(tiny(DENSE)), job) as engine:
        assert len(engine.generate([7, 8], max_tokens=1, temperature=0).tokens) == 1
    assert "Running on the CPU" in caplog.text
