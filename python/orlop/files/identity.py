"""Tells one model's weights from another's, so that nothing computed from one serves the other."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from orlop.errors import FileError
from orlop.files.cache import cache_dir, keep
from orlop.files.header import TensorInfo, stamp
from orlop.files.model import ModelFile

PIECE_BYTES = 8 << 20
READERS = 4
SAMPLE_BYTES = 256


def check_unchanged(file: ModelFile) -> None:
    """Raises FileError if a part is no longer the file whose header was read."""
    for index, then in _stamps(file):
        with suppress(OSError):
            if stamp(file.paths[index].stat()) == then:
                continue
        raise FileError(f"{file.paths[index]} has changed since it was opened; load it again")


def _stamps(file: ModelFile) -> list[tuple[int, tuple[int, ...]]]:
    return sorted({(tensor.file, tensor.stamp) for tensor in file.tensors.values()})


def weights_digest(file: ModelFile) -> bytes:
    """A SHA-256 of every tensor. It reads the whole model, so it is kept until the file changes."""
    check_unchanged(file)
    path = cache_dir() / "digests" / hashlib.sha256(repr(_stamps(file)).encode()).hexdigest()[:32]
    digest = hashlib.sha256()
    with suppress(OSError):
        if len(known := path.read_bytes()) == digest.digest_size:
            return known
    with ThreadPoolExecutor(READERS) as pool:
        tensors = [file.tensors[name] for name in sorted(file.tensors)]
        digest.update(b"".join(pool.map(partial(_tensor_digest, file), tensors)))
    check_unchanged(file)
    keep(path, digest.digest())
    return digest.digest()


def _tensor_digest(file: ModelFile, tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256(f"{tensor.name} {tensor.type} {tensor.shape}".encode())
    with file.paths[tensor.file].open("rb") as source:
        source.seek(tensor.offset)
        for start in range(0, tensor.nbytes, PIECE_BYTES):
            digest.update(source.read(min(PIECE_BYTES, tensor.nbytes - start)))
    return digest.digest()


def weight_samples(file: ModelFile) -> bytes:
    """Each tensor's name and a few of its bytes, which identify a model in a slot file 1."""
    samples = []
    for name, tensor in sorted(file.tensors.items()):
        with file.paths[tensor.file].open("rb", buffering=0) as source:
            source.seek(tensor.offset + tensor.nbytes // 2)
            samples.append(name.encode() + source.read(min(SAMPLE_BYTES, tensor.nbytes // 2)))
    check_unchanged(file)
    return b"".join(samples)
