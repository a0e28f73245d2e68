"""Paths as users type them."""

import os
from pathlib import Path

from .errors import UsageError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"{path!r} is not a path; name a file")
    return Path(os.path.expanduser(path))
