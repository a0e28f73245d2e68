"""Reads the small files of a model folder, and blames them for what goes wrong."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orlop.errors import FileError

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a missing key or a value of the wrong kind as a fault of `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; download it again") from error
    except (*_MALFORMED, struct.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise FileError(f"{path} is damaged: {cause}; download it again") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = path.read_bytes()
        if content.startswith(b"version https://git-lfs"):
            raise FileError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
        value = json.loads(content)
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return value
