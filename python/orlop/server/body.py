"""Unpacks and parses a request's body, within the limits on its size, values and depth.

Python's JSON parser keeps the GIL until it returns, which stalls every other client. So the values
are counted first, and the parser calls back into Python for those that are slow to build.
"""

import json
import zlib
from typing import Any, NoReturn

from ..cancellation import check_cancelled
from ..errors import UsageError
from .faults import HttpError
from .fields import Fields

MAX_BYTES = 32 << 20
MAX_VALUES = 1 << 20
MAX_KEYS = 300_000
"""A key takes several times as long to build as a value."""
MAX_DEPTH = 128
SLICE_CHARACTERS = 1 << 16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise HttpError(413, f"the body is over {MAX_BYTES >> 20} MiB; send less")


def inflate(data: bytes, max_bytes: int) -> bytes:
    """The result is one byte longer than `max_bytes` if there is more."""
    try:
        return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(data, max_bytes + 1)
    except zlib.error:
        raise UsageError("the body is not gzip or deflate; check Content-Encoding") from None


def parse(data: bytes) -> Fields:
    too_deep = UsageError(f"the JSON is nested over {MAX_DEPTH} deep; flatten it")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_count(text)
        value = json.loads(
            text,
            object_hook=lambda found: found,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
            parse_constant=_not_a_number,
        )
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UsageError(f"the body is not JSON: {error}; send a JSON object") from None
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        check_cancelled()
        nested = [item for item in level if type(item) in (dict, list)]
        if not nested:
            return Fields(value)
        level = [
            each for item in nested for each in (item.values() if type(item) is dict else item)
        ]
    raise too_deep


def _check_count(text: str) -> None:
    """Every key and value follows a bracket, a comma or a colon that is outside any string."""
    if len(text) <= min(MAX_VALUES, MAX_KEYS):
        return
    count, keys, in_string, escape = 0, 0, False, ""
    for start in range(0, len(text), SLICE_CHARACTERS):
        check_cancelled()
        piece = (escape + text[start : start + SLICE_CHARACTERS]).replace("\\\\", "")
        escape = "\\" if piece.endswith("\\") else ""
        runs = piece.replace('\\"', "").split('"')
        outside = "".join(runs[in_string::2])
        count, keys = count + sum(map(outside.count, "[{,:")), keys + outside.count(":")
        in_string ^= len(runs) % 2 == 0
        if count > MAX_VALUES or keys > MAX_KEYS:
            limits = f"{MAX_KEYS:,} keys, or {MAX_VALUES:,} keys and values"
            raise HttpError(413, f"the JSON has over {limits}; send fewer")


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
