"""Reads the values in a tool call, and passes them on as strict JSON."""

import ast
import json
import math
import re
from collections.abc import Callable, Set
from typing import Any

from orlop.text.formats import to_json
from orlop.text.scanner import SPACES, Scanner, Sink, Step
from orlop.text.schemas import MAX_DEPTH, check_data, type_of

_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r'[^:=,{}\[\]()<"\n]*')
_BARE_TEXT = re.compile(r"[^,{}\[\]()<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_CLOSERS = {"{": "}", "[": "]"}
# Python's parser prints warnings about some other text, which no thread can silence alone.
_PYTHON_DATA = re.compile(
    r"""(?: (?: '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" ) (?!['"])
          | [0-9.]++ (?:[eE][+-]?[0-9]++)?+ (?!\w)
          | True | False | None | [\s,:()\[\]{}+-] )*+""",
    re.VERBOSE | re.DOTALL,
)
_BACKSLASH = re.compile(r"""(\\[\\'"\nabfnrtvxuU0-3])|\\""")


def escaping(sink: Sink) -> Sink:
    """Return a sink for raw text that goes inside a JSON string."""
    return lambda text: sink(to_json(text)[1:-1])


def copy_value(
    scanner: Scanner, sink: Sink, quote: str = "", is_text: Callable[[str], bool] | None = None
) -> Step[bool]:
    """Copy one value, and return whether it was whole. Reading stops at the first fault.

    Slips with one meaning are mended: bare keys, single quotes, `=` for a colon, a last comma,
    Python's constants, and a line break or a lone backslash in a string. With `is_text` the value
    is a call's arguments. They may be in round brackets, and a key for which it holds may have a
    string without quotes.
    """
    closers: list[str] = []
    key: str | None = ""
    while True:
        yield from scanner.span(SPACES)
        if opener := (yield from scanner.take("{", "[", "(" * bool(is_text and not closers))):
            if len(closers) == MAX_DEPTH:
                return False
            closers.append(_CLOSERS.get(opener, ")"))
            sink(opener.replace("(", "{"))
        else:
            bare = bool(is_text and key and len(closers) == 1 and is_text(json.loads(key)))
            if not (yield from _copy_scalar(scanner, sink, quote, bare)):
                return False
        first = bool(opener)
        while closers:
            separated = first or (yield from scanner.expect(","))
            if not (yield from scanner.expect(closers[-1])):
                if not separated:
                    return False
                break
            sink(closers.pop().replace(")", "}"))
            first = False
        else:
            return True
        if (key := "" if closers[-1] == "]" else (yield from read_key(scanner, quote))) is None:
            return False
        sink(("" if first else ", ") + (key and key + ": "))


def read_key(scanner: Scanner, quote: str = "") -> Step[str | None]:
    """Read a key and its colon, and return the key as JSON."""
    yield from scanner.span(SPACES)
    parts: list[str] = []
    if (yield from scanner.ahead(*_PLAIN, quote)):
        whole = yield from _copy_scalar(scanner, parts.append, quote)
    else:
        bare = (yield from scanner.span(_BARE_KEY)).strip()
        whole, parts = bool(bare), [to_json(bare)]
    yield from scanner.span(SPACES)
    return "".join(parts) if whole and (yield from scanner.take(":", "=")) else None


def _copy_scalar(scanner: Scanner, sink: Sink, quote: str, bare: bool = False) -> Step[bool]:
    opener = yield from scanner.take(*_PLAIN, quote)
    if not opener:
        word = (yield from scanner.span(_BARE_TEXT if bare else _WORD)).strip()
        if bare and word not in ("", "null", "None"):
            text = to_json(word)
        else:
            text = word if _is_number(word) else _CONSTANTS.get(word.lower(), "")
        sink(text)
        return bool(text)
    sink('"')
    if opener == quote:
        whole = bool((yield from scanner.until((quote,), escaping(sink))))
    else:
        whole = yield from _copy_escaped(scanner, sink, opener)
    if whole:
        sink('"')
    return whole


def _is_number(word: str) -> bool:
    """One that overflows would be passed on as Infinity, which is not JSON."""
    match = _NUMBER.fullmatch(word)
    return match is not None and (match.lastindex == 1 or math.isfinite(float(word)))


def _copy_escaped(scanner: Scanner, sink: Sink, quote: str) -> Step[bool]:
    raw = escaping(sink)
    while True:
        yield from scanner.span(_PLAIN[quote], raw)
        if (character := (yield from scanner.character())) != "\\":
            return character == quote
        escape = yield from scanner.character()
        while escape[:1] == "u" and len(escape) < 5:
            if not (digit := (yield from scanner.take(*"0123456789abcdefABCDEF"))):
                break
            escape += digit
        valid = len(escape) == 5 or escape in ('"', "\\", "/", "b", "f", "n", "r", "t")
        (sink if valid else raw)(escape if escape == quote == "'" else "\\" + escape)


def strict_json(value: Any) -> str:
    """Raises ValueError for what `copy_value` would not copy. Half a character stays escaped."""
    check_data(value, "a value")
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


def typed(text: str, types: Set[str]) -> str:
    """Return as JSON an unquoted value whose schema allows `types`. No types means any."""
    try:
        value = _literal(text.strip())
        kind, encoded = type_of(value), strict_json(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return to_json(text)
    allowed = kind in types or (kind == "integer" and "number" in types)
    if "string" in types and kind not in ("array", "object"):
        # Where text is allowed too, "none", "1.10" and " 3" are text: no template prints them.
        allowed &= text in (encoded, str(value))
    return encoded if kind != "string" and (allowed or "string" not in types) else to_json(text)


def _literal(text: str) -> Any:
    try:
        return json.loads(_CONSTANTS.get(text.lower(), text), strict=False)
    except ValueError:
        # Some templates show lists and objects as Python prints them, and their models follow.
        if text[:1] not in _CLOSERS or not _PYTHON_DATA.fullmatch(text):
            raise
        return ast.literal_eval(_BACKSLASH.sub(lambda match: match[1] or "\\\\", text))
