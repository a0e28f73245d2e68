"""What the user asks of speculation."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Self

from ..errors import UsageError
from ..files import ModelFile

log = logging.getLogger("orlop")

MIN_CONTEXT = 64
"""A drafter with less room than this for a sequence leaves it alone."""
MAX_TOKENS = 15
MIN_SHARED = 0.95
"""Sizes of one family differ in padding and in a few special tokens."""
NONE, MODEL, NEXTN, LOOKUP = "none", "draft-simple", "draft-mtp", "ngram"


@dataclass(frozen=True)
class Drafting:
    lookup: bool = True
    nextn: bool = False
    model: str | os.PathLike[str] | None = None
    max_tokens: int = MAX_TOKENS
    min_tokens: int = 0
    """A shorter draft is dropped."""
    min_probability: float = 0.0
    """A drafter stops before a token of which it is less sure."""
    context: int | None = None
    """The drafter's KV, for all sequences together."""
    on_cpu: bool = False

    def __post_init__(self) -> None:
        for label, value, least in (
            ("--spec-draft-n-max", self.max_tokens, 0),
            ("--spec-draft-n-min", self.min_tokens, 0),
            ("the drafter's context (-cd)", self.context, MIN_CONTEXT),
        ):
            if value is not None and not least <= value < 1 << 30:
                raise UsageError(f"{label} is {value}; give a whole number from {least}")
        if not 0 <= self.min_probability <= 1:
            raise UsageError(f"--spec-draft-p-min is {self.min_probability}; give 0 to 1")
        if self.nextn and self.model is not None:
            raise UsageError(
                f"--spec-type {NEXTN} drafts with the model's own block; leave out -md"
            )

    @classmethod
    def named(cls, types: str | None, model: str | os.PathLike[str] | None, **limits: Any) -> Self:
        """`types` is a list of llama.cpp's names. Without one, lookup and any draft model work."""
        if not isinstance(types, str | None):
            raise UsageError(f"spec_type is {types!r}; give a string, such as '{LOOKUP},{NEXTN}'")
        if limits.get("max_tokens") == 0:
            return cls(lookup=False, **limits)
        if types is None:
            return cls(model=model, **limits)
        names = {name.strip() for name in types.split(",")}
        lookups = {name for name in names if name.partition("-")[0] == LOOKUP}
        for name in sorted(names - lookups - {NONE, MODEL, NEXTN}):
            log.warning(
                f"--spec-type {name} is skipped: orlop drafts by {LOOKUP}, {NEXTN} or {MODEL}."
            )
        if MODEL in names and model is None:
            raise UsageError(f"--spec-type {MODEL} needs a draft model; name one with -md")
        if model is not None and not names & {MODEL, NEXTN} and not lookups:
            log.warning(f"The draft model is not loaded, because --spec-type lacks {MODEL}.")
            model = None
        return cls(bool(lookups), NEXTN in names, model, **limits)


def check_vocabularies(model: ModelFile, drafter: ModelFile) -> None:
    """Another vocabulary could not change a reply, but its drafts would never be right."""
    ours, theirs = (file.metadata.get("tokenizer.ggml.tokens", ()) for file in (model, drafter))
    shared = sum(a == b for a, b in zip(ours, theirs, strict=False))
    if shared < MIN_SHARED * max(len(ours), len(theirs)):
        raise UsageError(
            f"the draft model {drafter.name} has another vocabulary than {model.name}; "
            "use a small model of the same family"
        )
