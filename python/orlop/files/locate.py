"""Turns what the user typed as MODEL into a GGUF file on this machine."""

import os
import re
from pathlib import Path

from orlop.errors import FileError, UsageError
from orlop.files import hub, imports
from orlop.files.choice import models_among
from orlop.files.header import missing_file
from orlop.files.model import model_stem
from orlop.files.remote import Remote
from orlop.progress import Progress, silent

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
                return imports.import_folder(path.parent, progress)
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
    return _from_repository(repository, match["quant"], hf_file)


def repository_of(model: str | os.PathLike[str], found: Path) -> str | None:
    """The repository that `model` names, if `found` is one of its cached files."""
    match = _REPOSITORY.fullmatch(model) if isinstance(model, str) else None
    if match and any(found.is_relative_to(at) for at, _ in hub.snapshots(match["repo"])):
        return match["repo"]
    return None


def _from_repository(
    repository: hub.Repository, quant: str | None, file: str | None
) -> Path | Remote:
    imported = imports.of_repository(repository.name)
    if not quant and not file and os.path.exists(imported):
        return imported
    if found := repository.gguf(quant, file):
        return found if isinstance(found, Path) else Remote(repository, found)
    return imports.import_repository(repository)


def _from_folder(folder: Path, progress: Progress) -> Path:
    if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
        return imports.import_folder(folder, progress)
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


def models_in(folder: Path) -> dict[str, Path]:
    """Each GGUF model by its file's name, or by its subfolder's if it is alone there."""
    # Unrelated models share the folder, so one's name says nothing about another's.
    firsts = (first for path in folder.glob("*") for first in models_among([path.name]))
    found = {model_stem(first): folder / first for first in firsts}
    for inner in filter(os.path.isdir, folder.glob("*")):
        firsts_inside = models_among(path.name for path in inner.glob("*"))
        if len(firsts_inside) > 1:
            found |= {f"{inner.name}/{model_stem(first)}": inner / first for first in firsts_inside}
        elif firsts_inside or any(inner.glob("*.safetensors")):
            found[inner.name] = inner
    return dict(sorted(found.items()))
