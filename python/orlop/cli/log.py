"""The server's log, whose reader may go away or stop reading without harm to any request."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from pathlib import Path
from queue import Full, Queue
from typing import IO, Any

from ..errors import printable

log = logging.getLogger("orlop")

MAX_WAITING_WRITES = 4096
DRAIN_S = 0.5


class BackgroundStream(io.TextIOBase):
    """A thread of its own does the writing. Text that cannot be written is dropped and counted."""

    def __init__(self, target: IO[Any]) -> None:
        # A buffer's lock would be held by a stuck write, and Python takes it as it exits.
        self._raw: Any = getattr(target.buffer, "raw", target.buffer)  # type: ignore[attr-defined]
        self._target = target
        self._waiting: Queue[str | None] = Queue(MAX_WAITING_WRITES)
        self._lost_lines = 0
        self._writer = threading.Thread(target=self._write_out, name="orlop-log", daemon=True)
        self._writer.start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return str(self._target.encoding)  # type: ignore[attr-defined]

    def isatty(self) -> bool:
        return self._target.isatty()

    def write(self, text: str) -> int:
        try:
            self._waiting.put_nowait(text)
        except Full:
            self._lost_lines += text.count("\n")
        return len(text)

    def close(self) -> None:
        if not self.closed:
            with suppress(Full):
                self._waiting.put(None, timeout=DRAIN_S)
                self._writer.join(DRAIN_S)
        super().close()

    def _write_out(self) -> None:
        while (text := self._waiting.get()) is not None:
            if not self._send(text):
                self._lost_lines += text.count("\n")
            elif (lost := self._lost_lines) and text.endswith("\n") and self._waiting.empty():
                self._lost_lines -= lost
                self._send(f"{lost} lines of this log could not be written.\n")

    def _send(self, text: str) -> bool:
        data = text.encode(self.encoding, "backslashreplace")
        with suppress(OSError, ValueError):
            while data and (count := self._raw.write(data)):
                data = data[count:]
        return not data


@contextmanager
def server_log(file: Path | None, verbose: bool) -> Iterator[None]:
    """It replaces standard error itself, since libraries and progress bars write there too."""
    with ExitStack() as stack:
        if verbose:
            log.setLevel(logging.DEBUG)
        screen = sys.stderr or stack.enter_context(open(os.devnull, "w"))
        stack.enter_context(redirect_stderr(stack.enter_context(BackgroundStream(screen))))
        if file is not None:
            opened = stack.enter_context(file.open("a", encoding="utf-8"))
            handler = logging.StreamHandler(stack.enter_context(BackgroundStream(opened)))
            handler.setFormatter(_Dated())
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
        yield


class _Dated(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {printable(record.getMessage())}"
