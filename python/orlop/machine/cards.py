"""Finds the NVIDIA cards that orlop can use."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .. import _core
from ..errors import DeviceError
from ..runtime import Cuda
from . import driver, host
from .graph import GIB
from .rig import OVERHEAD_GIB

if TYPE_CHECKING:
    from .._core import GpuFacts

log = logging.getLogger("orlop")

OLDEST_ARCH = 75
FORCED_ARCHS = (75, 86)
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
FIRST_BLACKWELL_ID = 0x2900
NONE_USABLE = "Running on the CPU, because no GPU is usable."

_context_bytes: dict[str, int] = {}
"""By UUID. A context is made once in a process, so only the first look shows its size."""


@dataclass(frozen=True)
class Card:
    device: Cuda
    facts: "GpuFacts"
    context_bytes: int
    display: bool


def find_cards() -> list[Card]:
    """The usable cards with their free memory now. Each unusable one gets a notice."""
    try:
        version = _core.driver_version()
        if version is None:
            if ids := _card_ids():
                is_new = max(ids) >= FIRST_BLACKWELL_ID
                way_out = driver.how_to_install(
                    driver.RTX_50_SERIES if is_new else driver.OLDEST_SERIES
                )
                log.warning(
                    "Running on the CPU: this machine has an NVIDIA card, but its driver "
                    f"(libcuda) was not found; {way_out}, or start the container with its GPUs."
                )
            return []
        if version < driver.OLDEST_CUDA:
            log.warning(
                f"Running on the CPU: the NVIDIA driver has CUDA {driver.cuda_name(version)} and "
                f"orlop needs {driver.cuda_name(driver.OLDEST_CUDA)}; {driver.how_to_install()}."
            )
            return []
        count = _core.gpu_count()
    except DeviceError as error:
        log.warning(f"Running on the CPU, because the NVIDIA driver failed: {error}")
        return []
    cards = [card for ordinal in range(count) if (card := _open(ordinal, version))]
    if not count:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        newer = f"for an RTX 50 card, {driver.how_to_install(driver.RTX_50_SERIES)}"
        way_out = (
            f"check nvidia-smi, and {newer}"
            if hidden is None
            else f"CUDA_VISIBLE_DEVICES is {hidden!r}"
        )
        log.warning(f"Running on the CPU: the NVIDIA driver shows no GPU; {way_out}.")
    elif not cards:
        log.warning(NONE_USABLE)
    return cards


def _card_ids() -> list[int]:
    """The device IDs of the NVIDIA cards on the bus, with or without a driver."""
    ids = []
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == NVIDIA_VENDOR and kind.startswith(DISPLAY_CLASS):
                ids.append(int((device / "device").read_text(), 16))
    return ids


def _open(ordinal: int, cuda: int) -> Card | None:
    before = _used_bytes()
    try:
        facts = _core.gpu(ordinal)
    except DeviceError as error:
        log.warning(f"GPU {ordinal} is not used: {error}")
        return None
    if facts["arch"] < OLDEST_ARCH:
        log.warning(
            f"{facts['name']} is not used: it is sm_{facts['arch']}, "
            "and orlop needs sm_75 (GTX 16 or RTX 20) or later."
        )
        return None
    if facts["arch"] >= driver.BLACKWELL_ARCH and cuda < driver.NEWEST_CUDA:
        way_out = driver.how_to_install(driver.RTX_50_SERIES)
        log.warning(f"{facts['name']} is not used: its kernels need a newer driver; {way_out}.")
        return None
    facts["free_bytes"] = free_bytes(facts)
    uuid = _plain(facts["uuid"])
    if uuid not in _context_bytes:
        grown = _used_bytes().get(uuid, 0) - before.get(uuid, 0)
        # Another process may have allocated or freed between the two readings.
        _context_bytes[uuid] = grown if 0 < grown < 2 * GIB else round(OVERHEAD_GIB * GIB)
    older = (arch for arch in FORCED_ARCHS if arch < facts["arch"])
    forced = (arch for arch in older if os.environ.get(f"ORLOP_FORCE_SM{arch}") == "1")
    device = Cuda(ordinal, forced_arch=next(forced, None))
    return Card(device, facts, _context_bytes[uuid], _draws_screen(facts))


def free_bytes(facts: "GpuFacts") -> int:
    """Windows' driver counts what is left of this process's budget, which may overlap with what
    other programs hold. Taking that would page somebody out, so NVML has to agree."""
    used_bytes = _used_bytes().get(_plain(facts["uuid"]), 0) if host.has_wddm() else 0
    return max(min(facts["free_bytes"], facts["total_bytes"] - used_bytes), 0)


def _draws_screen(facts: "GpuFacts") -> bool:
    """Where NVML cannot tell, a GeForce card is taken to."""
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(facts["pci_bus_id"])
        return bool(pynvml.nvmlDeviceGetDisplayActive(handle))
    except pynvml.NVMLError:
        return "GeForce" in facts["name"]


def _used_bytes() -> dict[str, int]:
    """VRAM in use by UUID, read without making a context. Empty where NVML does not work."""
    import pynvml

    try:
        # It stays open: each start of the library can take a good part of a second.
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {
            _plain(pynvml.nvmlDeviceGetUUID(handle)): pynvml.nvmlDeviceGetMemoryInfo(handle).used
            for handle in handles
        }
    except pynvml.NVMLError:
        return {}


def _plain(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").replace("-", "")
