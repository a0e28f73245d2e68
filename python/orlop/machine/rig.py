"""Rig files: a machine written as TOML."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import RigError
from ..paths import user_path
from ..text_files import UnreadableError, read_text
from .graph import GIB, Gpu, Host, Machine, Switch, peak_tflops

OVERHEAD_GIB = 0.5
# What an AVX2 desktop core does, for rigs written from data sheets.
CORE_MATVEC_GBS = 6.0
CORE_MATMUL_GFLOPS = 60.0
PAGEABLE_GBS = 7.0


class Key(NamedTuple):
    """A number's sane range. Outside it, the likely cause is a wrong unit."""

    low: float
    high: float
    required: bool = False
    whole: bool = False
    advice: str = "check the unit"


HOST_KEYS = {
    "free_gib": Key(1e-6, 16384, required=True),
    "cores": Key(1, 2048, required=True, whole=True),
    "bandwidth_gbs": Key(0.01, 10000, required=True),
    "pin_limit_gib": Key(0, 16384),
    "shared_gbs": Key(0.01, 20000),
    "matvec_gbs": Key(0.001, 10000),
    "matmul_gflops": Key(0.001, 1e6),
    "disk_gbs": Key(0.001, 500),
}
GPU_KEYS = {
    "free_gib": Key(0, 2048, required=True),
    "bandwidth_gbs": Key(0.01, 50000, required=True),
    "tflops": Key(0.001, 20000),
    "multiprocessors": Key(1, 2048, whole=True),
    "clock_ghz": Key(0.1, 10),
    "link_gbs": Key(0.001, 2000, required=True),
    "pageable_link_gbs": Key(0.001, 2000),
    "overhead_gib": Key(0, 16),
    "arch": Key(75, 299, whole=True, advice="spell compute capability 8.9 as 89"),
}
SWITCH_KEYS = {"link_gbs": GPU_KEYS["link_gbs"]}
MAX_GPUS = 8


def read_rig(path: str | os.PathLike[str]) -> Machine:
    path = user_path(path)
    try:
        # Text pasted from a data sheet has no-break spaces, which nobody could see to remove.
        tables = tomllib.loads(read_text(path).replace("\xa0", " "))
    except UnreadableError as error:
        raise RigError(
            f"cannot read {path}: {error}; `orlop probe --out FILE` writes a rig file"
        ) from error
    except (ValueError, RecursionError) as error:
        raise RigError(
            f"{path} is not a TOML rig file: {error}; `orlop probe` prints an example"
        ) from error
    try:
        return from_tables(tables, path.stem)
    except RigError as error:
        raise RigError(f"{path}: {error}") from None


def from_tables(tables: dict[str, Any], default_name: str) -> Machine:
    _check_names("the file", tables, ("name", "host", "gpu", "switch"))
    if not isinstance(tables.get("host"), dict):
        raise RigError("there must be one [host] table, with free_gib, cores and bandwidth_gbs")
    gpus, switches = _listed(tables, "gpu"), {}
    if len(gpus) > MAX_GPUS:
        raise RigError(f"there are {len(gpus)} [[gpu]] tables; keep the best {MAX_GPUS}")
    for where, table in _listed(tables, "switch"):
        _check_names(where, table, ("name", *SWITCH_KEYS))
        switch = Switch(_name(where, table), _numbers(where, table, SWITCH_KEYS)["link_gbs"])
        if switch.name in switches:
            raise RigError(f"{where} repeats the name {switch.name!r}; give it another")
        switches[switch.name] = switch
    return Machine(
        name=_text("the file", tables.get("name", default_name)),
        host=_host(tables["host"]),
        gpus=tuple(_gpu(where, table, switches) for where, table in gpus),
    )


def _listed(tables: dict[str, Any], name: str) -> list[tuple[str, dict[str, Any]]]:
    """Each table, with what messages call it."""
    found = tables.get(name, [])
    if not isinstance(found, list) or not all(isinstance(table, dict) for table in found):
        raise RigError(f"{name} must be a list of tables; write [[{name}]] above each")
    return [(f"[[{name}]] {index + 1}", table) for index, table in enumerate(found)]


def _name(where: str, table: dict[str, Any]) -> str:
    if "name" not in table:
        raise RigError(f"{where} lacks name; add it")
    return _text(where, table["name"])


def _host(table: dict[str, Any]) -> Host:
    _check_names("[host]", table, HOST_KEYS)
    values = _numbers("[host]", table, HOST_KEYS)
    cores, bandwidth_gbs = values["cores"], values["bandwidth_gbs"]
    pin_limit_gib = values.get("pin_limit_gib")
    return Host(
        free_bytes=round(values["free_gib"] * GIB),
        cores=int(cores),
        bandwidth_gbs=bandwidth_gbs,
        shared_gbs=values.get("shared_gbs", bandwidth_gbs),
        matvec_gbs=values.get("matvec_gbs", min(bandwidth_gbs, cores * CORE_MATVEC_GBS)),
        matmul_gflops=values.get("matmul_gflops", cores * CORE_MATMUL_GFLOPS),
        pin_limit_bytes=None if pin_limit_gib is None else round(pin_limit_gib * GIB),
        disk_gbs=values.get("disk_gbs"),
    )


