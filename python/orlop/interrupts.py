"""Ctrl-C for the `orlop` process. It imports nothing slow, so that it is in force at once."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

INTERRUPTED = 130
GRACE_S = 2.0
"""Time to clean up. Files are written atomically, so ending the process then loses nothing."""
SHOW_CURSOR = b"\x1b[?25h\n"

_interrupted = False


def run_interruptibly(command: Callable[[], object]) -> None:
    """After Ctrl-C the process ends quietly within `GRACE_S`, whatever `command` is doing.

    KeyboardInterrupt alone falls short: it waits for native code such as a step, a finaliser
    swallows it, and libraries turn it into other errors while they are imported.
    """
    try:
        # A shell starts a background job with the signal ignored.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _take_over()
        command()
    finally:
        if _interrupted:
            _leave()
        # Only the interpreter's shutdown is left, where an exception would be printed.
        if signal.getsignal(signal.SIGINT) is _interrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def survivable() -> Iterator[None]:
    """Inside, Ctrl-C is a plain KeyboardInterrupt that the command may catch and go on from."""
    ours = signal.getsignal(signal.SIGINT) is _interrupt
    if ours:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        if ours:
            signal.signal(signal.SIGINT, _interrupt)
            signal.raise_signal(signal.SIGINT)
        raise
    finally:
        if ours:
            signal.signal(signal.SIGINT, _interrupt)


def _take_over() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    # Windows has no pipe that does not block.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reader,), name="orlop Ctrl-C", daemon=True).start()


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _interrupted
    if _interrupted:
        _leave(abruptly=True)
    _interrupted = True
    sys.unraisablehook = lambda _: None
    raise KeyboardInterrupt


def _watch(reader: socket.socket) -> None:
    while signal.SIGINT not in reader.recv(64) or (
        signal.getsignal(signal.SIGINT) is not _interrupt
    ):
        pass
    time.sleep(GRACE_S)
    _leave(abruptly=True)


def _leave(abruptly: bool = False) -> None:
    """The interpreter would wait for its threads, which may be compiling or downloading."""
    with suppress(OSError, AttributeError):
        if not abruptly:
            sys.stdout.flush()
        elif os.isatty(2):
            # A progress bar hides it.
            os.write(2, SHOW_CURSOR)
    os._exit(INTERRUPTED)
