"""Limits which tokens may come next: grammars through llguidance, and the reasoning budget."""

import json
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from orlop.errors import UsageError
from orlop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Bitmask = NDArray[np.uint32]
"""Token `t` is allowed if bit `t % 32` of word `t // 32` is set. Ids past the end are not."""

MAX_GRAMMAR_CHARACTERS = 1 << 20
# Work is capped in llguidance's own units, so the same grammar passes on every machine.
_LIMITS: dict[str, Any] = {"max_grammar_size": 100_000, "max_lexer_states": 50_000}
# Bounded white space keeps a model from padding a document for ever.
_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True, "whitespace_pattern": r"[ \t\r\n]{1,40}"}

_vocabularies: "weakref.WeakKeyDictionary[Tokenizer, LLTokenizer]" = weakref.WeakKeyDictionary()
_vocabularies_lock = threading.Lock()


class _Vocabulary:
    """The view of a tokenizer that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.bos_token_id = tokenizer.bos_id
        self.eos_token_id = min(tokenizer.end_ids)
        self.special_token_ids = sorted({*tokenizer.controls.values(), *tokenizer.end_ids})
        self.tokens = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = self._tokenizer.encode_inside(text.decode(errors="replace"))
        return ids


def _vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.end_ids:
        raise UsageError("the model has no token that ends a reply; use it without a grammar")
    with _vocabularies_lock:
        if tokenizer not in _vocabularies:
            wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
            _vocabularies[tokenizer] = LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_ids))
        return _vocabularies[tokenizer]


def _compile(tokenizer: Tokenizer, lark: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    _check_size(lark)
    limits = LLParserLimits(verbose_errors=False, **_LIMITS)
    matcher = LLMatcher(_vocabulary(tokenizer), lark, log_level=0, limits=limits)
    if not matcher.is_error():
        # Some faults only show in the first mask.
        matcher.compute_bitmask()
    if matcher.is_error():
        raise _unusable(matcher.get_error())
    return matcher


def _check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise UsageError(f"the grammar has over {MAX_GRAMMAR_CHARACTERS:,} characters; shorten it")


def _unusable(cause: object) -> UsageError:
    line = str(cause).strip().partition("\n")[0][:200]
    return UsageError(f"the grammar or schema cannot be used: {line}; correct or simplify it")


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the body of a Lark rule for JSON that fits `schema`."""
    if not isinstance(schema, Mapping):
        raise UsageError("a JSON schema must be an object; pass {} to allow any JSON")
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _unusable(error) from error


def gbnf_rules(source: str) -> str:
    """Return Lark rules for llama.cpp's grammar notation, with `root` renamed to `start`."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    _check_size(source)
    try:
        return re.sub(r"\A%llguidance \{\}", "", gbnf_to_lark(source))
    except Exception as error:  # The converter raises bare exceptions too.
        raise _unusable(error) from error


@dataclass(frozen=True)
class Thinking:
    """The reasoning that may come before the constrained answer."""

    open: str
    close: str
    opened: bool
    """Whether the prompt has opened it."""
    budget: int | None = None
    """The tokens of reasoning after which `close` is forced."""
    exits: tuple[str, ...] = ()
    """Other text that ends reasoning, when there is only a budget."""


class Grammar:
    """A compiled constraint. It may be shared between threads, and gives each reply a matcher."""

    @classmethod
    def from_schema(cls, tokenizer: Tokenizer, schema: Mapping[str, Any]) -> Self:
        return cls(tokenizer, [f"start: {json_rule(schema)}"])

    @classmethod
    def from_gbnf(cls, tokenizer: Tokenizer, source: str) -> Self:
        return cls(tokenizer, [gbnf_rules(source)])

    def __init__(
        self, tokenizer: Tokenizer, larks: Iterable[str] = (), thinking: Thinking | None = None
    ) -> None:
        """Use the first of `larks` that compiles. With none, the answer is free."""
        self.tokenizer = tokenizer
        self.thinking = thinking
        self._compiled: LLMatcher | None = None
        failure = None
        for lark in larks:
            try:
                self._compiled = _compile(tokenizer, lark)
                return
            except UsageError as error:
                failure = failure or error
        if failure:
            raise failure

    def matcher(self) -> "Matcher":
        compiled = self._compiled.deep_copy() if self._compiled else None
        return Matcher(self.tokenizer, compiled, self.thinking)


class Matcher:
    """Follows one reply: call `mask` before sampling each token, and `accept` after."""

    def __init__(
        self, tokenizer: Tokenizer, answer: "LLMatcher | None", thinking: Thinking | None
    ) -> None:
        self.error: str | None = None
        """Why the reply cannot go on: a refused token, or a grammar that grew too costly."""
        self._tokenizer = tokenizer
        self._answer = answer
        self._words = (len(tokenizer) + 31) // 32

    @property
    def complete(self) -> bool:
        """Whether the grammar is satisfied and only an end token can follow."""
        return self._answer is not None and self._answer.is_stopped() and not self.error

    def mask(self) -> Bitmask | None:
        """Return the tokens that may come next, never none of them, or None if all may."""
        if self._answer is None:
            return None
        return np.frombuffer(self._answer.compute_bitmask(), np.uint32)[: self._words].copy()

    def accept(self, token: int) -> bool:
        """Take the sampled token. After False, `error` is set and the reply must end."""
        if self._answer is not None and not self._answer.consume_token(token):
            self.error = self._answer.get_error().partition("\n")[0]
        return self.error is None
