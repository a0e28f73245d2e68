"""Finds tensors in safetensors files and reads them in pieces."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from orlop.errors import FileError, UnsupportedError
from orlop.files.foreign import describe_bytes
from orlop.files.importer.sources import read_json, reading

INDEX_FILE = "model.safetensors.index.json"
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
MAX_HEADER_BYTES = 64 << 20
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Stored:
    """A tensor, or a run of its rows, in a file."""

    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.type]

    def rows(self, start: int, count: int) -> "Stored":
        """Rows are counted through all the leading dimensions."""
        offset = self.offset + start * self.shape[-1] * ITEM_BYTES[self.type]
        return replace(self, offset=offset, shape=(count, self.shape[-1]))

    def chunks(self) -> Iterator[bytes]:
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            for done in range(0, self.nbytes, CHUNK_BYTES):
                size = min(CHUNK_BYTES, self.nbytes - done)
                if len(chunk := file.read(size)) < size:
                    raise ValueError("it was cut short while it was being read")
                yield chunk


def weight_files(folder: Path) -> list[str]:
    """Return the names of the files with the weights, which need not be there yet."""
    if not (folder / INDEX_FILE).exists():
        present = sorted(path.name for path in folder.glob("*.safetensors"))
        return present if present and "model.safetensors" not in present else ["model.safetensors"]
    with reading(folder / INDEX_FILE):
        names = sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))
        if not names:
            raise ValueError("it lists no weights")
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a file outside its folder")
        return names


def stored_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in weight_files(folder):
        with reading(folder / name):
            tensors |= _read_header(folder / name)
    return tensors


def _read_header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        start, size_bytes = file.read(256), os.fstat(file.fileno()).st_size
        if start.startswith(b"version https://git-lfs"):
            raise FileError(f"{path} is {describe_bytes(start)}")
        header_bytes = int.from_bytes(start[:8], "little")
        if header_bytes > min(MAX_HEADER_BYTES, size_bytes - 8):
            raise ValueError("it has no whole safetensors header")
        file.seek(8)
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in ITEM_BYTES:
            raise UnsupportedError(
                f"tensor {name!r} of {path} is {entry['dtype']}, and only F32, F16 and BF16 can be "
                "imported; use a GGUF release of the model"
            )
        begin, end = map(int, entry["data_offsets"])
        shape = tuple(map(int, entry["shape"]))
        tensors[name] = tensor = Stored(path, 8 + header_bytes + begin, entry["dtype"], shape)
        if begin < 0 or end - begin != tensor.nbytes:
            raise ValueError(f"the size of tensor {name!r} does not match its shape")
        if tensor.offset + tensor.nbytes > size_bytes:
            raise FileError(f"{path} is cut short; finish the download, or download it again")
    return tensors
