"""The strings that a schema allows: lengths, patterns and formats."""

import json
import re
from dataclasses import dataclass

from orlop.text.grammar.compiler import accepts, failure
from orlop.text.grammar.lark import ANY_CHARACTER, MAX_COUNT, escape, repeat

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = (
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?\[\]-]|%{_HEX}{{2}})*"
_GROUP = _HEX + "{1,4}"
_SHORT_IPV6 = (
    (f"({_GROUP}:){{{before}}}:" if before else "::")
    + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"({_GROUP}:){{7}}{_GROUP}", *_SHORT_IPV6]),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}

_ANY = "(?s:.*)"
_ESCAPE = r"\\[pP]\{[^}]*\}|\\u\{[^}]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\."
_TOKEN = re.compile(
    rf"""(?P<set>\[(?:[^]\\]|\\.)*\]) | (?P<count>(?:[*+?]|\{{\d+(?:,\d*)?\}})\??)
    | (?P<open>\((?:\?(?:[a-z]*:|P?<\w+>))?) | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_SET_ITEM = re.compile(
    rf"(\\[dDwWsS]|\\[pP]\{{[^}}]*\}})|({_ESCAPE}|.)(?:-(?!\\[dDwWsSpP])({_ESCAPE}|.))?", re.DOTALL
)
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"}
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z", r"\Z")
_MAX_GROUP_DEPTH = 64


@dataclass(frozen=True)
class Strings:
    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[str, ...] = ()
    """Regular expressions in Rust's syntax. Each must match the whole string."""

    def terminal(self) -> str:
        """Return a terminal for the strings as they are, with no quotes or escapes."""
        length = repeat(ANY_CHARACTER, self.min_length, self.max_length)
        return f"({' & '.join([length, *(f'/{pattern}/' for pattern in self.patterns)])})"

    def json_rule(self) -> str:
        """Only llguidance's own translation of schemas can apply a pattern to escaped text."""
        schema = {
            "type": "string",
            "minLength": min(self.min_length, MAX_COUNT),
            "allOf": [{"pattern": f"^(?:{pattern})$"} for pattern in self.patterns],
            "x-guidance": {"whitespace_flexible": False},
        }
        if self.max_length is not None and self.max_length <= MAX_COUNT:
            schema["maxLength"] = self.max_length
        return f"%json {json.dumps(schema)}"

    def failure(self) -> str:
        """Return "", "empty" if no string fits, or why the patterns cannot be enforced."""
        cause = failure(f"start: {self.json_rule()}")
        return "empty" if "Unsatisfiable" in cause else cause

    def __contains__(self, text: str) -> bool:
        too_long = self.max_length is not None and len(text) > self.max_length
        if too_long or len(text) < self.min_length:
            return False
        return all(matches(pattern, text) for pattern in self.patterns)


def matches(pattern: str, text: str) -> bool:
    return accepts(f"start: /{pattern}/", text)


def whole_match(pattern: str) -> str | None:
    """Turn a schema's pattern, which is JavaScript's and may match anywhere, into one of Rust's.

    Return None if that cannot be done, as for a lookahead, a backreference or `\\b`.
    """
    flags = _FLAGS.match(pattern)
    dot = "(?s:.)" if flags and "s" in flags[1] else r"[^\n\r\x{2028}\x{2029}]"
    groups = [_Group("(?i:" if flags and "i" in flags[1] else "(?:")]
    for match in _TOKEN.finditer(pattern, flags.end() if flags else 0):
        token, items = match[0], groups[-1].branches[-1]
        if match["open"] and len(groups) < _MAX_GROUP_DEPTH:
            groups.append(_Group(token if token.endswith(":") else "(?:"))
        elif token == ")" and groups[1:]:
            groups[-2].branches[-1].append(groups.pop())
        elif token == "|":
            groups[-1].branches.append([])
        elif match["count"] and items:
            # A lazy repetition matches the same strings.
            items[-1] = _write(items[-1]) + token[0] + token[1:].removesuffix("?")
        elif match["count"] or token in ("(", ")", "[", "\\") or match["open"]:
            return None
        elif match["set"]:
            items.append(_character_set(token[1:-1]))
        else:
            items.append(dot if token == "." else token if token in "^$" else _character(token))
    result = _write(groups[0], True, True)
    return None if groups[1:] or failure(f"start: /{result}/") else result


class _Group:
    def __init__(self, opener: str) -> None:
        self.opener = opener
        self.branches: list[list[_Group | str]] = [[]]


def _write(item: _Group | str, first: bool = False, last: bool = False) -> str:
    """Any text may come before the pattern's first item and after its last, but for an anchor."""
    if isinstance(item, str):
        if first and item in _STARTS:
            return _ANY * last
        if last and item in _ENDS:
            return _ANY * first
        return _ANY * first + item + _ANY * last
    branches = (
        "".join(
            _write(part, first and at == 0, last and at == len(branch) - 1)
            for at, part in enumerate(branch)
        )
        if branch
        else _ANY * (first or last)
        for branch in item.branches
    )
    return f"{item.opener}{'|'.join(branches)})"


def _character_set(text: str) -> str:
    if text in ("", "^"):
        return "(?s:.)" if text else r"[^\s\S]"
    negated = text.startswith("^")
    items = (
        _character(named or low) + (high and f"-{_character(high)}")
        for named, low, high in _SET_ITEM.findall(text[negated:])
    )
    return f"[{'^' * negated}{''.join(items)}]"


def _character(token: str) -> str:
    if token == r"\0":
        return r"\x00"
    if len(token) == 1 or (len(token) == 2 and not token[1].isalnum()):
        return escape(token[-1])
    return _CLASSES.get(token, token)
