"""Measures links while other links, or the cores, are at work too."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from ..errors import DeviceError

T = TypeVar("T")

SAMPLE_BYTES = 32 << 20
BATCH_S = 0.005
"""Long enough to hide the gap between two batches of copies."""
CONTEST_S = 0.04


class LinkLoad:
    """Copies from pinned memory to one card."""

    def __init__(self, ordinal: int, link_gbs: float, cleanup: ExitStack) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._copies = max(round(BATCH_S * link_gbs * 1e9 / SAMPLE_BYTES), 1)
        self._call("cuInit", 0)
        device = self._call("cuDeviceGet", ordinal)
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
        self._call("cuCtxSetCurrent", self._context)

        def make(maker: str, argument: int, destroyer: str) -> Any:
            made = self._call(maker, argument)
            cleanup.callback(getattr(driver, destroyer), made)
            return made

        self._source = make("cuMemAllocHost", SAMPLE_BYTES, "cuMemFreeHost")
        self._target = make("cuMemAlloc", SAMPLE_BYTES, "cuMemFree")
        self._stream = make("cuStreamCreate", 0, "cuStreamDestroy")
        # A thread that spun while it waited would take a core from the measurement beside it.
        sleeping = int(driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
        self._events = [make("cuEventCreate", sleeping, "cuEventDestroy") for _ in range(2)]
        cleanup.callback(driver.cuCtxSetCurrent, self._context)

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if int(status):
            raise DeviceError(f"{name} failed with error {int(status)}; check the driver")
        return results[0] if results else None

    def batch_gbs(self) -> float:
        start, end = self._events
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuEventRecord", start, self._stream)
        for _ in range(self._copies):
            self._call("cuMemcpyHtoDAsync", self._target, self._source, SAMPLE_BYTES, self._stream)
        self._call("cuEventRecord", end, self._stream)
        self._call("cuEventSynchronize", end)
        elapsed_ms: float = self._call("cuEventElapsedTime", start, end)
        return self._copies * SAMPLE_BYTES / elapsed_ms / 1e6


@contextmanager
def open_links(cards: Sequence[tuple[int, float]]) -> Iterator[list[LinkLoad]]:
    """For each (ordinal, rate alone). Every failure of the bindings becomes a DeviceError."""
    try:
        with ExitStack() as cleanup:
            yield [LinkLoad(ordinal, link_gbs, cleanup) for ordinal, link_gbs in cards]
    # The bindings' failures to load share no base class.
    except Exception as error:
        raise DeviceError(f"{error}; check that cuda-bindings suits the driver") from error


def beside(links: Sequence[LinkLoad], work: Callable[[], T]) -> tuple[T, float]:
    """What `work` returns with all links busy, and their total rate when it presses hardest."""
    stop = threading.Event()

    def keep_busy(link: LinkLoad) -> float:
        rates = [link.batch_gbs()]
        while not stop.is_set():
            rates.append(link.batch_gbs())
        return sorted(rates)[len(rates) // 5]

    with ThreadPoolExecutor(len(links)) as pool:
        busy = [pool.submit(keep_busy, link) for link in links]
        try:
            result = work()
        finally:
            stop.set()
        return result, sum(future.result() for future in busy)


def total_gbs(links: Sequence[LinkLoad]) -> float:
    return beside(links, lambda: time.sleep(CONTEST_S))[1]