def _gpu(where: str, table: dict[str, Any], switches: dict[str, Switch]) -> Gpu:
    _check_names(where, table, ("name", "switch", "display", *GPU_KEYS))
    name, switch = _name(where, table), table.get("switch")
    if switch is not None and not (isinstance(switch, str) and switch in switches):
        nearest = difflib.get_close_matches(str(switch), switches, n=1, cutoff=0.5)
        advice = f"did you mean {nearest[0]!r}?" if nearest else "add a [[switch]] of that name"
        raise RigError(f"switch in {where} is {switch!r}, which names no switch; {advice}")
    if not isinstance(display := table.get("display", False), bool):
        raise RigError(f"display in {where} is {display!r}; write true or false, without quotes")
    values = _numbers(where, table, GPU_KEYS)
    arch, multiprocessors = (
        int(values[key]) if key in values else None for key in ("arch", "multiprocessors")
    )
    if "tflops" not in values:
        if not (multiprocessors and "clock_ghz" in values):
            raise RigError(f"{where} lacks tflops; add it")
        values["tflops"] = peak_tflops(arch, multiprocessors, values["clock_ghz"])
    return Gpu(
        name=name,
        free_bytes=round(values["free_gib"] * GIB),
        overhead_bytes=round(values.get("overhead_gib", OVERHEAD_GIB) * GIB),
        bandwidth_gbs=values["bandwidth_gbs"],
        tflops=values["tflops"],
        link_gbs=values["link_gbs"],
        pageable_link_gbs=values.get("pageable_link_gbs", min(values["link_gbs"], PAGEABLE_GBS)),
        switch=None if switch is None else switches[switch],
        arch=arch,
        display=display,
        multiprocessors=multiprocessors,
        clock_ghz=values.get("clock_ghz"),
    )


def _check_names(where: str, table: dict[str, Any], known: Iterable[str]) -> None:
    known = list(known)
    for name in table:
        if name not in known:
            nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
            advice = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(known)}"
            raise RigError(f"{where} has the unknown key {name!r}; {advice}")


def _text(where: str, value: object) -> str:
    if not isinstance(value, str):
        raise RigError(f"name in {where} is {value!r}; write text in quotes")
    return value


def _numbers(where: str, table: dict[str, Any], keys: dict[str, Key]) -> dict[str, float]:
    values = {}
    for name, key in keys.items():
        value = table.get(name)
        if value is None:
            if key.required:
                raise RigError(f"{where} lacks {name}; add it")
        elif type(value) not in (int, float):
            raise RigError(f"{name} in {where} is {value!r}; write a number, without quotes")
        elif not key.low <= value <= key.high:
            raise RigError(
                f"{name} in {where} is {value}; {key.advice}, and write a number "
                f"from {key.low:g} to {key.high:g}"
            )
        elif key.whole and value % 1:
            raise RigError(f"{name} in {where} is {value}; write a whole number")
        else:
            values[name] = float(value)
    return values


def rig_tables(machine: Machine) -> dict[str, Any]:
    """The contents of a machine's rig file."""
    host = machine.host
    limit = {} if host.pin_limit_bytes is None else {"pin_limit_gib": host.pin_limit_bytes / GIB}
    return {
        "name": machine.name,
        "host": {
            "free_gib": host.free_bytes / GIB,
            "cores": host.cores,
            "bandwidth_gbs": host.bandwidth_gbs,
            "shared_gbs": host.shared_gbs,
            "matvec_gbs": host.matvec_gbs,
            "matmul_gflops": host.matmul_gflops,
            **limit,
            **({"disk_gbs": host.disk_gbs} if host.disk_gbs else {}),
        },
        "gpu": [
            {
                "name": gpu.name,
                "free_gib": gpu.free_bytes / GIB,
                "overhead_gib": gpu.overhead_bytes / GIB,
                "bandwidth_gbs": gpu.bandwidth_gbs,
                "tflops": gpu.tflops,
                "link_gbs": gpu.link_gbs,
                "pageable_link_gbs": gpu.pageable_link_gbs,
                **({"arch": gpu.arch} if gpu.arch else {}),
                **({"multiprocessors": gpu.multiprocessors} if gpu.multiprocessors else {}),
                **({"clock_ghz": gpu.clock_ghz} if gpu.clock_ghz else {}),
                **({"display": True} if gpu.display else {}),
                **({"switch": gpu.switch.name} if gpu.switch else {}),
            }
            for gpu in machine.gpus
        ],
        "switch": [vars(switch) for switch in machine.switches],
    }


def rig_text(machine: Machine) -> str:
    tables = rig_tables(machine)
    lines = [_line("name", tables["name"])]
    listed = [(f"[[{name}]]", table) for name in ("switch", "gpu") for table in tables[name]]
    for title, table in [("[host]", tables["host"]), *listed]:
        lines += ["", title, *(_line(name, value) for name, value in table.items())]
    return "\n".join(lines) + "\n"


def _line(name: str, value: str | float) -> str:
    # JSON's escapes are a subset of TOML's.
    text = (
        json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else f"{value:.6g}"
    )
    return f"{name} = {text}"
