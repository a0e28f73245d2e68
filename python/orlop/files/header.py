"""Reads the header of one GGUF file.

Every count, length and offset is checked before anything is read or built for it, so a false one
costs little time and no memory.
"""

import itertools
import math
import os
import stat
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from orlop.errors import FileError, UnsupportedError
from orlop.files.foreign import describe_bytes
from orlop.files.metadata import LENGTH, NUMBER_FORMATS, STRING, Metadata, Unbuilt
from orlop.files.tensor_types import TENSOR_TYPES
from orlop.system import file_stamp

# Each limit is well above what a published model needs. docs/formats.md lists them.
MAX_HEADER_BYTES = 64 << 20
MAX_PLAIN_BYTES = 2 << 20
"""For all the values that are not `VOCABULARY_KEYS`, since these are built at once."""
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 14
MAX_NAME_BYTES = 512
MAX_STRINGS = 1 << 21
MAX_NUMBERS = 1 << 21
MAX_DIMENSIONS = 4

VOCABULARY_KEYS = frozenset(
    [f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "scores", "merges")]
    + ["tokenizer.ggml.precompiled_charsmap", "tokenizer.huggingface.json", "tokenizer.rwkv.world"]
)

_U32 = struct.Struct("<I")
_ARRAY = 9
_FIRST_READ_BYTES, _MAX_READ_BYTES = 1 << 12, 1 << 20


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
    stamp: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """Of that file when its header was read. The offset holds only while that stays the same."""


def stamp(facts: os.stat_result) -> tuple[int, ...]:
    """It changes whenever a file is written to or replaced."""
    return file_stamp(facts)


class Header(NamedTuple):
    metadata: Metadata
    tensors: list[TensorInfo]
    size_bytes: int


@dataclass
class Allowance:
    """What is left of the limits. The parts of a split model share one."""

    header_bytes: int = MAX_HEADER_BYTES
    plain_bytes: int = MAX_PLAIN_BYTES
    keys: int = MAX_KEYS
    tensors: int = MAX_TENSORS
    strings: int = MAX_STRINGS
    numbers: int = MAX_NUMBERS


