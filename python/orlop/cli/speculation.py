"""The options of speculation, with llama.cpp's spellings."""

from dataclasses import dataclass
from typing import Annotated

from ..errors import UsageError
from ..options import Drafting
from .options import flags_of, hub_name, option, typed_for


@dataclass(frozen=True)
class Speculation(flags_of(Drafting)):  # type: ignore[misc]
    spec_types: Annotated[
        str | None,
        option(
            "--spec-type",
            metavar="LIST",
            help="Sources of drafts: ngram, draft-mtp, draft-simple or none; else what pays.",
        ),
    ] = None
    draft_model: Annotated[
        str | None,
        option(
            *("-md", "--model-draft", "--spec-draft-model"),
            metavar="MODEL",
            help="A small model of the same family, or a draft (MTP) head.",
        ),
    ] = None
    draft_repo: Annotated[
        str | None,
        option(
            *("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"),
            metavar="REPO",
            help="The same from Hugging Face.",
        ),
    ] = None

    def drafting(self) -> Drafting:
        if self.draft_model is not None and self.draft_repo is not None:
            raise UsageError("the draft model is named twice; give one of -md and -hfd")
        return Drafting.named(
            self.spec_types,
            self.draft_model if self.draft_repo is None else hub_name(self.draft_repo),
            **typed_for(Drafting, self),
        )
