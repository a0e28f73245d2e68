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
from .geforce import data_sheet, nearest_name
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


# Each key is a field of Host or Gpu, which has `_bytes` in place of `_gib`.
HOST_KEYS = {
    "free_gib": Key(1e-6, 16384, required=True),
    "cores": Key(1, 2048, required=True, whole=True),
    "bandwidth_gbs": Key(0.01, 10000, required=True),
    "shared_gbs": Key(0.01, 20000),
    "matvec_gbs": Key(0.001, 10000),
    "matmul_gflops": Key(0.001, 1e6),
    "pin_limit_gib": Key(0, 16384),
    "disk_gbs": Key(0.001, 500),
}
GPU_KEYS = {
    "free_gib": Key(0, 2048, required=True),
    "overhead_gib": Key(0, 16),
    "bandwidth_gbs": Key(0.01, 50000, required=True),
    "tflops": Key(0.001, 20000),
    "link_gbs": Key(0.001, 2000, required=True),
    "pageable_link_gbs": Key(0.001, 2000),
    "arch": Key(75, 299, whole=True, advice="spell compute capability 8.9 as 89"),
    "multiprocessors": Key(1, 2048, whole=True),
    "clock_ghz": Key(0.1, 10),
}
GPU_FLAGS = {"display": False, "tensor_cores": True}
"""With their defaults."""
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
    values.setdefault("shared_gbs", bandwidth_gbs)
    values.setdefault("matvec_gbs", min(bandwidth_gbs, cores * CORE_MATVEC_GBS))
    values.setdefault("matmul_gflops", cores * CORE_MATMUL_GFLOPS)
    return Host(**values)


def _gpu(where: str, table: dict[str, Any], switches: dict[str, Switch]) -> Gpu:
    _check_names(where, table, ("name", "switch", *GPU_FLAGS, *GPU_KEYS))
    name, switch = _name(where, table), table.get("switch")
    if switch is not None and not (isinstance(switch, str) and switch in switches):
        nearest = difflib.get_close_matches(str(switch), switches, n=1, cutoff=0.5)
        advice = f"did you mean {nearest[0]!r}?" if nearest else "add a [[switch]] of that name"
        raise RigError(f"switch in {where} is {switch!r}, which names no switch; {advice}")
    table = GPU_FLAGS | data_sheet(name) | table
    flags = {flag: table[flag] for flag in GPU_FLAGS}
    for flag, value in flags.items():
        if not isinstance(value, bool):
            raise RigError(f"{flag} in {where} is {value!r}; write true or false, without quotes")
    is_rated = "tflops" in table or ("multiprocessors" in table and "clock_ghz" in table)
    if not is_rated or "bandwidth_gbs" not in table:
        raise RigError(
            f"{where} lacks {'bandwidth_gbs' if is_rated else 'tflops'}; add it, since {name!r} is "
            "not the name of a GeForce desktop card from the GTX 16 to the RTX 50 series, "
            f'such as "{nearest_name(name) or "RTX 4070 SUPER"}"'
        )
    values = _numbers(where, table, GPU_KEYS)
    if "tflops" not in values:
        sizes = (values["multiprocessors"], values["clock_ghz"])
        values["tflops"] = peak_tflops(values.get("arch"), *sizes, flags["tensor_cores"])
    values.setdefault("overhead_bytes", round(OVERHEAD_GIB * GIB))
    values.setdefault("pageable_link_gbs", min(values["link_gbs"], PAGEABLE_GBS))
    return Gpu(name, switch=None if switch is None else switches[switch], **flags, **values)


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


def _numbers(where: str, table: dict[str, Any], keys: dict[str, Key]) -> dict[str, Any]:
    """By the names of their fields."""
    values: dict[str, Any] = {}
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
        elif name.endswith("_gib"):
            values[name.replace("_gib", "_bytes")] = round(value * GIB)
        else:
            values[name] = int(value) if key.whole else float(value)
    return values


def rig_tables(machine: Machine) -> dict[str, Any]:
    """The contents of a machine's rig file."""
    return {
        "name": machine.name,
        "host": _table(machine.host, HOST_KEYS),
        "gpu": [
            {"name": gpu.name, **_table(gpu, GPU_KEYS)}
            | {flag: not usual for flag, usual in GPU_FLAGS.items() if getattr(gpu, flag) != usual}
            | ({"switch": gpu.switch.name} if gpu.switch else {})
            for gpu in machine.gpus
        ],
        "switch": [vars(switch) for switch in machine.switches],
    }


def _table(owner: Host | Gpu, keys: dict[str, Key]) -> dict[str, float]:
    return {
        name: value / GIB if name.endswith("_gib") else value
        for name in keys
        if (value := getattr(owner, name.replace("_gib", "_bytes"))) is not None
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
