"""Compiles grammars with llguidance, within limits, and steps through them."""

import functools
import threading
import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from orlop.errors import UsageError
from orlop.text.grammar.trial import LIMITS, MAX_CPU_SECONDS, compiles_safely
from orlop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

Bitmask = NDArray[np.uint32]
"""Token `t` is allowed if bit `t % 32` of word `t // 32` is set. Ids past the end are not."""

MAX_GRAMMAR_CHARACTERS = 1 << 22
_TRIAL_CHARACTERS = 4096
"""Longer grammars are tried in another process first. The others are left to `LIMITS`."""
MAX_MASK_SECONDS = 1.0
"""A reply fails once one of its masks takes this much CPU time. Most take under a millisecond."""
_SLOW_STEP_SECONDS = 0.001
# Otherwise all text that a grammar leaves no choice about is built at once, however long it is.
_HEADER = '%llguidance {"no_forcing": true}\n'
_CACHED_GRAMMARS = 8

_vocabularies: "weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], Vocabulary]]"
_vocabularies = weakref.WeakKeyDictionary()
_vocabularies_lock = threading.Lock()


class _TokenizerView:
    """What llguidance asks of a tokenizer.

    A control token counts as its text, as it does for the reader of a reply. The masks then
    leave out those that a grammar has no use for.
    """

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.bos_token_id = None
        self.eos_token_id = min(end_ids)
        self.special_token_ids = sorted(end_ids)
        self.tokens = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = self._tokenizer.encode_inside(text.decode(errors="replace"))
        return ids


class Vocabulary:
    """A tokenizer's index for llguidance, with the grammars last compiled for it."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, end_ids: frozenset[int]) -> "Vocabulary":
        if not end_ids:
            raise UsageError("the model has no token that ends a reply; use it without a grammar")
        with _vocabularies_lock:
            built = _vocabularies.setdefault(tokenizer, {})
            if end_ids not in built:
                built[end_ids] = cls(tokenizer, end_ids)
            return built[end_ids]

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        view = TokenizerWrapper(_TokenizerView(tokenizer, end_ids))
        self._index = LLTokenizer(view, eos_token=sorted(end_ids))
        self._size = len(tokenizer)
        self._controls = {text: id for text, id in tokenizer.controls.items() if id not in end_ids}
        # An agent sends the same tools with every request.
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(
            functools.partial(_compile, self._index)
        )

    def compile(self, lark: str, markers: str | None = "") -> "Parse":
        """Only the control tokens that `markers` spells are allowed, or all if it is None."""
        controls = {} if markers is None else self._controls
        unused = (id for text, id in controls.items() if text not in (markers or ""))
        return Parse(self._compile(lark), self._index, all_but(unused, self._size))


class Parse:
    """A position in a grammar. One that is shared between threads may only be copied."""

    def __init__(self, matcher: "LLMatcher", index: "LLTokenizer", usable: Bitmask) -> None:
        self._matcher, self._index, self._usable = matcher, index, usable
        self._executor: LLExecutor | None = None

    def copy(self) -> "Parse":
        return Parse(self._matcher.deep_copy(), self._index, self._usable)

    @property
    def satisfied(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self) -> Bitmask:
        began = time.thread_time()
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if time.thread_time() - began > MAX_MASK_SECONDS:
            raise _stuck(f"a mask takes over {MAX_MASK_SECONDS:g} s")
        # After a failure llguidance allows the end token, which would pass for a finished reply.
        self._check()
        return words[: len(self._usable)] & self._usable

    def tokens(self, text: bytes) -> list[int]:
        return self._index.tokenize_bytes(text)

    def fits(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def advance(self, tokens: list[int]) -> None:
        """A step holds the GIL, which an ambiguous grammar must not do for long."""
        from llguidance import LLExecutor, LLMatcher

        began = time.thread_time()
        if self._executor:
            # An executor releases the GIL only for two matchers or more. The second does nothing.
            idle = LLMatcher(_byte_index(), 'start: ""', log_level=0)
            for token in tokens:
                self._executor.consume_token_par([(self._matcher, token), (idle, 0)])
        elif (
            self._matcher.consume_tokens(tokens) and time.thread_time() - began > _SLOW_STEP_SECONDS
        ):
            self._executor = LLExecutor(1)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _stuck(self._matcher.get_error())


def only(tokens: Iterable[int], size: int) -> Bitmask:
    allowed = np.zeros(-(-size // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def all_but(tokens: Iterable[int], size: int) -> Bitmask:
    return ~only([*tokens, *range(size, -(-size // 32) * 32)], size)


@functools.lru_cache(1024)
def failure(lark: str) -> str:
    """Return why a small grammar does not compile, or "" if it does."""
    try:
        _compile(_byte_index(), lark)
    except UsageError as error:
        return str(error)
    return ""


def accepts(lark: str, text: str) -> bool:
    """Unlike Python's `re`, this takes linear time on any pattern."""
    matcher = _compile_for_bytes(lark).deep_copy()
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


@functools.lru_cache(_CACHED_GRAMMARS)
def _compile_for_bytes(lark: str) -> "LLMatcher":
    return _compile(_byte_index(), lark)


@functools.cache
def _byte_index() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _compile(index: "LLTokenizer", lark: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    if len(lark) > MAX_GRAMMAR_CHARACTERS:
        raise _unusable(f"it expands to over {MAX_GRAMMAR_CHARACTERS:,} characters")
    lark = _HEADER + lark.encode(errors="replace").decode()  # Rust takes no lone surrogate.
    if len(lark) > _TRIAL_CHARACTERS and not compiles_safely(lark):
        raise _unusable(f"it is too deep, or takes over {MAX_CPU_SECONDS} s to compile")
    matcher = LLMatcher(index, lark, log_level=0, limits=LLParserLimits(**LIMITS))
    if not matcher.is_error():
        # Some faults only show in the first mask.
        matcher.compute_bitmask()
    if matcher.is_error():
        raise _unusable(matcher.get_error())
    return matcher


def _unusable(cause: str) -> UsageError:
    return UsageError(
        f"the grammar or schema cannot be used: {_first_line(cause)}; correct or simplify it"
    )


def _stuck(cause: str) -> UsageError:
    line = _first_line(cause).partition(";")[0]
    return UsageError(f"the grammar cannot follow the reply any further: {line}; simplify it")


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]
