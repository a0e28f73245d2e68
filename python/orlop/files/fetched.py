"""Tells the weights that orlop fetched for an import from those of other programs."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orlop.files import hub
from orlop.files.atomic import write_text


@dataclass(frozen=True)
class FetchedWeights:
    repository: str
    record: Path
    """It lies beside the import, and outlasts a kill."""

    def paths(self) -> list[Path]:
        """Those that are still as orlop left them. Another program may have fetched one anew."""
        cached = (at / file for at, files in hub.snapshots(self.repository) for file in files)
        try:
            marks = json.loads(self.record.read_text("utf-8"))
            return [path for path in cached if _mark(path) in marks]
        except (OSError, ValueError):
            return []

    def add(self, path: Path) -> None:
        write_text(self.record, json.dumps([_mark(each) for each in (*self.paths(), path)]))

    def delete(self, kept_revision: str | None = None) -> None:
        with suppress(OSError):
            unwanted = [path for path in self.paths() if path.parent.name != kept_revision]
            hub.delete(self.repository, unwanted)
            if not self.paths():
                self.record.unlink()


def _mark(path: Path) -> str:
    """It names the revision, since a hard link has the time of the file that it was made from."""
    return f"{path.parent.name}/{path.name} {path.lstat().st_mtime_ns}"
