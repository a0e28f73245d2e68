"""Keeps a command from writing over what cannot be its own earlier output."""

import codecs
import os
from contextlib import suppress
from pathlib import Path

import typer

from ..errors import UsageError
from ..paths import user_path
from .terminal import notice

SNIFFED_BYTES = 64
_TEXT_WITH_ZEROS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def output_path(invocation: typer.Context, parameter: str) -> Path | None:
    """The file that an option names for writing. An existing one must be text, and no input."""
    others = dict(invocation.params)
    if (given := others.pop(parameter)) is None:
        return None
    path = user_path(given)
    if problem := os.path.isfile(path) and _worth_keeping(path, list(others.values())):
        raise UsageError(f"{path} is {problem}, so it is not written to; name another file")
    return path


def write_output(path: Path, text: str) -> None:
    from ..files.atomic import write_text

    try:
        write_text(path, text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file") from error
    notice(f"Wrote {path}.")


def _worth_keeping(path: Path, arguments: list[object]) -> str | None:
    # Models, their parts and slot files all have zero bytes in their first few fields.
    with suppress(OSError), path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
        if b"\0" in start and not start.startswith(_TEXT_WITH_ZEROS):
            return "a model or other binary data"
    named = (user_path(each) for each in arguments if isinstance(each, str | Path))
    inputs = (file for each in named if os.path.exists(each) for file in _inputs(each))
    return "read by this command" if any(map(path.samefile, inputs)) else None


def _inputs(named: Path) -> list[Path]:
    folder = named.parent if named.suffix == ".safetensors" else named
    if not (folder / "config.json").is_file():
        return [named]
    from ..files.importer import source_files

    return source_files(folder)
