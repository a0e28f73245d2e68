"""Sampling settings: the caller's, then the model file's, then llama-server's defaults."""

import difflib
import json
import secrets
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .. import _core
from ..errors import UsageError
from ..options.sampling import SETTINGS
from ..text import Tokenizer

_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
_pieces: "weakref.WeakKeyDictionary[Tokenizer, _core.Pieces]" = weakref.WeakKeyDictionary()


def check_sampling(given: Mapping[str, object], also: Iterable[str] = ()) -> None:
    """`also` names other options that a misspelt one may have meant."""
    for name, value in given.items():
        if name not in SETTINGS:
            nearest = difflib.get_close_matches(
                name, [*SETTINGS, *also, "max_tokens", "stop"], 1, 0
            )
            raise UsageError(f"there is no setting {name!r}; did you mean {nearest[0]}?")
        if value is not None and SETTINGS[name].read(value) is None:
            raise UsageError(f"{name} is {value!r:.200}; give {SETTINGS[name].wanted}")


def resolve_sampling(
    given: Mapping[str, object], metadata: Mapping[str, Any], context: int
) -> dict[str, Any]:
    """Every setting. As in llama.cpp, -1 is no top-k, the whole context, and a random seed."""
    check_sampling(given)
    values: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        in_file = metadata.get(f"general.sampling.{setting.file_key}")
        choices = map(setting.read, (given.get(name), in_file, setting.default))
        values[name] = next(value for value in choices if value is not None)
    values["top_k"] = max(values["top_k"], 0)
    values |= {name: context for name in _WINDOWS if not 0 <= values[name] <= context}
    if values["dry_base"] < 1:
        values["dry_base"] = SETTINGS["dry_base"].default
    if values["seed"] < 0:
        values["seed"] = secrets.randbits(64)
    return values


def make_sampler(
    given: Mapping[str, object],
    metadata: Mapping[str, Any],
    context: int,
    tokenizer: Tokenizer | None = None,
    prompt: Sequence[int] = (),
) -> _core.Sampler:
    """Without `tokenizer`, DRY finds no breakers and infill no end."""
    values, pieces = resolve_sampling(given, metadata, context), None
    if tokenizer is not None and (values["dry_multiplier"] or "infill" in values["samplers"]):
        pieces = _pieces_of(tokenizer)
    sampler = _core.Sampler(json.dumps(values), pieces)
    sampler.accept(prompt[max(len(prompt) - max(values[name] for name in _WINDOWS), 0) :])
    return sampler


def _pieces_of(tokenizer: Tokenizer) -> _core.Pieces:
    if tokenizer not in _pieces:
        texts = list(map(tokenizer.token_bytes, range(len(tokenizer))))
        end_ids = sorted(tokenizer.end_ids, key=lambda id: (id != tokenizer.eos_id, id))
        _pieces[tokenizer] = _core.Pieces(texts, end_ids)
    return _pieces[tokenizer]
