"""What the user asks of speculation."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Self

from ..errors import UsageError
from .declare import Options, option, zero_is_unset
from .parsers import layer_ceiling

log = logging.getLogger("orlop")

MIN_CONTEXT = 64
"""A drafter with less room than this for a sequence leaves it alone."""
MAX_TOKENS = 15
NONE, MODEL, NEXTN, LOOKUP = "none", "draft-simple", "draft-mtp", "ngram"


@dataclass(frozen=True)
class Drafting(Options):
    lookup: bool = True
    nextn: bool | None = False
    """Whether the model's own block drafts. None leaves it to the planner."""
    model: str | os.PathLike[str] | None = None
    max_tokens: int = option(
        MAX_TOKENS, "--spec-draft-n-max --draft --draft-n --draft-max", "The longest draft."
    )
    min_tokens: int = option(
        0, "--spec-draft-n-min --draft-min --draft-n-min", "The shortest draft that is checked."
    )
    min_probability: float = option(
        0.0,
        "--spec-draft-p-min --draft-p-min",
        "The drafter stops when it is less sure.",
        kind=float,
        metavar="P",
    )
    context: int | None = option(
        None,
        "-cd --ctx-size-draft",
        "Tokens of the drafter's KV, for all sequences.",
        label="the drafter's context",
        low=MIN_CONTEXT,
        parse=zero_is_unset,
        typed_default=0,
    )
    on_cpu: bool = option(
        False,
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
        "0 runs the drafter on the CPU.",
        kind=str,
        parse=lambda typed: layer_ceiling(typed, "-ngld") == 0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.min_probability <= 1:
            raise UsageError(f"--spec-draft-p-min is {self.min_probability}; give 0 to 1")

    @classmethod
    def named(cls, types: str | None, model: str | os.PathLike[str] | None, **limits: Any) -> Self:
        """`types` is a list of llama.cpp's names. Without one, all that pays is used."""
        if not isinstance(types, str | None):
            raise UsageError(f"spec_type is {types!r}; give a string, such as '{LOOKUP},{NEXTN}'")
        if limits.get("max_tokens") == 0:
            return cls(lookup=False, **limits)
        if types is None:
            return cls(nextn=None, model=model, **limits)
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
