"""The options of speculation, with llama.cpp's spellings."""

from dataclasses import dataclass

from ..errors import UsageError
from ..options import Drafting
from ..options.declare import option
from .options import flags_of, hub_name, typed_for


@dataclass(frozen=True)
class Speculation(flags_of(Drafting)):  # type: ignore[misc]
    spec_types: str | None = option(
        None,
        "--spec-type",
        "Sources of drafts: ngram, draft-mtp, draft-simple or none; else what pays.",
        metavar="LIST",
    )
    draft_model: str | None = option(
        None,
        "-md --model-draft --spec-draft-model",
        "A small model of the same family, or a draft (MTP) head.",
        metavar="MODEL",
    )
    draft_repo: str | None = option(
        None,
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "The same from Hugging Face.",
        metavar="REPO",
    )

    def drafting(self) -> Drafting:
        if self.draft_model is not None and self.draft_repo is not None:
            raise UsageError("the draft model is named twice; give one of -md and -hfd")
        return Drafting.named(
            self.spec_types,
            self.draft_model if self.draft_repo is None else hub_name(self.draft_repo),
            **typed_for(Drafting, self),
        )
