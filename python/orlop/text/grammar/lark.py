"""Collects the rules of a grammar in llguidance's dialect of Lark.

A terminal is a regular expression, which may use `&` and `~`. llguidance reads terminals greedily
and never goes back: while any terminal can take the next byte, none ends. Whoever writes rules must
therefore see that no terminal can take the first byte of what follows another.
"""

import json
from collections.abc import Iterable

EMPTY = '""'
ANY_TEXT = "/(?s:.*)/"
ANY_CHARACTER = "/(?s:.)/"
ANY_BYTES = r"(~/[^\s\S]/)"
"""Use it to end an exclusion. llguidance then sees at once that nothing is left, and otherwise
has to try every state of what the exclusion applies to."""
MAX_COUNT = (1 << 31) - 2
"""The most repetitions that Lark can state. No context is that long."""


class Rules:
    """Gives each distinct body one name, so that no expression is nested deeply."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def copy(self) -> "Rules":
        twin = Rules()
        twin._lines, twin._names, twin._count = [*self._lines], {**self._names}, self._count
        return twin

    def rule(self, body: str) -> str:
        return self._add("r", body)

    def terminal(self, body: str) -> str:
        return self._add("T", body)

    def reserve(self, letter: str = "r") -> str:
        """Return the name of a rule that is defined later, as a recursive one must be."""
        self._count += 1
        return f"{letter}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _add(self, letter: str, body: str) -> str:
        if (letter, body) not in self._names:
            self._names[letter, body] = self.reserve(letter)
            self.define(self._names[letter, body], body)
        return self._names[letter, body]


def literal(text: str) -> str:
    """Half of a surrogate pair has no UTF-8, and becomes a question mark."""
    return json.dumps(text.encode(errors="replace").decode())


def escape(text: str) -> str:
    """Return a regular expression for exactly `text`."""
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def either(choices: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(choices))


def repeat(item: str, low: int, high: int | None) -> str:
    if high == 0:
        return EMPTY
    return f"{item}{{{min(low, MAX_COUNT)},{'' if high is None or high > MAX_COUNT else high}}}"


def containing(terminal: str) -> str:
    return f"({ANY_TEXT} ({terminal}) {ANY_BYTES})"


def all_of(conditions: Iterable[str], join: str = "and") -> str:
    """Combine conditions on a rule's parameter. An empty one is left out."""
    first, *rest = [condition for condition in conditions if condition] or [""]
    return f"{join}({first}, {all_of(rest, join)})" if rest else first


def when(alternative: str, condition: str) -> str:
    return f"{alternative} %if {condition}" if condition else alternative
