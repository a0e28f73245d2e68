"""Tells the weights that orlop fetched for an import from those of other programs."""

import json
from collections import Counter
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

    def outdated_bytes(self, revision: str) -> int:
        """What deleting those of other revisions frees. A file goes with its last hard link."""
        facts = (path.lstat() for path in self._outside(revision))
        links = Counter((each.st_ino, each.st_nlink, each.st_size) for each in facts)
        return sum(size for (_, total, size), found in links.items() if found == total)

    def delete(self, kept_revision: str | None = None) -> None:
        with suppress(OSError):
            hub.delete(self.repository, self._outside(kept_revision))
            if not self.paths():
                self.record.unlink()

    def _outside(self, revision: str | None) -> list[Path]:
        return [path for path in self.paths() if path.parent.name != revision]


def _mark(path: Path) -> str:
    """It names the revision, since a hard link has the time of the file that it was made from."""
    return f"{path.parent.name}/{path.name} {path.lstat().st_mtime_ns}"