def read_header(path: Path, file_index: int = 0, allowance: Allowance | None = None) -> Header:
    """Read and check one file, giving its tensors `file_index`."""
    try:
        # Checked before opening, since opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileError(f"{path} is not a regular file; name a .gguf file")
        with open(path, "rb") as file:
            return _Parser(path, file, allowance or Allowance()).parse(file_index)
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
    """It reads and does not map, since a mapped file that shrinks would kill the process."""

    def __init__(self, path: Path, file: BinaryIO, allowance: Allowance) -> None:
        self.path = path
        self.file = file
        self.left = allowance
        facts = os.fstat(file.fileno())
        self.size_bytes, self.stamp = facts.st_size, stamp(facts)
        self.data = bytearray(file.read(_FIRST_READ_BYTES))
        self.position = 4

    def parse(self, file_index: int) -> Header:
        if not self.data.startswith(b"GGUF"):
            raise FileError(f"{self.path} is {describe_bytes(bytes(self.data[:256]))}")
        self.check_version()
        tensor_count = self.count("tensors", self.left.tensors)
        key_count = self.count("metadata keys", self.left.keys)
        self.left.tensors -= tensor_count
        self.left.keys -= key_count
        metadata = Metadata()
        for _ in range(key_count):
            key = self.name()
            if key in metadata:
                raise self.damaged(f"the key {key!r} appears twice")
            metadata[key] = self.value(key)
        entries = [self.tensor(file_index) for _ in range(tensor_count)]
        tensors = self.place(entries, metadata.get("general.alignment", 32))
        self.left.header_bytes -= self.position
        del self.data[self.position :]
        return Header(metadata, tensors, self.size_bytes)

    def damaged(self, cause: str) -> FileError:
        return FileError(f"{self.path} is damaged: {cause}; download it again")

    def cut_short(self) -> FileError:
        return FileError(
            f"{self.path} is cut short or damaged: its header runs past the end of the file; "
            "download it again"
        )

    def take(self, size: int) -> int:
        """Step over `size` bytes, which are then in `data`, and return where they start."""
        start = self.position
        self.position = end = start + size
        if end > self.size_bytes:
            raise self.cut_short()
        if end > self.left.header_bytes:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        while end > len(self.data):
            if not (more := self.file.read(min(len(self.data), _MAX_READ_BYTES))):
                raise self.cut_short()
            self.data += more
        return start

    def integer(self, layout: struct.Struct) -> int:
        return int(layout.unpack_from(self.data, self.take(layout.size))[0])

    def count(self, what: str, limit: int, layout: struct.Struct = LENGTH) -> int:
        count = self.integer(layout)
        if count > limit:
            raise self.damaged(f"its header claims {count} {what}")
        return count

    def name(self) -> str:
        """Messages show names, so none may move the terminal's cursor."""
        start = self.take(self.count("bytes in a name", MAX_NAME_BYTES))
        name = self.data[start : self.position].decode(errors="replace")
        if not name.isprintable():
            raise self.damaged(f"the name {name[:40]!r} has control characters")
        return name

    def check_version(self) -> None:
        version = self.integer(_U32)
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{self.path} is big-endian; use the little-endian release")
        if version not in (2, 3):
            raise UnsupportedError(
                f"{self.path} is GGUF version {version}; use a file of version 2 or 3"
            )

    def value(self, key: str) -> object:
        kind, length = self.integer(_U32), None
        if kind == _ARRAY:
            kind = self.integer(_U32)
            limit = self.left.strings if kind == STRING else self.left.numbers
            length = self.count(f"items in {key!r}", max(limit, 0))
        value = Unbuilt(self.data, kind, self.position, length)
        count = 1 if length is None else length
        if kind == STRING:
            self.left.strings -= count
            self.skip_strings(count)
        elif kind in NUMBER_FORMATS:
            self.left.numbers -= count
            self.take(count * struct.calcsize("<" + NUMBER_FORMATS[kind]))
        else:
            raise self.damaged(f"the key {key!r} has the unknown value type {kind}")
        if key in VOCABULARY_KEYS:
            return value
        self.left.plain_bytes -= self.position - value.position
        if self.left.plain_bytes < 0:
            raise self.damaged(f"its values up to {key!r} claim over {MAX_PLAIN_BYTES >> 20} MiB")
        return value.build()

    def skip_strings(self, count: int) -> None:
        data, position, unpack = self.data, self.position, LENGTH.unpack_from
        last = len(data) - 8
        for _ in range(count):
            if position > last:
                self.take(position + 8 - self.position)
                last = len(data) - 8
            position += 8 + unpack(data, position)[0]
        self.take(position - self.position)

    def tensor(self, file_index: int) -> TensorInfo:
        """A row of the tensor table. Its offset counts from the end of the header."""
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
        return TensorInfo(name, kind.name, shape, file_index, offset, nbytes, self.stamp)

    def place(self, entries: list[TensorInfo], alignment: object) -> list[TensorInfo]:
        """Check that the tensors lie apart and inside the file, and make offsets absolute."""
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged("general.alignment is not a power of two")
        if not entries:
            return []
        start = -(-self.position // alignment) * alignment
        ordered = sorted(entries, key=lambda entry: (entry.offset, entry.nbytes, entry.name))
        for entry in ordered:
            if entry.offset % alignment:
                raise self.damaged(f"tensor {entry.name!r} is not aligned to {alignment} bytes")
        for first, second in itertools.pairwise(ordered):
            if first.offset + first.nbytes > second.offset:
                raise self.damaged(f"tensors {first.name!r:.99} and {second.name!r:.99} overlap")
        needed_bytes = start + ordered[-1].offset + ordered[-1].nbytes
        if needed_bytes > self.size_bytes:
            raise FileError(
                f"{self.path} is cut short: it has {self.size_bytes:,} of {needed_bytes:,} bytes; "
                "finish the download, or download it again"
            )
        return [replace(entry, offset=start + entry.offset) for entry in entries]
