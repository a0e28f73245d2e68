"""Keeps one GGUF copy of each folder or repository of safetensors."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path

from orlop.files import hub
from orlop.files.atomic import write_text
from orlop.files.cache import build_once, cache_dir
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

    name = repository.name
    log.warning(f"{name} has no GGUF file, so its weights are fetched and converted.")

    def write(target: Path) -> None:
        folder = repository.fetch(["config.json"])
        importer.check_config(folder)
        if small := [file for file in importer.SMALL_FILES if file in repository.files]:
            repository.fetch(small)
        plan = importer.Import(folder, name.partition("/")[2])
        own = fetched_weights(name)
        theirs = {path.name for path in _cached(name) if path not in own}

        def note(path: Path) -> None:
            if path.name not in theirs:
                own.append(path)
                write_text(_record(name), json.dumps([_mark(each) for each in own]))

        repository.fetch(importer.weight_files(folder), note, copy_folder=target.parent)
        plan.write(target, repository.progress)

    imported = build_once(of_repository(name), write)
    with suppress(OSError):
        hub.delete(name, fetched_weights(name))
        _record(name).unlink()
    return imported


def fetched_weights(repository: str) -> list[Path]:
    """Those that are still as orlop fetched them. Another program may have fetched one anew."""
    try:
        marks = json.loads(_record(repository).read_text("utf-8"))
        return [path for path in _cached(repository) if _mark(path) in marks]
    except (OSError, ValueError):
        return []


def _cached(repository: str) -> list[Path]:
    return [folder / file for folder, files in hub.snapshots(repository) for file in files]


def _mark(path: Path) -> str:
    return f"{path.name} {path.stat().st_mtime_ns}"


def _record(repository: str) -> Path:
    """It marks the weights that orlop fetched, and outlasts a kill."""
    return of_repository(repository).with_suffix(".fetched")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _path(name: str) -> Path:
    return cache_dir() / "models" / f"v{IMPORT_FORMAT}" / f"{name}.gguf"
