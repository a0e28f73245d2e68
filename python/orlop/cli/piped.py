"""The text that is piped to `orlop run`."""

import os
import select
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError
from ..text_files import UnreadableError, decode
from .terminal import notice

PATIENCE_S = 3


def with_piped_text(prompt: str | None, raw: bool) -> str:
    """The piped text comes first, and a question about it last."""
    if prompt is not None and _left_open():
        notice(f"Standard input gave nothing in {PATIENCE_S} s, so only -p is used.")
        return prompt
    text = _read()
    if not text.strip():
        if prompt is None:
            raise UsageError("standard input is empty; give a prompt with -p")
        return prompt
    if raw:
        return text + (prompt or "")
    return "\n\n".join(filter(None, [text.rstrip("\n"), prompt]))


def _read() -> str:
    message = f"Waiting for standard input to end; `< {os.devnull}` leaves it out."
    waiting = threading.Timer(PATIENCE_S, notice, [message])
    waiting.daemon = True
    waiting.start()
    try:
        return decode(sys.stdin.buffer.read() if sys.stdin else b"")
    except OSError:
        # nohup leaves it open only for writing.
        return ""
    except UnreadableError as error:
        raise UsageError(f"cannot read standard input: {error}; convert it to UTF-8") from None
    finally:
        waiting.cancel()


def _left_open() -> bool:
    """Whether the program that started orlop holds its input open and writes nothing.

    In a shell's pipeline the writer is a neighbour instead, and is waited for however slow it is.
    """
    with suppress(OSError, AttributeError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        if stat.S_ISSOCK(mode) or (stat.S_ISFIFO(mode) and _ancestor_writes_input()):
            return not select.select([sys.stdin], [], [], PATIENCE_S)[0]
    return False


def _ancestor_writes_input() -> bool:
    pipe, process = os.readlink("/proc/self/fd/0"), os.getppid()
    while process:
        for link in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):
                if os.readlink(link) == pipe and link.lstat().st_mode & stat.S_IWUSR:
                    return True
        process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return False
