"""The runtime's one sequence, shared by calls that take turns."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import UsageError
from ..progress import Progress, silent

SEQUENCE = 0
LOGITS_PER_STEP = 1 << 27
"""Bounds the copy that a step's logits take, at half a gibibyte."""


class SharedSequence:
    """Remembers which tokens the cache holds, so that a call computes only what is new."""

    def __init__(self, runtime: _core.Runtime, chunk: int, vocabulary: int) -> None:
        self._runtime = runtime
        self._chunk = chunk
        self._vocabulary = vocabulary
        self._lock = threading.RLock()
        self._closed = False
        self._held: list[int] = []
        """A prefix of what the runtime holds, even after a step that failed."""
        self._source: list[int] | None = None
        """The caller's list that `_held` is a prefix of, which spares comparing them."""

    @contextmanager
    def turn(self) -> Iterator[_core.Runtime]:
        """Keep other threads out. It is never held while a stream waits for its reader."""
        with self._lock:
            self.check_open()
            yield self._runtime

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("the model is closed; load it again")

    def close(self) -> None:
        # Set before waiting, so that a call in progress gives up after its current step.
        self._closed = True
        with self._lock:
            self._runtime.close()

    def next_token(
        self, tokens: list[int], sampler: _core.Sampler, progress: Progress = silent
    ) -> tuple[int, int]:
        """The token after `tokens`, and how many of those were already computed.

        A caller that passes the same list again may only have appended to it.
        """
        with self.turn() as runtime:
            if self._source is not tokens or len(self._held) >= len(tokens):
                # The last token is always computed, because its logits are needed.
                self._keep(_common_length(self._held, tokens[:-1]))
            reused = len(self._held)
            self._source = None
            for start in range(reused, len(tokens), self._chunk):
                if len(tokens) - reused > self._chunk:
                    progress("Reading the prompt", start, len(tokens))
                piece = tokens[start : start + self._chunk]
                self._step(piece, outputs=int(start + len(piece) == len(tokens)))
            if len(tokens) - reused > self._chunk:
                progress("Reading the prompt", len(tokens), len(tokens))
            self._source = tokens
            return runtime.sample(0, sampler), reused

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        rows = max(min(self._chunk, LOGITS_PER_STEP // self._vocabulary), 1)
        with self.turn() as runtime:
            result = np.empty((len(tokens), self._vocabulary), np.float32)
            self._keep(0)
            for start in range(0, len(tokens), rows):
                piece = tokens[start : start + rows]
                self._step(piece, outputs=len(piece))
                result[start : start + rows] = runtime.logits()
            return result

    def _keep(self, length: int) -> None:
        self._source = None
        kept, self._held = self._held, []
        self._held = kept[: self._runtime.truncate(SEQUENCE, length)]

    def _step(self, piece: list[int], outputs: int) -> None:
        self.check_open()
        self._runtime.step([(SEQUENCE, piece, outputs)])
        self._held += piece


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
