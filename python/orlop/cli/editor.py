"""Reads the messages of the terminal chat, with line editing and history."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from ..errors import printable
from ..files import cache_dir


def reader(commands: Iterable[str]) -> Callable[[str], str]:
    """The result raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C on an empty line."""
    if not (sys.stdout.isatty() or sys.stderr.isatty()):
        return lambda label: input()
    keys = KeyBindings()
    keys.add("enter")(_enter)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("c-c")(_interrupt)
    session: PromptSession[str] = PromptSession(
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        history=_history(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(always_prefer_tty=True),
    )
    return lambda label: session.prompt(printable(label))


def _enter(event: KeyPressEvent) -> None:
    """Some terminals do not mark a paste, but then its next line is already waiting."""
    buffer, waiting = event.current_buffer, event.key_processor.input_queue
    pasted = any(not isinstance(press.key, Keys) for press in waiting)
    if pasted and not (buffer.text.startswith("/") and buffer.text[1:].isalpha()):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _interrupt(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=KeyboardInterrupt)


def _history() -> History:
    path = cache_dir() / "history"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        return FileHistory(path)
    return InMemoryHistory()
