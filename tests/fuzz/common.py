"""What the targets share: odd values, and what counts as a proper refusal."""

import logging
import math
from contextlib import contextmanager

from planner.samples import folder
from synth_gguf.write import write_tiny

EDGES = (0, 1, 2, 3, 16, 31, 32, 63, 64, 65, 256, 4096, 65536, 1 << 20, 1 << 24, (1 << 30) - 1)
HUGE = ((1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, 1 << 47, (1 << 63) - 1, (1 << 64) - 1)
NOT_COUNTS = (-1, -(1 << 63), 0.5, 1e-320, 1e-40, 1e38, 1e308, math.inf, math.nan, True, False)
LONGEST_MESSAGE = 1000


def near(number, rng):
    """A count that is slightly wrong, or very."""
    slips = (number + 1, abs(number - 1), number * 2, number // 2, number * 3 // 2, number + 32)
    return rng.choice(rng.choice((slips, slips, EDGES, EDGES + HUGE)))


def odd(old, rng):
    """Something in place of any value."""
    if isinstance(old, int) and rng.random() < 0.7:
        return near(old, rng)
    return rng.choice(rng.choice((EDGES + HUGE, NOT_COUNTS, ("", "a\nb" * 500, [], [old], ["a"]))))


@contextmanager
def refusing(*errors):
    """Lets only `errors` pass, and only as one short line."""
    logging.disable(logging.WARNING)
    try:
        yield
    except errors as error:
        text = str(error)
        assert text.isprintable() and len(text) < LONGEST_MESSAGE, text[:200]
    finally:
        logging.disable(logging.NOTSET)


def tiny_file(preset):
    path = folder() / f"fuzz-{preset}.gguf"
    if not path.exists():
        write_tiny(path, preset)
    return path
