"""Run GGUF language models that do not fit in GPU memory."""

from typing import TYPE_CHECKING

from .api import load, plan
from .errors import Error

if TYPE_CHECKING:
    from .text import Tokenizer

    __version__: str

__all__ = ["Error", "Tokenizer", "load", "plan"]


def __getattr__(name: str) -> object:
    """Import on first use, so that `orlop --help` starts at once."""
    if name == "Tokenizer":
        from .text import Tokenizer

        return Tokenizer
    if name == "__version__":
        from importlib import metadata

        try:
            return metadata.version("orlop")
        except metadata.PackageNotFoundError:
            return "unknown"
    raise AttributeError(f"module 'orlop' has no attribute {name!r}")
