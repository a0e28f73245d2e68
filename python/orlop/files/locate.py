"""Turns what the user typed as MODEL into a GGUF file on this machine."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from orlop.errors import FileError, UsageError
from orlop.files import hub
from orlop.files.cache import build_once, cache_dir
from orlop.files.choice import models_among
from orlop.files.header import missing_file
from orlop.files.remote import Remote
from orlop.progress import Progress, silent

log = logging.getLogger("orlop")

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPORT_FORMAT = 1
"""Part of the name of each imported file. Raise it when the importer's output changes."""

_REPOSITORY = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".ggml", ".safetensors", ".bin", ".json", ".pt", ".pth")


def resolve(
    model: str | os.PathLike[str],
    *,
    progress: Progress = silent,
    offline: bool = False,
    hf_file: str | None = None,
    hf_token: str | None = None,
) -> Path:
    """Return the GGUF file for a path or `user/repo[:quant]`, fetching or importing it once."""
    found = locate(model, progress, offline, hf_file, hf_token)
    return found.fetch() if isinstance(found, Remote) else found


def locate(
    model: str | os.PathLike[str],
    progress: Progress = silent,
    offline: bool = False,
    hf_file: str | None = None,
    hf_token: str | None = None,
) -> Path | Remote:
    if not os.fspath(model):
        raise UsageError("the model's name is empty; name a .gguf file, a folder or user/repo")
    path = Path(os.path.expanduser(model))
    match = _REPOSITORY.fullmatch(model) if isinstance(model, str) else None
    if hf_file and not match:
        raise UsageError(f"{model} is not a repository to take {hf_file} from; name user/repo")
    if not hf_file:
        if os.path.isdir(path):
            return _from_folder(path, progress)
        if os.path.exists(path):
            if path.suffix == ".safetensors" and path.with_name("config.json").exists():
                return _import_folder(path.parent, progress)
            return path
    if not match or os.path.islink(path):
        raise missing_file(path)
    if not (match["host"] or match["quant"] or hf_file):
        if path.suffix.lower() in _FILE_SUFFIXES:
            raise missing_file(path)
        if os.path.isdir(path.parent):
            raise FileError(
                f"{path} does not exist; check the path, or write hf.co/{model} for the repository"
            )
    repository = hub.Repository(match["repo"], hf_token, offline, progress)
    return _from_repository(repository, match["quant"], hf_file, progress)


def _from_repository(
    repository: hub.Repository, quant: str | None, file: str | None, progress: Progress
) -> Path | Remote:
    imported = _import_path(repository.name.replace("/", "--"))
    if not quant and not file and os.path.exists(imported):
        return imported
    if found := repository.gguf(quant, file):
        return found if isinstance(found, Path) else Remote(repository, found)
    log.warning(f"{repository.name} has no GGUF file, so its weights are fetched and converted.")

    from orlop.files import importer

    def write(target: Path) -> None:
        folder = repository.fetch(["config.json"])
        importer.check_config(folder)
        repository.fetch([name for name in importer.SMALL_FILES if name in repository.files])
        plan = importer.Import(folder, repository.name.partition("/")[2])
        repository.fetch(importer.weight_files(folder))
        plan.write(target, progress)

    return build_once(imported, write)


def _from_folder(folder: Path, progress: Progress) -> Path:
    if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
        return _import_folder(folder, progress)
    if (folder / "adapter_config.json").exists():
        raise FileError(f"{folder} is a LoRA adapter; merge it into its base model and name that")
    models = models_among(path.name for path in folder.glob("*.gguf"))
    if len(models) == 1:
        return folder / models[0]
    if models:
        raise FileError(f"{folder} holds {len(models)} models; name one, such as {models[0]}")
    raise FileError(
        f"{folder} holds no .gguf file and no safetensors with a config.json; name the model's file"
    )


def _import_folder(folder: Path, progress: Progress) -> Path:
    from orlop.files import importer

    folder = folder.resolve()
    # A snapshot in the Hugging Face cache is named by its hash.
    name = folder.parents[1].name.split("--")[-1] if folder.match("snapshots/*") else folder.name
    facts = {path.name: path.stat() for path in importer.source_files(folder)}
    stamps = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in facts.items()]
    place = _digest(str(folder))
    imported = _import_path(f"{name[:48]}-{place}-{_digest(stamps)}")

    def write(target: Path) -> None:
        plan = importer.Import(folder, name)
        # Nothing leads to an earlier import of this folder any more, and its space may be needed.
        for earlier in imported.parent.glob(f"*-{place}-*.gguf"):
            with suppress(OSError):
                earlier.unlink()
        plan.write(target, progress)

    return build_once(imported, write)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _import_path(name: str) -> Path:
    return cache_dir() / "models" / f"v{IMPORT_FORMAT}" / f"{name}.gguf"
