"""Checked access to a request's JSON. Null is absent, and unknown fields are ignored."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar, overload

from ..cancellation import check_cancelled
from ..errors import UsageError

T = TypeVar("T")

KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class Fields:
    def __init__(self, values: object, path: str = "") -> None:
        check_cancelled()
        if not isinstance(values, Mapping):
            raise UsageError(f"{path or 'the body'} has the wrong type; send a JSON object")
        self.values = {name: value for name, value in values.items() if value is not None}
        self.owner = ""
        """Of a whole body: what identifies the API key that it came with."""
        self._path = path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def raw(self, name: str) -> Any:
        return self.values.get(name)

    def refuse(self, name: str, problem: str) -> UsageError:
        return UsageError(f"{self._name(name)} {problem}")

    @overload
    def get(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, name: str, kind: type[T], default: T) -> T: ...
    def get(self, name: str, kind: type[Any], default: Any = None) -> Any:
        value = self.values.get(name)
        if value is None:
            return default
        if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if kind is float or type(value) is not kind:
            raise self.refuse(name, f"has the wrong type; send {KINDS[kind]}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            raise self.refuse(name, f"is missing; send {KINDS[kind]}")
        return value

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        value = self.get(name, str)
        if value is not None and value not in choices:
            raise self.refuse(name, f"is {value!r:.40}; send one of {', '.join(choices)}")
        return value

    def first(self, *names: str) -> str:
        """Which of several names for one thing is present, or else the first."""
        return next((name for name in names if name in self.values), names[0])

    def child(self, name: str) -> "Fields":
        return Fields(self.values.get(name, {}), self._name(name))

    def children(self, name: str) -> list["Fields"]:
        items = self.get(name, list, [])
        return [Fields(item, f"{self._name(name)}[{at}]") for at, item in enumerate(items)]

    def parts(self, name: str) -> list["Fields"]:
        """Content, which every protocol allows as a string or as a list of typed parts."""
        value = self.values.get(name, [])
        if not isinstance(value, str | list):
            raise self.refuse(name, "has the wrong type; send a string or a list of parts")
        items = [value] if isinstance(value, str) else value
        parts = [{"type": "text", "text": it} if isinstance(it, str) else it for it in items]
        return [Fields(part, f"{self._name(name)}[{at}]") for at, part in enumerate(parts)]

    def _name(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name
