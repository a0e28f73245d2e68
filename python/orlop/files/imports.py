"""Keeps one GGUF copy of each folder or repository of safetensors."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from orlop.files import hub
from orlop.files.atomic import remove_abandoned
from orlop.files.cache import build_once, cache_dir
from orlop.files.fetched import FetchedWeights
from orlop.progress import Progress

log = logging.getLogger("orlop")

IMPORT_FORMAT = 1
"""Part of the name of each imported file. Raise it when the importer's output changes."""


def existing() -> list[Path]:
    return sorted((cache_dir() / "models").glob("v*/*.gguf"))


def of_folder(folder: Path) -> list[Path]:
    return [path for path in existing() if f"-{_digest(str(folder))}-" in path.name]


def of_repository(name: str) -> Path:
    """It may not exist yet."""
    return _path(name.replace("/", "--"))


def repository_of(path: Path) -> str | None:
    return path.stem.replace("--", "/") if "--" in path.stem else None


def import_folder(folder: Path, progress: Progress) -> Path:
    from orlop.files import importer

    folder = folder.resolve()
    # A snapshot in the Hugging Face cache is named by its hash.
    name = folder.parents[1].name.split("--")[-1] if folder.match("snapshots/*") else folder.name
    facts = {path.name: path.stat() for path in importer.source_files(folder)}
    stamps = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in facts.items()]

    def write(target: Path) -> None:
        plan = importer.Import(folder, name)
        plan.check_weights()
        # Nothing leads to an earlier import of this folder any more, and its space may be needed.
        for earlier in of_folder(folder):
            with suppress(OSError):
                earlier.unlink()
        plan.write(target, progress)

    label = "-".join(filter(None, name[:48].split("-")))
    return build_once(_path(f"{label or 'model'}-{_digest(str(folder))}-{_digest(stamps)}"), write)


def import_repository(repository: hub.Repository) -> Path:
    """Weights that were downloaded for the import are deleted after it, and any others are kept."""
    from orlop.files import importer

    name, fetched = repository.name, fetched_weights(repository.name)
    log.warning(f"{name} has no GGUF file, so its weights are fetched and converted.")

    def write(target: Path) -> None:
        folder = repository.fetch(["config.json"])
        importer.check_config(folder)
        if small := [file for file in importer.SMALL_FILES if file in repository.files]:
            repository.fetch(small)
        plan = importer.Import(folder, name.partition("/")[2])
        repository.fetch(importer.weight_files(folder), fetched)
        plan.write(target, repository.progress)

    imported = build_once(of_repository(name), write)
    fetched.delete()
    return imported


def fetched_weights(repository: str) -> FetchedWeights:
    return FetchedWeights(repository, of_repository(repository).with_suffix(".fetched"))


def remove_unfinished() -> None:
    """An import that was killed cannot go on where it stopped."""
    remove_abandoned(_folder())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _path(name: str) -> Path:
    return _folder() / f"{name}.gguf"


def _folder() -> Path:
    return cache_dir() / "models" / f"v{IMPORT_FORMAT}"
