"""Turns requests into replies, on a model that `loading` has started."""

from .engine import Engine, load_engine
from .reply import Completion

__all__ = ["Completion", "Engine", "load_engine"]
