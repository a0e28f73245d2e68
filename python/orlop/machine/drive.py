"""The read rate of the drive that holds a model. It is measured once for each file system."""

import contextlib
import hashlib
import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from .. import _core
from ..errors import Error, FileError
from ..files.cache import cache_dir, keep
from ..paths import user_path


def known_gbs(paths: Iterable[Path]) -> float | None:
    """The slowest of these files' drives, if all have been measured."""
    try:
        rates = [float(record.read_bytes()) for record in _records(paths)]
    except (OSError, ValueError):
        return None
    return min(rates) if rates and all(0 < gbs < math.inf for gbs in rates) else None


def measure_gbs(paths: Iterable[Path]) -> float | None:
    """The slowest of these files' drives. None if they cannot be read, or are too small to tell."""
    rates = []
    with contextlib.suppress(OSError, Error):
        for record, path in _records(paths).items():
            if gbs := _core.measure_disk(str(path)):
                keep(record, repr(gbs).encode())
                rates.append(gbs)
    return min(rates, default=None)


def measure_anew(file: Path | None) -> tuple[Path, float] | None:
    """The drive of this file, or else of the largest cached model, with the file that was read.

    Every other drive is measured again when a model next needs it.
    """
    if file is None:
        from ..files.inventory import cached_models

        paths = (path for model in cached_models() for path in model.paths if path.is_file())
        file = max(paths, key=lambda path: path.stat().st_size, default=None)
    elif not (file := user_path(file)).is_file():
        raise FileError(f"{file} is not a file; name a model on the drive to measure")
    shutil.rmtree(_folder(), ignore_errors=True)
    return (file, gbs) if file and (gbs := measure_gbs([file])) else None


def _folder() -> Path:
    return cache_dir() / "probe" / "drives"


def _records(paths: Iterable[Path]) -> dict[Path, Path]:
    """For each file system, where its rate is kept, and the largest of the files on it."""
    records = {}
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        # Another drive may get the same device number after a reboot, but hardly the same size.
        identity = (path.stat().st_dev, shutil.disk_usage(path).total)
        records[_folder() / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]] = path
    return records
