"""Reads the header of a model on Hugging Face with range requests, and none of its weights."""

import tempfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from orlop.errors import DownloadError, Error
from orlop.files import hub
from orlop.files.header import MAX_HEADER_BYTES, read_header
from orlop.files.locate import _REPOSITORY, resolve
from orlop.files.model import ModelFile, open_model
from orlop.progress import Progress, silent

FIRST_REQUEST_BYTES = 1 << 20
GROWTH = 4


class HeaderOnly(ModelFile):
    """A model that can be planned and not run."""

    def read(self, name: str) -> NDArray[np.float32]:
        """Stands in for the small tensors that a Program folds in. No size depends on them."""
        return np.ones(self.tensors[name].shape, np.float32)


def open_header(
    name: str, progress: Progress = silent, hf_file: str | None = None, hf_token: str | None = None
) -> ModelFile | None:
    """None for a repository of safetensors, whose sizes are known only once it is converted."""
    try:
        return open_model(resolve(name, progress=progress, offline=True, hf_file=hf_file))
    except DownloadError:
        match = _REPOSITORY.fullmatch(name)
        if match is None:
            raise
    with tempfile.TemporaryDirectory(prefix="orlop-header-") as folder:
        repository = _Headers(match["repo"], hf_token, progress, Path(folder))
        try:
            path = repository.gguf(match["quant"], hf_file)
            return None if path is None else HeaderOnly(**vars(open_model(path)))
        except Error as error:
            raise type(error)(str(error).replace(folder, repository.name)) from error


class _Headers(hub.Repository):
    """Fetches each file as its header followed by a hole, which the usual reader then checks."""

    def __init__(self, name: str, token: str | None, progress: Progress, folder: Path) -> None:
        super().__init__(name, token, False, progress)
        self._folder = folder

    def fetch(self, files: list[str]) -> Path:
        activity = f"Reading the header of {self.name}"
        for done, file in enumerate(files):
            name = PurePosixPath(file)
            if file not in self.files or name.is_absolute() or ".." in name.parts:
                raise DownloadError(f"{self.name} lacks {file}; use another release")
            self._progress(activity, done, len(files))
            path = self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb", buffering=0) as target:
                self._fetch_header(file, path, target)
        self._progress(activity, len(files), len(files))
        return self._folder

    def _fetch_header(self, file: str, path: Path, target: BinaryIO) -> None:
        start, end, is_gguf = 0, FIRST_REQUEST_BYTES, False
        while True:
            data, size_bytes = self._range(file, start, end)
            is_gguf = is_gguf or data.startswith(b"GGUF")
            target.write(data)
            target.truncate(size_bytes)
            if not is_gguf or end >= min(size_bytes, MAX_HEADER_BYTES):
                return
            try:
                # The hole reads as zeros, so a cut header counts only if the tensors start by now.
                if any(tensor.offset <= end for tensor in read_header(path).tensors):
                    return
            except Error:
                pass
            start, end = end, min(end * GROWTH, MAX_HEADER_BYTES)

    def _range(self, file: str, start: int, end: int) -> tuple[bytes, int]:
        """Those bytes of a file, and its size."""
        from huggingface_hub import hf_hub_url

        from orlop.files.download import open_range

        url = hf_hub_url(self.name, file, revision=self._revision)
        with self._plain_errors(), open_range(url, self._token, start, end) as (size_bytes, pieces):
            return b"".join(pieces), size_bytes
