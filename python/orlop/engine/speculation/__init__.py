"""Guesses a reply's next tokens, so that one step can check several: see docs/speculation.md."""

from .drafter import BlockDrafter, Drafter
from .speculator import Speculator

__all__ = ["BlockDrafter", "Drafter", "Speculator"]
