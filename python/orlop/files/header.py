"""Reads the header of one GGUF file.

The first pass checks every count, length and offset, and builds no long value. Only a header that
passes has its strings and arrays built, so a false count costs little time and no memory.
"""

import itertools
import math
import mmap
import os
import stat
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from orlop.errors import FileError, UnsupportedError
from orlop.files.foreign import describe_bytes
from orlop.files.tensor_types import TENSOR_TYPES

# Each limit is well above what any published model needs.
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 15
MAX_NAME_BYTES = 512
MAX_STRINGS = 1 << 21
MAX_NUMBERS = 1 << 22
MAX_DIMENSIONS = 4

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor is. `shape` is in numpy order, so the row length comes last."""

    name: str
    type: str
    shape: tuple[int, ...]
    file: int
    """Index into `ModelFile.paths`."""
    offset: int
    """Bytes from the start of that file."""
    nbytes: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    size_bytes: int


class _Value(NamedTuple):
    """A metadata value that has been checked but not built. A scalar has no length."""

    kind: int
    position: int
    length: int | None


def read_header(path: Path, file_index: int = 0) -> Header:
    """Read and check one file, giving its tensors `file_index`."""
    try:
        # Checked before opening, since opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileError(f"{path} is not a regular file; name a .gguf file")
        with open(path, "rb") as file:
            start = file.read(256)
            if not start.startswith(b"GGUF"):
                raise FileError(f"{path} is {describe_bytes(start)}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).parse(file_index)
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise FileError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from error


def missing_file(path: Path) -> FileError:
    if os.path.islink(path):
        return FileError(f"{path} links to a file that does not exist; download the model again")
    return FileError(f"{path} does not exist; check the path, or name a repository as user/repo")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.position = 4
        self.strings_left = MAX_STRINGS
        self.numbers_left = MAX_NUMBERS

    def parse(self, file_index: int) -> Header:
        self.check_version()
        tensor_count = self.count("tensors", MAX_TENSORS)
        values: dict[str, _Value] = {}
        for _ in range(self.count("metadata keys", MAX_KEYS)):
            key = self.name()
            if key in values:
                raise self.damaged(f"the key {key!r} appears twice")
            values[key] = self.skip_value(key)
        tensors = [self.tensor(file_index) for _ in range(tensor_count)]
        tensors = self.place(tensors, self.alignment(values.get("general.alignment")))
        return Header({key: self.build(v) for key, v in values.items()}, tensors, len(self.data))

    def damaged(self, cause: str) -> FileError:
        return FileError(f"{self.path} is damaged: {cause}; download it again")

    def take(self, size: int) -> int:
        """Step over `size` bytes and return where they start."""
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise FileError(
                f"{self.path} is cut short or damaged: its header runs past the end of the file; "
                "download it again"
            )
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        return start

    def integer(self, layout: struct.Struct) -> int:
        return int(layout.unpack_from(self.data, self.take(layout.size))[0])

    def count(self, what: str, limit: int, layout: struct.Struct = _U64) -> int:
        count = self.integer(layout)
        if count > limit:
            raise self.damaged(f"its header claims {count} {what}")
        return count

    def name(self) -> str:
        start = self.take(self.count("bytes in a name", MAX_NAME_BYTES))
        return self.data[start : self.position].decode(errors="replace")

    def check_version(self) -> None:
        version = self.integer(_U32)
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{self.path} is big-endian; use the little-endian release")
        if version not in (2, 3):
            raise UnsupportedError(
                f"{self.path} is GGUF version {version}; use a file of version 2 or 3"
            )

    def skip_value(self, key: str) -> _Value:
        kind, length = self.integer(_U32), None
        if kind == _ARRAY:
            kind = self.integer(_U32)
            limit = self.strings_left if kind == _STRING else self.numbers_left
            length = self.count(f"items in {key!r}", max(limit, 0))
        value, count = _Value(kind, self.position, length), 1 if length is None else length
        if kind == _STRING:
            self.strings_left -= count
            self.skip_strings(count)
        elif kind in _NUMBER_FORMATS:
            self.numbers_left -= count
            self.take(count * struct.calcsize("<" + _NUMBER_FORMATS[kind]))
        else:
            raise self.damaged(f"the key {key!r} has the unknown value type {kind}")
        return value

    def skip_strings(self, count: int) -> None:
        data, position, unpack = self.data, self.position, _U64.unpack_from
        last = min(len(data), MAX_HEADER_BYTES) - 8
        for _ in range(count):
            if position > last:
                position += 8
                break
            position += 8 + unpack(data, position)[0]
        self.take(position - self.position)

    def build(self, value: _Value) -> Any:
        data, position, unpack = self.data, value.position, _U64.unpack_from
        count = 1 if value.length is None else value.length
        if value.kind == _STRING:
            items = []
            for _ in range(count):
                start = position + 8
                position = start + unpack(data, position)[0]
                items.append(data[start:position].decode("utf-8", "replace"))
        else:
            layout = f"<{count}{_NUMBER_FORMATS[value.kind]}"
            items = list(struct.unpack_from(layout, data, position))
        return items[0] if value.length is None else items

    def alignment(self, value: _Value | None) -> int:
        if value is None:
            return 32
        alignment = self.build(value) if value.length is None and value.kind != _STRING else None
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged("general.alignment is not a power of two")
        return alignment

    def tensor(self, file_index: int) -> TensorInfo:
        name = self.name()
        rank = self.count(f"dimensions for {name!r}", MAX_DIMENSIONS, _U32)
        *sizes, type_id, offset = struct.unpack_from(
            f"<{rank}QIQ", self.data, self.take(8 * rank + 12)
        )
        shape = tuple(reversed(sizes)) or (1,)
        kind = TENSOR_TYPES.get(type_id)
        if kind is None:
            raise UnsupportedError(
                f"tensor {name!r} of {self.path} has the unknown type id {type_id}; "
                "use a common quantisation such as Q4_K_M or Q8_0"
            )
        if shape[-1] % kind.block_values or max(shape) >= 1 << 48:
            raise self.damaged(f"tensor {name!r} cannot be {kind.name} with the shape {shape}")
        nbytes = math.prod(shape) // kind.block_values * kind.block_bytes
        return TensorInfo(name, kind.name, shape, file_index, offset, nbytes)

    def place(self, tensors: list[TensorInfo], alignment: int) -> list[TensorInfo]:
        """Check that the tensors lie apart and inside the file, and make offsets absolute."""
        if not tensors:
            return []
        start = -(-self.position // alignment) * alignment
        ordered = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))
        for tensor in ordered:
            if tensor.offset % alignment:
                raise self.damaged(f"tensor {tensor.name!r} is not aligned to {alignment} bytes")
        for first, second in itertools.pairwise(ordered):
            if first.offset + first.nbytes > second.offset:
                raise self.damaged(f"tensors {first.name!r} and {second.name!r} overlap")
        needed_bytes = start + ordered[-1].offset + ordered[-1].nbytes
        if needed_bytes > len(self.data):
            raise FileError(
                f"{self.path} is cut short: it has {len(self.data):,} of {needed_bytes:,} bytes; "
                "finish the download, or download it again"
            )
        return [replace(tensor, offset=start + tensor.offset) for tensor in tensors]
