"""Measures this machine. Rates are kept on disk, and free memory is read anew each time."""

import contextlib
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from .. import _core
from ..errors import DeviceError
from ..files import cache_dir
from ..runtime import Virtual
from . import host
from .cards import Card, find_cards
from .graph import Gpu, Host, Machine

log = logging.getLogger("orlop")

CACHE_FORMAT = 1
CPU_RATES = ("read_gbs", "matvec_gbs", "matmul_gflops")
GPU_RATES = ("bandwidth_gbs", "link_gbs", "pageable_link_gbs")
UNSATURATED_GAIN = 1.5
"""If twice the threads read this much faster, the cores are the limit and the memory is not."""


def probe(threads: int | None = None, *, gpus: bool = True, fresh: bool = False) -> Machine:
    """This machine, with at most `threads` cores. `fresh` ignores earlier measurements."""
    cores = min(threads, host.cores()) if threads else host.cores()
    cards = find_cards() if gpus else []
    found = tuple(gpu for card in cards if (gpu := _gpu(card, fresh)))
    rates = _cpu_rates(cores, fresh)
    shared_gbs = rates["read_gbs"]
    if found:
        fewer = cores // 2
        if not fewer or shared_gbs > UNSATURATED_GAIN * _cpu_rates(fewer, fresh)["read_gbs"]:
            shared_gbs += max(gpu.link_gbs for gpu in found)
        shared_gbs = max(shared_gbs, *(gpu.link_gbs for gpu in found))
    return Machine(
        name=", ".join([*(gpu.name for gpu in found), host.cpu_name()]),
        host=Host(
            free_bytes=host.free_bytes(),
            cores=cores,
            bandwidth_gbs=rates["read_gbs"],
            shared_gbs=shared_gbs,
            matvec_gbs=rates["matvec_gbs"],
            matmul_gflops=rates["matmul_gflops"],
            pin_limit_bytes=host.pin_limit_bytes(),
        ),
        gpus=found,
    )


def emulate(rig: Machine) -> Machine:
    """The rig, with each card played by this machine's emptiest GPU, or else by its CPU."""
    cards = find_cards() if rig.gpus else []
    card = max(cards, key=lambda card: card.facts["free_bytes"], default=None)
    player = card.device if card else Virtual()
    gpus = tuple(replace(gpu, device=replace(player, paced_gbs=gpu.link_gbs)) for gpu in rig.gpus)
    return replace(rig, gpus=gpus, emulated=True)


def _cpu_rates(threads: int, fresh: bool) -> dict[str, float]:
    identity = (host.cpu_name(), host.total_bytes(), _core.instruction_set(), threads)
    return _remembered(identity, CPU_RATES, partial(_core.measure_cpu, threads), fresh)


def _gpu(card: Card, fresh: bool) -> Gpu | None:
    facts = card.facts
    identity = (facts["uuid"], facts["pci_bus_id"], _core.driver_version(), host.cpu_name())
    measure = partial(_core.measure_gpu, card.device.ordinal)
    try:
        rates = _remembered(identity, GPU_RATES, measure, fresh)
    except DeviceError as error:
        log.warning(f"{facts['name']} is not used, because measuring it failed: {error}")
        return None
    return Gpu(
        name=facts["name"],
        free_bytes=facts["free_bytes"] + card.context_bytes,
        overhead_bytes=card.context_bytes,
        bandwidth_gbs=rates["bandwidth_gbs"],
        tflops=card.tflops,
        link_gbs=rates["link_gbs"],
        pageable_link_gbs=rates["pageable_link_gbs"],
        device=card.device,
    )


def _remembered(
    identity: tuple[object, ...],
    names: tuple[str, ...],
    measure: Callable[[], Mapping[str, object]],
    fresh: bool,
) -> dict[str, float]:
    digest = hashlib.sha256(ascii((CACHE_FORMAT, *identity)).encode()).hexdigest()[:24]
    path = cache_dir() / "probe" / f"{digest}.json"
    if not fresh:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return _rates(json.loads(path.read_bytes()), names)
    rates = _rates(measure(), names)
    # A cache that cannot be written only costs the next start its measurement.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(rates))
        draft.replace(path)
    return rates


def _rates(values: Mapping[str, object], names: tuple[str, ...]) -> dict[str, float]:
    rates = {}
    for name in names:
        value = values[name]
        if not isinstance(value, float) or not 0 < value < math.inf:
            raise ValueError(f"{name} is {value!r}")
        rates[name] = value
    return rates
