"""Sampling settings: the caller's, then the model file's, then llama-server's defaults."""

import difflib
import numbers
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from .. import _core
from ..errors import UsageError


class Sampling(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None


class Setting(NamedTuple):
    default: float
    """Its type is the setting's."""
    low: float
    high: float
    file_key: str | None = None

    def accepts(self, value: Any) -> bool:
        kind = numbers.Integral if isinstance(self.default, int) else numbers.Real
        return isinstance(value, kind) and self.low <= value <= self.high  # type: ignore[operator]


MAX_COUNT = (1 << 31) - 1
SETTINGS = {
    "temperature": Setting(0.8, 0, 1e6, "temp"),
    "top_k": Setting(40, -1, MAX_COUNT, "top_k"),
    "top_p": Setting(0.95, 0, 1, "top_p"),
    "min_p": Setting(0.05, 0, 1, "min_p"),
    "repeat_penalty": Setting(1.0, 0.001, 1000, "penalty_repeat"),
    "repeat_last_n": Setting(64, -1, MAX_COUNT, "penalty_last_n"),
    "presence_penalty": Setting(0.0, -1e6, 1e6),
    "frequency_penalty": Setting(0.0, -1e6, 1e6),
    "seed": Setting(-1, -1, (1 << 64) - 1),
}


def check_sampling(given: Mapping[str, object], also: Iterable[str] = ()) -> None:
    """`also` names other options that a misspelt one may have meant."""
    for name, value in given.items():
        if name not in SETTINGS:
            nearest = difflib.get_close_matches(
                name, [*SETTINGS, *also, "max_tokens", "stop"], 1, 0
            )
            raise UsageError(f"there is no setting {name!r}; did you mean {nearest[0]}?")
        setting = SETTINGS[name]
        if value is not None and not setting.accepts(value):
            kind = "whole number" if isinstance(setting.default, int) else "number"
            raise UsageError(
                f"{name} is {value!r}; give a {kind} from {setting.low} to {int(setting.high)}"
            )


def resolve_sampling(
    given: Mapping[str, object], metadata: Mapping[str, Any], context: int
) -> dict[str, Any]:
    """Every setting. As in llama.cpp, -1 is no top-k, the whole context, and a random seed."""
    check_sampling(given)
    values: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        in_file = metadata.get(f"general.sampling.{setting.file_key}")
        choices: tuple[Any, ...] = (given.get(name), in_file, setting.default)
        values[name] = type(setting.default)(next(filter(setting.accepts, choices)))
    values["top_k"] = max(values["top_k"], 0)
    if not 0 <= values["repeat_last_n"] <= context:
        values["repeat_last_n"] = context
    if values["seed"] < 0:
        values["seed"] = secrets.randbits(64)
    return values


def make_sampler(
    given: Mapping[str, object], metadata: Mapping[str, Any], context: int
) -> _core.Sampler:
    return _core.Sampler(**resolve_sampling(given, metadata, context))
