"""Limits which tokens may come next: grammars through llguidance, and the reasoning budget."""

import json
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from orlop.errors import UsageError
from orlop.text.grammar.gbnf import gbnf_rules
from orlop.text.grammar.matcher import Matcher, Thinking
from orlop.text.grammar.trial import MAX_CPU_SECONDS, compiles_safely
from orlop.text.schemas import Schema, check_data, closed, loosened
from orlop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
_TRIAL_CHARACTERS = 4096
"""Longer grammars are tried in another process first. The others are left to `_LIMITS`."""
_LIMITS: dict[str, Any] = {"max_grammar_size": 100_000, "max_lexer_states": 50_000}
# Otherwise all text that a grammar leaves no choice about is built at once, however long it is.
_HEADER = '%llguidance {"no_forcing": true}\n'
# Bounded white space keeps a model from padding a document for ever.
_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True, "whitespace_pattern": r"[ \t\r\n]{1,40}"}

_vocabularies: "weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], LLTokenizer]]"
_vocabularies = weakref.WeakKeyDictionary()
_vocabularies_lock = threading.Lock()


class _Vocabulary:
    """The view of a tokenizer that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.bos_token_id = tokenizer.bos_id
        self.eos_token_id = min(end_ids)
        self.special_token_ids = sorted({*tokenizer.controls.values(), *end_ids})
        self.tokens = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = self._tokenizer.encode_inside(text.decode(errors="replace"))
        return ids


def _vocabulary(tokenizer: Tokenizer, end_ids: frozenset[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not end_ids:
        raise UsageError("the model has no token that ends a reply; use it without a grammar")
    with _vocabularies_lock:
        built = _vocabularies.setdefault(tokenizer, {})
        if end_ids not in built:
            wrapper = TokenizerWrapper(_Vocabulary(tokenizer, end_ids))
            built[end_ids] = LLTokenizer(wrapper, eos_token=sorted(end_ids))
        return built[end_ids]


def _compile(vocabulary: "LLTokenizer", lark: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    _check_size(lark)
    lark = _HEADER + lark.encode(errors="replace").decode()  # Rust takes no lone surrogate.
    if len(lark) > _TRIAL_CHARACTERS and not compiles_safely(lark):
        raise _unusable(f"it is too deep, or takes over {MAX_CPU_SECONDS} s to compile")
    limits = LLParserLimits(verbose_errors=False, **_LIMITS)
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=limits)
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


def check_schema(schema: Any) -> None:
    if not isinstance(schema, Mapping):
        raise UsageError("a JSON schema must be an object; pass {} to allow any JSON")
    check_data(schema, "the JSON schema")
    _check_size(json.dumps(schema))


def json_rule(schema: Schema) -> str:
    """Return the body of a Lark rule for JSON that fits `schema`."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


class Grammar:
    """A compiled constraint. It may be shared between threads, and gives each reply a matcher."""

    @classmethod
    def from_schema(cls, tokenizer: Tokenizer, schema: Schema) -> Self:
        check_schema(schema)
        versions = (closed(schema), closed(loosened(schema)))
        return cls(tokenizer, (f"start: {json_rule(version)}" for version in versions))

    @classmethod
    def from_gbnf(cls, tokenizer: Tokenizer, source: str) -> Self:
        return cls(tokenizer, [gbnf_rules(source)])

    def __init__(
        self,
        tokenizer: Tokenizer,
        larks: Iterable[str] = (),
        thinking: Thinking | None = None,
        *,
        end_ids: frozenset[int] = frozenset(),
        banned: frozenset[int] = frozenset(),
    ) -> None:
        """Use the first of `larks` that compiles. With none, all but `banned` may be answered."""
        self._tokenizer, self._thinking, self._banned = tokenizer, thinking, banned
        self._end_ids = tokenizer.end_ids | end_ids
        self._answer = _first_usable(tokenizer, larks, self._end_ids)

    def matcher(self) -> Matcher:
        return Matcher(self._tokenizer, self._answer, self._thinking, self._end_ids, self._banned)


def _first_usable(
    tokenizer: Tokenizer, larks: Iterable[str], end_ids: frozenset[int]
) -> "LLMatcher | None":
    failures: dict[str, UsageError] = {}
    for lark in larks:
        if lark not in failures:
            try:
                return _compile(_vocabulary(tokenizer, end_ids), lark)
            except UsageError as error:
                failures[lark] = error
    if failures:
        raise next(iter(failures.values()))
    return None
