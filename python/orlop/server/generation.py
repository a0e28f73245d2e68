"""The request fields that every protocol shares, by llama-server's names."""

import math
from collections.abc import Iterator
from typing import Any

from ..engine.request import MAX_LOGPROBS
from ..engine.sampling import SETTINGS, check_sampling
from ..errors import UsageError
from ..text import Tokenizer
from .fields import Fields

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIAS = 1e6
SAMPLER_ORDER = ["penalties", "top_k", "top_p", "min_p", "temperature"]
OTHER_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "xtc")

UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "n_cmpl": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "mirostat": (0,),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "xtc_threshold": (0.1,),
    "dry_multiplier": (0,),
    "dry_base": (1.75,),
    "dry_allowed_length": (2,),
    "dry_penalty_last_n": (-1, 64),
    "dry_sequence_breakers": (["\n", ":", '"', "*"],),
    "lora": ([],),
    "grammar_lazy": (False,),
    "post_sampling_probs": (False,),
    "chat_template": ("",),
}
"""Fields that would change the answer, with the values at which they do not."""


def refuse_unimplemented(fields: Fields) -> None:
    for name, harmless in UNIMPLEMENTED.items():
        if name in fields and fields.raw(name) not in harmless:
            raise fields.refuse(name, "is not implemented at that value; leave it out")
    order = fields.get("samplers", list, SAMPLER_ORDER)
    if [name for name in order if name not in OTHER_SAMPLERS] != SAMPLER_ORDER:
        raise fields.refuse("samplers", f"is fixed at {', '.join(SAMPLER_ORDER)}; leave it out")


def sampling(fields: Fields) -> dict[str, object]:
    given = {name: fields.get(name, type(setting.default)) for name, setting in SETTINGS.items()}
    # llama.cpp's clients also write its "random" seed unsigned, and OpenAI allows negative ones.
    if (seed := fields.get("seed", int, -1)) != -1:
        given["seed"] = -1 if seed == (1 << 32) - 1 else seed % (1 << 64)
    check_sampling(given)
    return dict(given)


def max_tokens(fields: Fields) -> int | None:
    name = fields.first("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict")
    limit = fields.get(name, int, -1)
    if limit < -1:
        raise fields.refuse(name, "is negative; send a number of tokens, or -1 for no limit")
    return None if limit == -1 else limit


def stops(fields: Fields) -> list[str]:
    name = fields.first("stop_sequences", "stop")
    given = fields.raw(name)
    texts = [given] if isinstance(given, str) else fields.get(name, list, [])
    if len(texts) > MAX_STOPS or not all(
        isinstance(text, str) and len(text) <= MAX_STOP_CHARACTERS for text in texts
    ):
        raise fields.refuse(
            name, f"is unusable; send up to {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} at most"
        )
    return texts


def logprob_count(fields: Fields, name: str) -> int | None:
    count = fields.get(name, int)
    if count is not None and not 0 <= count <= MAX_LOGPROBS:
        raise fields.refuse(name, f"is out of range; send 0 to {MAX_LOGPROBS}")
    return count


def logit_bias(fields: Fields, tokenizer: Tokenizer) -> dict[int, float]:
    """An object or a list of pairs. A key is an id or text, and `false` bans its tokens."""
    given = fields.raw("logit_bias")
    if isinstance(given, dict):
        pairs = [[int(key) if _is_id(key) else key, bias] for key, bias in given.items()]
    else:
        pairs = fields.get("logit_bias", list, [])
    biases: dict[int, float] = {}
    for pair in pairs:
        match pair:
            case [int() | str() as key, False]:
                bias = -math.inf
            case [int() | str() as key, int() | float() as number] if abs(number) <= MAX_BIAS:
                bias = float(number)
            case _:
                raise fields.refuse("logit_bias", 'is unusable; send {"TOKEN_ID": BIAS}')
        for token in token_ids([key], tokenizer):
            biases[token] = biases.get(token, 0.0) + bias
    return biases


def _is_id(key: str) -> bool:
    return key.removeprefix("-").isdecimal() and len(key) < 20


def token_ids(items: list[Any], tokenizer: Tokenizer) -> Iterator[int]:
    """The tokens of a list of ids and strings."""
    size = len(tokenizer)
    for item in items:
        if isinstance(item, str):
            yield from tokenizer.encode(item)
        elif type(item) is int and 0 <= item < size:
            yield item
        else:
            raise UsageError(f"there is no token {item!r:.40}; ids run from 0 to {size - 1}")


def schema(form: Fields) -> dict[str, Any] | None:
    """Read an output format. The protocols differ only in whether the schema is wrapped."""
    kind = form.choice("type", ("text", "json_object", "json_schema"))
    if kind in (None, "text"):
        return None
    holder = form.child("json_schema") if "json_schema" in form else form
    return holder.get("schema", dict) or ({"type": "object"} if kind == "json_object" else {})
