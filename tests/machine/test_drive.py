"""The drive's rate: its cache, rig files, `probe` and `doctor`."""

import pytest

from orlop import _core
from orlop.cli import main
from orlop.errors import FileError
from orlop.machine import drive, read_rig, rig_text
from orlop.machine.checkup import check
from planner.samples import RIGS


@pytest.fixture
def file(fake, tmp_path, monkeypatch):
    fake.disk_gbs = 0.15
    monkeypatch.setattr(_core, "measure_disk", lambda _: fake.disk_gbs)
    monkeypatch.setattr("orlop.files.inventory.cached_models", list)
    (tmp_path / "model.gguf").write_bytes(b"weights")
    return tmp_path / "model.gguf"


def test_a_rate_is_kept_for_every_file_of_its_drive_until_a_new_probe(file, tmp_path):
    (other := tmp_path / "other.gguf").touch()
    assert drive.known_gbs([file]) is None
    assert drive.measure_gbs([file]) == drive.known_gbs([other]) == 0.15
    assert drive.measure_anew(None) is drive.known_gbs([file]) is None


@pytest.mark.parametrize("text", ["", "fast", "nan", "-1", "inf"])
def test_a_damaged_rate_is_unknown(file, tmp_path, text):
    drive.measure_gbs([file])
    (record,) = (tmp_path / "probe" / "drives").iterdir()
    record.write_text(text)
    assert drive.known_gbs([file]) is None


def test_a_small_or_missing_file_gives_no_rate(fake, file, tmp_path):
    fake.disk_gbs, missing = 0.0, tmp_path / "missing.gguf"
    assert drive.measure_gbs([file]) is drive.measure_gbs([missing]) is None
    assert drive.known_gbs([file]) is drive.known_gbs([missing]) is None
    with pytest.raises(FileError, match="is not a file"):
        drive.measure_anew(missing)


def test_doctor_shows_the_drive_and_flags_a_slow_one(fake, file):
    assert check().facts["Drive"].startswith("not measured")
    slow = check(model=file)
    assert slow.facts["Drive"] == "reads model.gguf at 0.15 GB/s"
    assert any("NVMe" in problem for problem in slow.problems)
    fake.disk_gbs = 3.0
    assert not any("NVMe" in problem for problem in check(model=file).problems)


def test_probe_writes_the_rate_into_the_rig(file, tmp_path):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["probe", "-m", str(file), "--out", str(tmp_path / "rig.toml")])
    machine = read_rig(tmp_path / "rig.toml")
    assert machine.host.disk_gbs == machine.graph.edges["drive", "ram"]["gbs"] == 0.15


def test_a_rig_may_give_multiprocessors_and_a_clock_in_place_of_tflops(tmp_path):
    machine, path = read_rig(RIGS / "3060-32gb.toml"), tmp_path / "rig.toml"
    path.write_text(rig_text(machine).replace("tflops = 25.5\n", ""))
    assert read_rig(path).gpus[0].tflops == pytest.approx(25.5, abs=0.05)
