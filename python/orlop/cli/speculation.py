"""The options of speculation, with llama.cpp's spellings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from ..errors import UsageError
from .options import hub_name, layer_ceiling, option

if TYPE_CHECKING:
    from ..loading import Drafting


@dataclass(frozen=True)
class Speculation:
    spec_types: Annotated[
        str | None,
        option(
            "--spec-type",
            metavar="LIST",
            help="Sources of drafts: ngram (the default), draft-mtp, draft-simple or none.",
        ),
    ] = None
    draft_model: Annotated[
        str | None,
        option(
            *("-md", "--model-draft", "--spec-draft-model"),
            metavar="MODEL",
            help="A small model of the same family, to draft with.",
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
    draft_gpu_layers: Annotated[
        str | None,
        option(
            *("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl"),
            help="0 runs the drafter on the CPU.",
        ),
    ] = None
    draft_context: Annotated[
        int, option("-cd", "--ctx-size-draft", help="Tokens of the drafter's KV.")
    ] = 0
    most_drafted: Annotated[
        int,
        option(
            *("--spec-draft-n-max", "--draft", "--draft-n", "--draft-max"),
            help="The longest draft.",
        ),
    ] = 15
    least_drafted: Annotated[
        int,
        option("--spec-draft-n-min", "--draft-min", "--draft-n-min", help="The shortest draft."),
    ] = 0
    least_draft_probability: Annotated[
        float,
        option(
            *("--spec-draft-p-min", "--draft-p-min"),
            metavar="P",
            help="The drafter stops when it is less sure.",
        ),
    ] = 0.0

    def drafting(self) -> "Drafting":
        from ..loading import Drafting

        if self.draft_model is not None and self.draft_repo is not None:
            raise UsageError("the draft model is named twice; give one of -md and -hfd")
        return Drafting.named(
            self.spec_types,
            self.draft_model if self.draft_repo is None else hub_name(self.draft_repo),
            max_tokens=self.most_drafted,
            min_tokens=self.least_drafted,
            min_probability=self.least_draft_probability,
            context=self.draft_context or None,
            on_cpu=layer_ceiling(self.draft_gpu_layers or "all", "-ngld") == 0,
        )
