"""Lets long work on a worker thread stop once nobody waits for its result."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """It is no `Exception`, so that nothing on its way out reports it as a failure."""


def run_cancellable(work: Callable[[], T], cancelled: threading.Event) -> T:
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def check_cancelled() -> None:
    """Call this in any loop whose length a request decides."""
    if (cancelled := _cancelled.get()) is not None and cancelled.is_set():
        raise Cancelled
