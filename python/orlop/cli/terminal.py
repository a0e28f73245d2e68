"""Notices and progress, on standard error."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from ..errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_S = 0.2
"""Work that ends sooner is not worth a bar."""
LOG_INTERVAL_S = 10
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str, stream: TextIO) -> None:
    """A terminal gets control codes spelled out, and a pipe or a file gets the text as it is."""
    if stream.isatty():
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    print(text, end="", file=stream, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


@contextmanager
def show_notices() -> Iterator[None]:
    log, handler = logging.getLogger("orlop"), _Notices()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class Meter:
    """A `Progress` that draws a bar on a terminal, and elsewhere logs a line now and then."""

    def __init__(self) -> None:
        self._activity = ""
        self._due = 0.0
        self._bar: Progress | None = None

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def __call__(self, activity: str, done: int, total: int) -> None:
        now = time.monotonic()
        if activity != self._activity:
            self.clear()
            # A first report of nothing done may be followed by a long silence.
            self._activity, self._due = activity, now + (QUIET_S if done else 0)
        if total and done >= total:
            self.clear()
        elif self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
        elif now >= self._due and sys.stderr.isatty():
            self._bar = _start_bar(activity, done, total)
        elif now >= self._due:
            notice(f"{activity}: {done / total:.0%}" if done and total else f"{activity}...")
            self._due = now + LOG_INTERVAL_S

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._activity, self._bar = "", None


def _start_bar(activity: str, done: int, total: int) -> "Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar.add_task(printable(activity), completed=done, total=total or None)
    bar.start()
    return bar
