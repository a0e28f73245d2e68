"""Reads a request's body within the limits on its size, depth and time."""

import asyncio
import json
import zlib
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from ..errors import UsageError
from .faults import HttpError
from .fields import Fields

MOST_BYTES = 32 << 20
MOST_DEPTH = 128
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def _too_large() -> HttpError:
    return HttpError(413, f"the body is over {MOST_BYTES >> 20} MiB; send less")


async def read(request: Request, timeout_s: float | None) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HttpError(415, f"the encoding {encoding!r:.40} is unknown; use gzip, or none")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise _too_large()
    inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
    data, received_bytes = bytearray(), 0
    try:
        async with asyncio.timeout(timeout_s):
            async for chunk in request.stream():
                received_bytes += len(chunk)
                room_bytes = MOST_BYTES + 1 - len(data)
                data += inflater.decompress(chunk, room_bytes) if inflater else chunk
                if max(len(data), received_bytes) > MOST_BYTES:
                    raise _too_large()
    except zlib.error:
        raise UsageError(f"the body is not valid {encoding}; check Content-Encoding") from None
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "the body did not arrive in time; send it again") from None
    return bytes(data)


def parse(data: bytes) -> Fields:
    too_deep = UsageError(f"the JSON is nested over {MOST_DEPTH} deep; flatten it")
    try:
        value = json.loads(data, parse_constant=_not_a_number)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UsageError(f"the body is not JSON: {error}; send a JSON object") from None
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH + 1):
        nested = [item for item in level if type(item) in (dict, list)]
        if not nested:
            return Fields(value)
        level = [
            each for item in nested for each in (item.values() if type(item) is dict else item)
        ]
    raise too_deep


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
