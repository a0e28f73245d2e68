"""Fill-in-the-middle prompts, for models that were trained with tokens for them."""

# ruff: noqa: RUF001

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...engine.request import Request
from ...errors import UsageError
from .. import generation
from ..fields import Fields
from ..service import Service

SPELLINGS = {
    "pre": "<|fim_prefix|> <fim_prefix> <fim-prefix> <｜fim▁begin｜> <|code_prefix|> <PRE> ▁<PRE>",
    "suf": "<|fim_suffix|> <fim_suffix> <fim-suffix> <｜fim▁hole｜> <|code_suffix|> <SUF> ▁<SUF>",
    "mid": "<|fim_middle|> <fim_middle> <fim-middle> <｜fim▁end｜> <|code_middle|> <MID> ▁<MID>",
    "pad": "<|fim_pad|> <fim_pad> <fim-pad>",
    "rep": "<|repo_name|> <reponame> <repo_name> <|fim_repo|> <fim-repo>",
    "sep": "<|file_sep|> <file_sep> <|file_separator|>",
}
OLD_KEYS = {"pre": "prefix", "suf": "suffix", "mid": "middle"}


class Infiller:
    def __init__(self, service: Service) -> None:
        self._service, self._tokenizer = service, service.engine.tokenizer
        self._markers = {role: self._find(role) for role in SPELLINGS}
        if not all(self._markers[role] for role in OLD_KEYS):
            raise UsageError(
                f"{service.name} has no tokens for filling in the middle, which /infill and suffix "
                "need; use a code model, or send only the text before the cursor"
            )

    def _find(self, role: str) -> list[int]:
        """The marker's token, if the model has it. The file's metadata wins over a spelling."""
        for key in (f"fim_{role}", OLD_KEYS.get(role)):
            token = self._service.engine.file.metadata.get(f"tokenizer.ggml.{key}_token_id")
            if isinstance(token, int) and 0 <= token < len(self._tokenizer):
                return [token]
        for spelling in SPELLINGS[role].split():
            ids = self._tokenizer.encode_inside(spelling, special=True)
            if len(ids) == 1 and self._tokenizer.is_marker(ids[0]):
                return ids
        return []

    def requests(
        self, body: Fields, prefix: list[Any], suffix: list[Any], count: int
    ) -> list[Request]:
        """Other files come first, so that their part of the prompt stays cached while one types."""
        files = [
            (file.get("filename", str, "file"), file.need("text", str))
            for file in body.children("input_extra")
        ]
        texts = [*prefix, *suffix, *(text for file in files for text in file)]
        self._service.refuse_hopeless_text(
            body, sum(len(it) for it in texts if isinstance(it, str))
        )
        markers = self._markers
        ids = [*self._other_files(files), *markers["pre"], *self._ids(prefix)]
        ids += [*markers["suf"], *self._ids(suffix), *markers["mid"]]
        requests = self._service.raw_requests(body, self._tokenizer.with_start(ids), count)
        ends = {token for role in ("pre", "suf", "pad", "rep", "sep") for token in markers[role]}
        return [replace(request, stop_ids=request.stop_ids | ends) for request in requests]

    def _other_files(self, files: list[tuple[str, str]]) -> list[int]:
        separator, repository = self._markers["sep"], self._markers["rep"]
        if not separator:
            return self._ids([f"--- {name} ---\n{text}\n\n" for name, text in files])
        items: list[Any] = [*repository, "project\n"] if files and repository else []
        for name, text in [*files, ("file", "")] if files else ():
            items += [*separator, f"{name}\n{text}"]
        return self._ids(items)

    def _ids(self, items: Sequence[Any]) -> list[int]:
        """A file's text is only text, even where it spells a marker."""
        ids: list[int] = []
        for is_text, run in groupby(items, lambda item: isinstance(item, str)):
            if is_text:
                ids += self._tokenizer.encode_parts(["".join(run)])
            else:
                ids += generation.token_ids(list(run), self._tokenizer)
        return ids
