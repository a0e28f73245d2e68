"""Compiles a grammar once in a process of its own, to learn whether that is safe.

llguidance's limits miss some large grammars, which run for minutes or overflow the stack. Neither
can be stopped from inside a process. This file is also that process's program, so its top
imports nothing of orlop.
"""

import functools
import sys
import threading
from typing import Any

LIMITS: dict[str, Any] = {
    "max_items_in_row": 10_000,
    "step_max_items": 250_000,
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 5_000_000,
    "max_lexer_states": 50_000,
    "verbose_errors": False,
}
"""llguidance's own limits on its work. Its defaults are too low for a few hundred tools."""
MAX_CPU_SECONDS = 2
_MAX_WAIT_SECONDS = 30
_MAX_DATA_BYTES = 1 << 30
_STACK_BYTES = 1 << 20
"""Less than any thread of the caller has."""


@functools.lru_cache(16)
def compiles_safely(lark: str) -> bool:
    """A grammar that llguidance refuses in an orderly way is safe too."""
    from orlop.system import succeeds_within

    command, limits = [sys.executable, "-P", __file__], (MAX_CPU_SECONDS, _MAX_DATA_BYTES)
    return succeeds_within(command, lark.encode(), *limits, _MAX_WAIT_SECONDS)


def _main() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    lark = sys.stdin.buffer.read().decode()
    vocabulary, limits = LLTokenizer("byte"), LLParserLimits(**LIMITS)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: LLMatcher(vocabulary, lark, limits=limits).compute_bitmask()
    ).start()


if __name__ == "__main__":
    _main()
