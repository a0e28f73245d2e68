"""A model's file and its Program, with those of its drafter."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from .. import models
from ..errors import UsageError
from ..files import ModelFile, open_model
from ..files.identity import check_unchanged
from ..files.locate import locate
from ..files.remote import Remote
from ..options.drafting import NEXTN, Drafting
from ..progress import Progress, silent
from ..runtime import DryRun, Settings

log = logging.getLogger("orlop")

MIN_SHARED = 0.95
"""Sizes of one family differ in padding and in a few special tokens."""

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    file: ModelFile
    dry_run: DryRun
    drafter: DryRun | None = None
    drafter_file: ModelFile | None = None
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
        check: Callable[[Self], None] = lambda _: None,
    ) -> Self:
        """A GGUF file on Hugging Face is downloaded only if its header builds and passes `check`.

        With `header_only` it stays there, and can only be planned.
        """
        found = locate(checked_name(name), progress, offline, hf_file, hf_token)
        if isinstance(found, Remote):
            header = found.header()
            model = cls(header, DryRun(models.build(header)))
            if header_only:
                return model
            model.dry_run.layer_costs(Settings(context=1, chunk=1))
            check(model)
            found = found.fetch()
        file = open_model(found)
        return cls(file, DryRun(models.build(file)))

    def check_unchanged(self) -> None:
        for file in filter(None, (self.file, self.drafter_file)):
            check_unchanged(file)

    def with_drafter(self, drafting: Drafting, progress: Progress = silent, **how: Any) -> Self:
        """`how` is for `open`."""
        if drafting.model is not None:
            other = self.open(drafting.model, progress, **how)
            _check_vocabularies(self.file, other.file)
            return replace(self, drafter=other.dry_run, drafter_file=other.file)
        if drafting.nextn and (nextn := models.build_nextn(self.file)):
            return replace(self, drafter=DryRun(nextn.program), nextn=nextn)
        if drafting.nextn:
            log.warning(f"--spec-type {NEXTN} is skipped: {self.file.name} has no nextn block.")
        return self


def checked_name(name: File) -> File:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"a file is named by {type(name).__name__}; pass a string or a path")
    return name


def _check_vocabularies(model: ModelFile, drafter: ModelFile) -> None:
    """Another vocabulary could not change a reply, but its drafts would never be right."""
    ours, theirs = (file.metadata.get("tokenizer.ggml.tokens", ()) for file in (model, drafter))
    shared = sum(a == b for a, b in zip(ours, theirs, strict=False))
    if shared < MIN_SHARED * max(len(ours), len(theirs)):
        raise UsageError(
            f"the draft model {drafter.name} has another vocabulary than {model.name}; "
            "use a small model of the same family"
        )
