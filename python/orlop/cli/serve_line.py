"""Turns a llama-server command line, and its variables, into one that `orlop serve` declares."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..errors import UsageError, joined
from . import serve_flags as tables

TRUE, FALSE = ("1", "on", "true", "enabled", "yes"), ("0", "off", "false", "disabled", "no")
MODEL_FLAGS = ("--model", "--hf-repo")


class ParseError(UsageError):
    """It ends the command with status 2, as typer's own parse errors do."""


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    takes_value: bool
    declared: bool = False
    reason: str = ""
    refused: bool = False
    harmless_values: tuple[str, ...] = ()

    def is_harmless(self, value: str | None) -> bool:
        return value is not None and _plain(value) in map(_plain, self.harmless_values)


@dataclass(frozen=True)
class Given:
    flag: Flag
    name: str
    value: str | None
    variable: str | None = None


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def _plain(value: str) -> str | float:
    try:
        return float(value)
    except ValueError:
        return value


def _entries(text: str, reason: str = "", refused: bool = False) -> Iterator[Flag]:
    for entry in text.split():
        names, equals, values = entry.partition("=")
        harmless = tuple(filter(None, values.split(",")))
        yield Flag(tuple(names.split("|")), bool(equals), False, reason, refused, harmless)


def declared_flags(command: Any, context: Any) -> list[Flag]:
    return [
        Flag((*option.opts, *option.secondary_opts), not getattr(option, "is_flag", True), True)
        for option in command.get_params(context)
        if option.param_type_name == "option"
    ]


def foreign_flags() -> Iterator[Flag]:
    yield from _entries(tables.ALREADY_SO)
    for table in (tables.NO_EFFECT, tables.REFUSED):
        for reason, text in table.items():
            yield from _entries(text, reason, table is tables.REFUSED)


class Flags:
    def __init__(self, declared: Sequence[Flag]) -> None:
        self._by_name = {
            name: flag for flag in (*foreign_flags(), *declared) for name in flag.spellings
        }

    def find(self, name: str) -> Flag | None:
        families = (flag for known, flag in self._by_name.items() if fnmatchcase(name, known))
        return self._by_name.get(name) or next(families, None)

    def nearest(self, name: str) -> str:
        names = [known for known in self._by_name if "*" not in known]
        return difflib.get_close_matches(name, names, 1, 0)[0]


def translate(
    arguments: Sequence[str], variables: Mapping[str, str], declared: Sequence[Flag]
) -> Translation:
    """A line that cannot be read raises one error, which lists all that is wrong with it."""
    flags, result = Flags(declared), Translation()
    typed, positional, problems = _split(arguments, flags)
    overridden = {name for given in typed for name in given.flag.spellings}
    overridden |= {_opposite(name) for name in overridden}
    if positional or overridden.intersection(MODEL_FLAGS):
        overridden.update(MODEL_FLAGS)
    inherited = _from_variables(variables, flags, result.notices, problems)
    line = [*(given for given in inherited if given.name not in overridden), *typed]

    for given in line:
        flag, label = given.flag, given.variable or given.name
        if "-fitt" in flag.spellings and given.value:
            # llama-server takes a margin for each GPU, and the largest is safe for all.
            margins = re.split("[,/]", given.value)
            result.arguments += [given.name, max(margins, key=lambda mib: (len(mib), mib))]
        elif flag.declared:
            result.arguments += [given.name] if given.value is None else [given.name, given.value]
        elif not flag.reason or flag.is_harmless(given.value):
            continue
        elif flag.refused:
            result.refusals.append(f"{label} is refused: {flag.reason}")
        else:
            result.notices.append(f"{label} has no effect: {flag.reason}")
    if problems:
        raise ParseError(joined(problems + result.refusals))
    result.arguments += positional
    return result


def _split(arguments: Sequence[str], flags: Flags) -> tuple[list[Given], list[str], list[str]]:
    typed, positional, problems = [], [], []
    rest = list(reversed(arguments))
    while rest:
        word = rest.pop()
        if not word.startswith("-"):
            positional.append(word)
            continue
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-")
        flag = flags.find(name)
        if flag is None:
            problems.append(f"there is no flag {name}; did you mean {flags.nearest(name)}?")
        elif equals and not flag.takes_value:
            problems.append(f"{name} takes no value; leave out ={attached}")
        elif equals or not flag.takes_value:
            typed.append(Given(flag, name, attached if equals else None))
        elif "-fa" in flag.spellings and not (rest and rest[-1] in (*TRUE, *FALSE, "auto")):
            # Older releases of llama-server take no value here.
            typed.append(Given(flag, name, None))
        elif rest:
            typed.append(Given(flag, name, rest.pop()))
        else:
            problems.append(f"{name} needs a value; add one after it")
    return typed, positional, problems


def _opposite(name: str) -> str:
    return "--" + name[5:] if name.startswith("--no-") else "--no-" + name[2:]


def _from_variables(
    variables: Mapping[str, str], flags: Flags, notices: list[str], problems: list[str]
) -> list[Given]:
    found = []
    for variable, value in sorted(variables.items()):
        if not value or not (
            variable in tables.VARIABLES or variable.startswith(tables.VARIABLE_PREFIX)
        ):
            continue
        derived = "--" + variable.removeprefix(tables.VARIABLE_PREFIX).lower().replace("_", "-")
        name = tables.VARIABLES.get(variable, derived)
        flag = flags.find(name)
        if flag is None:
            notices.append(f"{variable} has no effect: there is no flag {name}")
        elif flag.takes_value:
            found.append(Given(flag, name, value, variable))
        elif value.lower() in TRUE:
            found.append(Given(flag, name, None, variable))
        elif value.lower() not in FALSE:
            problems.append(f"{variable} is {value!r}; set it to 1 or 0")
        elif opposite := flags.find(_opposite(name)):
            found.append(Given(opposite, _opposite(name), None, variable))
    return found
