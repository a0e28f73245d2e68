"""Writes a GGUF header exactly as told, which the gguf package's writer is too careful to do."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orlop.files.header import read_header
from orlop.files.tensor_types import TENSOR_TYPES
from orlop.system import resize_with_hole

TYPE_IDS = {kind.name: id for id, kind in TENSOR_TYPES.items()}
STRING, ARRAY = 8, 9
NUMBER_KINDS = {"?": 7, "I": 4, "q": 11, "Q": 10, "d": 12}


@dataclass
class RawHeader:
    """`tensors` has the type and shape of each. They are laid one after another."""

    metadata: dict[str, Any]
    tensors: dict[str, tuple[str, tuple[int, ...]]]

    @classmethod
    def read(cls, path: Path) -> Self:
        header = read_header(path)
        tensors = {each.name: (each.type, each.shape) for each in header.tensors}
        return cls(dict(header.metadata), tensors)

    def encode(self) -> bytes:
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.metadata))]
        parts += (string(key) + value(each) for key, each in self.metadata.items())
        offset = 0
        for name, (type_name, shape) in self.tensors.items():
            id = TYPE_IDS[type_name]
            fields = (len(shape), *(size % 2**64 for size in shape[::-1]), id, offset % 2**64)
            parts += (string(name), struct.pack(f"<I{len(shape)}QIQ", *fields))
            _, block_values, block_bytes = TENSOR_TYPES[id]
            offset += -(-(math.prod(shape) // block_values * block_bytes) // 32) * 32
        return b"".join(parts)


def write_hollow(path: Path, header: bytes, size_bytes: int = 1 << 40) -> Path:
    """All that follows the header is a hole, which takes no room."""
    with path.open("wb") as file:
        file.write(header)
        resize_with_hole(file, size_bytes)
    return path


def string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def value(given: Any) -> bytes:
    """With its type, which for a list suits all of its items. Bytes are taken as both."""
    if isinstance(given, bytes):
        return given
    items = given if isinstance(given, list) else [given]
    types = set(map(type, items))
    if str in types:
        kind, data = STRING, b"".join(string(str(item)) for item in items)
    else:
        if float in types or not all(-(2**63) <= item < 2**64 for item in items):
            code = "d"
        elif min(items, default=0) < 0:
            code = "q" if max(items) < 2**63 else "d"
        else:
            code = "?" if types == {bool} else "I" if max(items, default=0) < 2**32 else "Q"
        kind, data = NUMBER_KINDS[code], struct.pack(f"<{len(items)}{code}", *items)
    if isinstance(given, list):
        return struct.pack("<IIQ", ARRAY, kind, len(items)) + data
    return struct.pack("<I", kind) + data
