"""Keeps a client's text from acting as marker tokens, such as those that end a turn or open a call.

Before rendering, each bracket that a marker starts with is swapped for a character that occurs
nowhere else, so no way of joining or cutting the text can make a marker of it. The brackets are
swapped back once the template's own markers have been found.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from orlop.errors import UsageError
from orlop.text.special import BRACKETS, any_of

_STAND_INS = range(0x20000, 0x2A6D0)  # rare ideographs, which are printable and have no case
_SWITCH_IN_PATH = r"/(?:(?<=\S/)(?:no_)?think|(?:no_)?think(?:[\w/-]|\.\w))"


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a deep copy of JSON-like data with `change` applied to each string and key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


class MarkerTexts:
    """What must be hidden to break every marker of a vocabulary."""

    def __init__(self, markers: Iterable[str], switches: bool) -> None:
        """With `switches`, also finds the paths that a template would take for `/think`."""
        firsts = {text: next((c for c in text if c in BRACKETS), "") for text in markers}
        self.brackets = sorted(set(firsts.values()) - {""})
        words = [text for text, bracket in firsts.items() if not bracket]
        patterns = [any_of(words).pattern] * bool(words) + [_SWITCH_IN_PATH] * switches
        self.others = re.compile(f"(?s:(?={'|'.join(patterns)}).)") if patterns else None
        """Matches the first character of whatever has no bracket."""


class Mask:
    """The swaps of one rendering. `context` is everything that the output can be made from."""

    def __init__(self, markers: MarkerTexts, context: Any) -> None:
        self._markers = markers
        self._unused = _unused_characters(context)
        self._stand_ins: dict[str, str] = {}
        self._swaps: list[tuple[str, str]] = []

    def hide(self, text: str) -> str:
        for bracket in self._markers.brackets:
            if bracket in text:
                text = text.replace(bracket, self._stand_in(bracket))
        if others := self._markers.others:
            text = others.sub(lambda match: self._stand_in(match[0]), text)
        return text

    def disguise(self, word: str) -> str:
        """Return a word that no template knows, and that the prompt shows as `word`."""
        return word + self._stand_in("")

    def reveal(self, text: str) -> str:
        for hidden, shown in self._swaps:
            text = text.replace(hidden, shown)
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            if (stand_in := next(self._unused, None)) is None:
                raise UsageError("the messages use too many different characters; shorten them")
            self._stand_ins[character] = stand_in
            escaped = json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1]
            self._swaps += (stand_in, character), escaped
        return self._stand_ins[character]


def _unused_characters(context: Any) -> Iterator[str]:
    seen = repr(context)
    taken = set(re.findall("[\U00020000-\U0002a6cf]", seen))
    # A character's JSON escape must not occur either, since `reveal` replaces that too.
    escapes = set(re.findall("ud[c-f][0-9a-f]{2}", seen))
    for character in map(chr, _STAND_INS):
        if character not in taken and json.dumps(character)[-6:-1] not in escapes:
            yield character
