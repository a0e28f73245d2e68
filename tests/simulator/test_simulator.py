"""The simulator against numpy, and the faults that it has to report."""

import struct

import numpy as np
import pytest

import simulator
from orlop.errors import DeviceError
from orlop.runtime import Unit

UNIT = Unit("probes.cu", ())
pytestmark = pytest.mark.usefixtures("probes")


def run(name, *arrays, grid=1, threads=32, shared_bytes=0):
    params = struct.pack("3Q", *[a.ctypes.data for a in arrays], *[0] * (3 - len(arrays)))
    simulator.launch(UNIT, name, grid, threads, params, shared_bytes, arch=90)


def test_mma_of_loaded_matrices_is_the_product():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 16)).astype(np.float16)
    c = np.zeros((16, 16), np.float32)
    run("product", a, b, c, shared_bytes=1024)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32) + 1)


def test_copies_land_only_when_awaited():
    source, seen = np.arange(1, 9, dtype=np.float32), np.zeros(5, np.float32)
    run("copies", source, seen, threads=1, shared_bytes=32)
    np.testing.assert_array_equal(seen, [np.nan, np.nan, 1, np.nan, 5])


def test_collectives():
    out = np.zeros((2, 96, 6), np.uint32)
    run("collectives", out, grid=2, threads=96)
    t = np.arange(96)
    expected = [
        np.full(96, t.sum()),
        np.where(t % 8 >= 3, t - 3, t),
        t // 16 * 16 + 1,
        np.full(96, 0xAAAAAAAA),
        0xF << (t % 32 // 4 * 4),
        np.where(t < 40, 20, 0),
    ]
    np.testing.assert_array_equal(out, [np.transpose(expected)] * 2)


@pytest.mark.parametrize(
    ("name", "options", "fault"),
    [
        ("deadlock", {}, "deadlock"),
        ("impatient", {}, "never called await_previous_kernel"),
        ("misaligned", {}, r"misaligned.* at .*probes\.cu:\d+"),
        ("overrun", {"shared_bytes": 128}, "past the dynamic shared memory"),
        ("overrun", {"shared_bytes": 132}, "past its dynamic shared memory"),
        ("overrun", {"shared_bytes": 228 << 10}, "bytes of shared memory"),
        ("overrun", {"threads": 64}, "64 threads"),
        ("overrun", {"grid": (1, 65536)}, "blocks in y"),
        ("overrun", {"grid": 0}, "blocks in x"),
    ],
)
def test_faults_are_reported(name, options, fault):
    with pytest.raises(DeviceError, match=fault):
        run(name, np.zeros(64, np.float32), **options)


def test_parameters_of_another_size_are_refused():
    with pytest.raises(DeviceError, match="8 bytes of parameters"):
        simulator.launch(UNIT, "deadlock", 1, 32, bytes(8), arch=90)
