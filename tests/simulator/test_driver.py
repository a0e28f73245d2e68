"""The stand-in driver, in a process of its own, since it cannot be taken out again."""

import os
import subprocess
import sys
import threading
from ctypes import CDLL, addressof, byref, c_char_p, c_size_t, c_uint, c_void_p, sizeof

import numpy as np

import simulator
from orlop.runtime import Unit


def drive():
    simulator.install(86, memory_bytes=1 << 20)
    cuda = CDLL("libcuda.so")

    def made(call, *arguments):
        handle = c_void_p()
        assert call(byref(handle), *arguments) == 0
        return handle

    assert cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, 0)) == 0
    assert cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(2 << 20)) == 2
    stream, memory = made(cuda.cuStreamCreate, 1), made(cuda.cuMemAlloc_v2, c_size_t(256))
    (cubin,) = simulator.compile_units([Unit("probes.cu", ())], 86)
    relay = made(cuda.cuModuleGetFunction, made(cuda.cuModuleLoadData, cubin), b"relay")
    flag, out = np.zeros(1, np.uint32), np.zeros(64, np.uint32)

    def launch(threads, shared_bytes=0):
        config = (c_uint * 14)(1, 1, 1, threads, 1, 1, shared_bytes)
        c_void_p.from_buffer(config, 32).value = stream.value
        params = (c_void_p * 3)(flag.ctypes.data, memory)
        size = c_size_t(sizeof(params))
        extra = (c_void_p * 5)(1, addressof(params), 2, addressof(size))
        return cuda.cuLaunchKernelEx(config, relay, None, extra)

    assert cuda.cuStreamBeginCapture_v2(stream, 1) == 0
    assert launch(64, 64 << 10) == 1
    assert cuda.cuFuncSetAttribute(relay, 8, 100 << 10) == 1
    assert cuda.cuFuncSetAttribute(relay, 8, 64 << 10) == 0
    assert launch(64, 64 << 10) == 0
    assert cuda.cuMemcpyDtoHAsync_v2(out.ctypes, memory, c_size_t(257), stream) == 1
    assert cuda.cuMemcpyDtoHAsync_v2(out.ctypes, memory, c_size_t(256), stream) == 0
    graph = c_void_p()
    assert cuda.cuStreamEndCapture(stream, byref(graph)) == 0
    assert not out.any()

    threading.Timer(0.01, flag.fill, [7]).start()
    assert cuda.cuGraphLaunch(made(cuda.cuGraphInstantiateWithFlags, graph, 0), stream) == 0
    np.testing.assert_array_equal(out, 7 + np.arange(64))

    assert launch(65) == cuda.cuStreamSynchronize(stream) == 719
    text = c_char_p()
    cuda.cuGetErrorString(719, byref(text))
    assert b"thread 64: illegal address" in text.value


def test_a_graph_replays_and_a_fault_sticks(probes):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", "from simulator.test_driver import drive; drive()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
