"""A model's file and its Program, with those of its drafter."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Any, Self

from .. import models
from ..errors import UsageError
from ..files import ModelFile, open_model, resolve
from ..files.remote import open_header
from ..progress import Progress, silent
from ..runtime import DryRun
from .drafting import NEXTN, Drafting, check_vocabularies

log = logging.getLogger("orlop")

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    file: ModelFile
    dry_run: DryRun
    drafter: DryRun | None = None
    nextn: models.Nextn | None = None
    """What `drafter` runs, if that is the model's own block."""

    @classmethod
    def open(
        cls,
        name: File,
        progress: Progress = silent,
        *,
        offline: bool = False,
        hf_file: str | None = None,
        hf_token: str | None = None,
        header_only: bool = False,
    ) -> Self:
        """With `header_only`, a GGUF file on Hugging Face stays there, and can only be planned."""
        file = None
        if header_only and not offline and isinstance(name, str):
            file = open_header(name, progress, hf_file, hf_token)
            if file is None:
                log.warning(f"{name} has no GGUF file, so its weights are fetched and converted.")
        if file is None:
            path = resolve(
                checked_name(name),
                progress=progress,
                offline=offline,
                hf_file=hf_file,
                hf_token=hf_token,
            )
            file = open_model(path)
        return cls(file, DryRun(models.build(file)))

    def with_drafter(self, drafting: Drafting, progress: Progress = silent, **how: Any) -> Self:
        """`how` is for `open`."""
        if drafting.model is not None:
            other = self.open(drafting.model, progress, **how)
            check_vocabularies(self.file, other.file)
            return replace(self, drafter=other.dry_run)
        if drafting.nextn and (nextn := models.build_nextn(self.file)):
            return replace(self, drafter=DryRun(nextn.program), nextn=nextn)
        if drafting.nextn:
            log.warning(f"--spec-type {NEXTN} is skipped: {self.file.name} has no nextn block.")
        return self


def checked_name(name: File) -> File:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"a file is named by {type(name).__name__}; pass a string or a path")
    return name
