"""The probe's logic, over a stand-in for the driver and the measurements."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from orlop import _core
from orlop.errors import DeviceError
from orlop.machine import GIB, MIB, cards, host, probe, read_rig, rig_text, together
from orlop.runtime import Cuda, Virtual


@pytest.fixture
def fake(monkeypatch, tmp_path):
    state = SimpleNamespace(
        driver=13000, arch=89, free_bytes=7 * GIB, used_bytes=GIB, measured=0, dram_gbs=50.0
    )

    def gpu(ordinal):
        state.used_bytes = GIB + 300 * MIB
        facts = {"name": "RTX 4060", "uuid": "AB-CD", "pci_bus_id": "0:1", "total_bytes": 8 * GIB}
        clocks = {"arch": state.arch, "multiprocessors": 24, "clock_khz": 2_460_000}
        return {**facts, **clocks, "free_bytes": state.free_bytes}

    def measure_gpu(ordinal):
        state.measured += 1
        return {"bandwidth_gbs": 250.0, "link_gbs": 13.0, "pageable_link_gbs": 6.0}

    def measure_cpu(threads):
        state.measured += 1
        read_gbs = min(10.0 * threads, state.dram_gbs)
        return {"read_gbs": read_gbs, "matvec_gbs": 40.0, "matmul_gflops": 500.0}

    @contextmanager
    def open_links(cards):
        if state.behind_switch is None:
            raise DeviceError("no bindings")
        yield [ordinal for ordinal, _ in cards]

    def beside(links, work):
        """Links come first, and the cores get what they leave."""
        switched = len(state.behind_switch.intersection(links))
        links_gbs = min(13.0 * (len(links) - switched) + min(13.0 * switched, 14), state.dram_gbs)
        result = work()
        if result:
            result["read_gbs"] = min(result["read_gbs"], state.dram_gbs - links_gbs)
        return result, links_gbs

    state.behind_switch = set()
    monkeypatch.setattr(together, "open_links", open_links)
    monkeypatch.setattr(together, "beside", beside)
    monkeypatch.setattr(together, "CONTEST_S", 0)
    for function in (gpu, measure_gpu, measure_cpu):
        monkeypatch.setattr(_core, function.__name__, function)
    monkeypatch.setattr(_core, "driver_version", lambda: state.driver)
    monkeypatch.setattr(_core, "gpu_count", lambda: 1)
    monkeypatch.setattr(cards, "_used_bytes", lambda: {"abcd": state.used_bytes})
    monkeypatch.setattr(cards, "_context_bytes", {})
    monkeypatch.setattr(host, "cores", lambda: 8)
    monkeypatch.setenv("ORLOP_CACHE", str(tmp_path))
    monkeypatch.delenv("ORLOP_FORCE_SM75", raising=False)
    return state


def test_free_less_overhead_is_what_can_be_allocated(fake):
    for _ in range(2):
        (gpu,) = probe.probe().gpus
        assert (gpu.free_bytes - gpu.overhead_bytes, gpu.overhead_bytes) == (7 * GIB, 300 * MIB)
    assert gpu.tflops == pytest.approx(30, rel=0.02)


def test_without_nvml_the_context_is_assumed(fake, monkeypatch):
    monkeypatch.setattr(cards, "_used_bytes", dict)
    (gpu,) = probe.probe().gpus
    assert (gpu.free_bytes, gpu.overhead_bytes) == (7.5 * GIB, GIB / 2)


def test_rates_are_cached_and_free_memory_is_not(fake):
    first, measured = probe.probe(), fake.measured
    fake.free_bytes -= GIB
    assert probe.probe().gpus[0].free_bytes == first.gpus[0].free_bytes - GIB
    assert fake.measured == measured
    probe.probe(fresh=True)
    assert fake.measured == 2 * measured


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b"{}", b'{"read_gbs": -1.0}'])
def test_a_corrupt_cache_is_measured_again(fake, tmp_path, damage):
    first, measured = probe.probe(), fake.measured
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(damage)
    assert probe.probe().gpus == first.gpus
    assert fake.measured == 2 * measured


@pytest.mark.parametrize(("dram_gbs", "shared_gbs"), [(50.0, 50), (400.0, 80 + 13)])
@pytest.mark.parametrize("behind_switch", [set(), None], ids=["measured", "inferred"])
def test_link_and_cores_add_up_only_where_memory_has_room(
    fake, dram_gbs, shared_gbs, behind_switch
):
    fake.dram_gbs, fake.behind_switch = dram_gbs, behind_switch
    assert probe.probe().host.shared_gbs == shared_gbs


@pytest.mark.parametrize(
    ("dram_gbs", "behind_switch"), [(50.0, {0, 2}), (50.0, set()), (20.0, set())]
)
def test_cards_that_slow_each_other_share_a_switch_unless_memory_explains_it(
    fake, monkeypatch, tmp_path, dram_gbs, behind_switch
):
    fake.dram_gbs, fake.behind_switch = dram_gbs, behind_switch
    monkeypatch.setattr(_core, "gpu_count", lambda: 3)
    (tmp_path / "rig.toml").write_text(rig_text(probe.probe()))
    gpus = read_rig(tmp_path / "rig.toml").gpus
    assert {n: gpu.switch.link_gbs for n, gpu in enumerate(gpus) if gpu.switch} == dict.fromkeys(
        behind_switch, 14
    )


@pytest.mark.parametrize(
    ("name", "value", "said"), [("driver", 12080, "CUDA 12.8"), ("arch", 61, "sm_61")]
)
def test_old_hardware_falls_back_aloud(fake, caplog, name, value, said):
    setattr(fake, name, value)
    assert probe.probe().gpus == ()
    assert said in caplog.text
    assert "Running on the CPU" in caplog.text


@pytest.mark.parametrize("function", ["gpu_count", "gpu", "measure_gpu"])
def test_a_failing_driver_falls_back_aloud(fake, monkeypatch, caplog, function):
    def fail(*arguments):
        raise DeviceError("error 999")

    monkeypatch.setattr(_core, function, fail)
    assert probe.probe().gpus == ()
    assert "error 999" in caplog.text


def test_emulation_paces_the_gpu_or_else_a_virtual_device(fake, monkeypatch, tmp_path):
    (tmp_path / "rig.toml").write_text(rig_text(probe.probe()))
    rig = read_rig(tmp_path / "rig.toml")
    monkeypatch.setenv("ORLOP_FORCE_SM75", "1")
    assert probe.emulate(rig).gpus[0].device == Cuda(0, paced_gbs=13, force_sm75=True)
    fake.driver = None
    assert probe.emulate(rig).gpus[0].device == Virtual(paced_gbs=13)
