"""Declares a dataclass's field, or a command's parameter, as an option."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import UsageError

MAX_COUNT = (1 << 30) - 1


@dataclass(frozen=True)
class Option:
    flags: list[str]
    """With llama.cpp's spellings. Messages use the first."""
    help: str
    kind: Any = int
    """Of what is typed on the command line."""
    metavar: str = "N"
    label: str = ""
    low: int = 0
    high: int = MAX_COUNT
    parse: Callable[[Any], Any] = lambda typed: typed
    """From what is typed to the field's value."""
    typed_default: Any = None
    """What the command line shows, if that is not the field's default."""
    show_default: bool = True
    """False where the help names the defaults, since they differ between commands."""
    min: int | None = None
    max: int | None = None
    """These two are for an option that only the command line has, and checks."""


def option(default: Any, flags: str, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(flags.split(), help, **more)})


def options_of(owner: Any) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(owner) if each.metadata}


def zero_is_unset(count: int) -> int | None:
    return count or None


class Options:
    """Checks the range of each option that is a whole number."""

    def __post_init__(self) -> None:
        for name, it in options_of(self).items():
            value = getattr(self, name)
            if value is None or (it.kind is not int and not it.label):
                continue
            if not hasattr(value, "__index__") or not it.low <= value <= it.high:
                label = f"{it.label} ({it.flags[0]})" if it.label else it.flags[0]
                raise UsageError(
                    f"{label} is {value!r}; give a whole number from {it.low} to {it.high}"
                )
            # NumPy's integers would not survive the trip through JSON.
            object.__setattr__(self, name, operator.index(value))
