"""Where orlop keeps what it can make again."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from orlop.errors import FileError
from orlop.files.atomic import replacing

log = logging.getLogger("orlop")


def cache_dir() -> Path:
    """Return `$ORLOP_CACHE`, or else the platform's cache folder. It may not exist yet."""
    if chosen := os.environ.get("ORLOP_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("orlop", appauthor=False)


def keep(target: Path, content: bytes) -> None:
    """Store what is quick to make again. A cache that cannot be written only costs time."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            draft.write_bytes(content)
    except OSError as error:
        _warn_unwritable(target.parent, error.strerror)


def keep_checked(target: Path, content: bytes) -> None:
    keep(target, hashlib.sha256(content).digest() + content)


def read_checked(path: Path) -> bytes:
    """What `keep_checked` stored, or nothing if the file is missing or damaged."""
    with suppress(OSError), path.open("rb") as file:
        digest, content = file.read(hashlib.sha256().digest_size), file.read()
        if hashlib.sha256(content).digest() == digest:
            return content
    return b""


@cache
def _warn_unwritable(folder: Path, cause: str) -> None:
    log.warning(
        f"Cannot write to {folder} ({cause}), so each start is slower; "
        "set ORLOP_CACHE to another folder."
    )


@contextmanager
def exclusive(lock_path: Path, target: Path) -> Iterator[None]:
    """Wait for any other process that is writing `target`."""
    from filelock import FileLock, Timeout

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.warning(f"Waiting for another process, which is writing {target}.")
        held = lock.acquire()
    with held:
        yield


def build_once(target: Path, write: Callable[[Path], None]) -> Path:
    """Create `target` with `write` unless it exists. Nobody ever sees a part of it."""
    if os.path.exists(target):
        return target
    try:
        with exclusive(target.with_name(target.name + ".lock"), target):
            if not target.exists():
                with replacing(target) as draft:
                    write(draft)
    except OSError as error:
        raise FileError(
            f"cannot write {target}: {error.strerror}; free some space, "
            "or set ORLOP_CACHE to another folder"
        ) from error
    return target
