"""Writes a file so that nobody ever sees a part of it, even after a kill or a power cut."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DRAFTS = ".orlop-*.partial"


@contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `target` if the block ends well."""
    _remove_abandoned(target.parent)
    draft = target.parent / _DRAFTS.replace("*", os.urandom(8).hex())
    try:
        with open(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "rb") as held:
            # Where files cannot be locked, nobody can find the draft abandoned either.
            with suppress(OSError):
                fcntl.flock(held, fcntl.LOCK_EX)
            yield draft
            os.fsync(held)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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


def _remove_abandoned(folder: Path) -> None:
    """A writer locks its draft before the first byte, and the lock ends with its process."""
    for draft in folder.glob(_DRAFTS):
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(draft, flags), "rb") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()
