"""Writes a file so that nobody ever sees a part of it, even after a kill or a power cut."""

import errno
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DRAFTS = ".orlop-*.partial"


@contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `target` if the block ends well."""
    remove_abandoned(target.parent)
    draft = target.parent / _DRAFTS.replace("*", os.urandom(8).hex())
    target.parent.stat()  # A lock would create the folder if it were missing.
    with _owning(draft):
        draft.touch(mode, exist_ok=False)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file)
        draft.replace(target)


def remove_abandoned(folder: Path) -> None:
    """The drafts of processes that were killed. One that is still being written stays."""
    for draft in folder.glob(_DRAFTS):
        with suppress(OSError), _owning(draft):
            pass


def lack_of_room(folder: Path, needed_bytes: int) -> str | None:
    """If there is a lack, the words for it that follow "needs"."""
    if needed_bytes <= (free_bytes := shutil.disk_usage(folder).free):
        return None
    return f"another {math.ceil(needed_bytes / 1e6):,} MB, and {free_bytes // 10**6:,} MB are free"


def write_text(target: Path, text: str) -> None:
    """For a name that the user gave: a link is followed, and a device or a pipe is written to."""
    real = Path(os.path.realpath(target))
    if target.exists() and not (
        real.is_file() and os.access(real, os.W_OK) and os.access(real.parent, os.W_OK)
    ):
        target.write_text(text, encoding="utf-8")
        return
    with replacing(real) as draft:
        with suppress(FileNotFoundError):
            shutil.copymode(real, draft)
        draft.write_text(text, encoding="utf-8")


@contextmanager
def _owning(draft: Path) -> Iterator[None]:
    """Fails while another process owns the draft. Otherwise the draft is gone afterwards."""
    from filelock import FileLock

    with FileLock(f"{draft}.lock", timeout=0) as lock, ExitStack() as leaving:
        leaving.callback(_remove_lock, lock.lock_file)
        leaving.callback(lock.release)
        leaving.callback(draft.unlink, missing_ok=True)
        yield


def _remove_lock(path: str) -> None:
    # Windows refuses while another process is trying the lock.
    with suppress(FileNotFoundError, PermissionError):
        os.unlink(path)
