"""Keeps the text of control tokens in a message from acting as those tokens.

Before rendering, the first character of each is swapped for one that occurs nowhere else. It is
swapped back once the template's own control tokens have been found.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from orlop.errors import UsageError

_STAND_INS = range(0x20000, 0x2A6D0)  # rare ideographs, which are printable and have no case
_SWITCH_IN_PATH = re.compile(r"/(?:(?<=\S/)(?:no_)?think|(?:no_)?think(?:[\w/-]|\.\w))")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a deep copy of JSON-like data with `change` applied to each string and key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


class ControlTexts:
    """Finds where control tokens start."""

    def __init__(self, texts: Iterable[str], pattern: re.Pattern[str], switches: bool) -> None:
        """With `switches`, also finds the paths that a template would take for `/think`."""
        self._patterns = [pattern, _SWITCH_IN_PATH] if switches else [pattern]
        markers = [text for text in texts if text[:1].strip() and not text[0].isalnum()]
        self._prefixes = {text[:end] for text in markers for end in range(1, min(len(text), 64))}

    def starts(self, text: str) -> list[int]:
        """Includes a token begun at the very end, which the next part of a message may finish."""
        found = set()
        for pattern in self._patterns:
            at = 0
            while match := pattern.search(text, at):
                found.add(match.start())
                at = match.start() + 1
        end = len(text.rstrip())
        found.update(at for at in range(max(end - 64, 0), end) if text[at:end] in self._prefixes)
        return sorted(found)


class Mask:
    """The swaps of one rendering. `context` is everything that the output can be made from."""

    def __init__(self, controls: ControlTexts, context: Any) -> None:
        self._controls = controls
        self._context = context
        self._stand_ins: dict[str, str] = {}
        self._swaps: list[tuple[str, str]] = []

    def hide(self, text: str) -> str:
        pieces: list[str] = []
        done = 0
        for start in self._controls.starts(text):
            pieces += text[done:start], self._stand_in(text[start])
            done = start + 1
        return "".join(pieces) + text[done:]

    def reveal(self, text: str) -> str:
        for hidden, shown in self._swaps:
            text = text.replace(hidden, shown)
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            seen = repr(self._context)
            taken = {*seen, *self._stand_ins.values()}
            unused = (stand_in for stand_in in map(chr, _STAND_INS) if stand_in not in taken)
            # Its JSON escape must not occur either, since `reveal` replaces that too.
            free = (stand_in for stand_in in unused if json.dumps(stand_in)[-6:-1] not in seen)
            if (stand_in := next(free, None)) is None:
                raise UsageError("the messages use too many different characters; shorten them")
            self._stand_ins[character] = stand_in
            escaped = json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1]
            self._swaps += (stand_in, character), escaped
        return self._stand_ins[character]
