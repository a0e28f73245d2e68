"""How long work tells its caller where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (activity, done, total), for example ("Downloading model.gguf", 4096, 8192)."""


def silent(activity: str, done: int, total: int) -> None:
    """Report to nobody."""
