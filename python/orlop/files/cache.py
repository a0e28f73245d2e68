"""Where orlop keeps what it can make again."""

import os
from collections.abc import Callable
from pathlib import Path

from orlop.errors import FileError


def cache_dir() -> Path:
    """Return `$ORLOP_CACHE`, or else the platform's cache folder. It may not exist yet."""
    if chosen := os.environ.get("ORLOP_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("orlop", appauthor=False)


def build_once(target: Path, write: Callable[[Path], None]) -> Path:
    """Create `target` with `write` unless it exists. Nobody ever sees a part of it."""
    if os.path.exists(target):
        return target
    from filelock import FileLock

    # The lock's holder alone uses this name, so what a killed process left is overwritten.
    partial = target.with_name(target.name + ".partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(target.name + ".lock")):
            if not target.exists():
                try:
                    write(partial)
                    with partial.open("rb+") as file:
                        os.fsync(file.fileno())
                    partial.replace(target)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            f"cannot write {target}: {error.strerror}; free some space, "
            "or set ORLOP_CACHE to another folder"
        ) from error
    return target
