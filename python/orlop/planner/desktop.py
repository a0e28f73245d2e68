"""What a plan leaves to the desktop, on a machine whose card draws a screen."""

from ..machine import GIB, MIB, Gpu, Machine
from ..options import Constraints

MIN_SCREEN_BYTES, MAX_SCREEN_BYTES = 512 * MIB, 768 * MIB
"""On a full card, compositors crash and Windows pages VRAM out."""
MAX_UNPINNED_BYTES = 2 * GIB
"""Pinned pages cannot swap, so with all memory pinned no other program could grow."""


def spare_vram_bytes(gpu: Gpu, limits: Constraints) -> int:
    """What stays free beside orlop's peak."""
    if limits.spare_vram_mib is not None:
        return limits.spare_vram_mib * MIB
    return gpu.display * min(max(gpu.free_bytes // 8, MIN_SCREEN_BYTES), MAX_SCREEN_BYTES)


def pin_limit_bytes(machine: Machine) -> int | None:
    limit = machine.host.pin_limit_bytes
    if not any(gpu.display for gpu in machine.gpus):
        return limit
    return polite_bytes(machine) if limit is None else min(limit, polite_bytes(machine))


def polite_bytes(machine: Machine) -> int:
    """The most host memory that is pinned, or that a host tier grows into."""
    free_bytes, has_screen = machine.host.free_bytes, any(gpu.display for gpu in machine.gpus)
    return free_bytes - has_screen * min(free_bytes // 6, MAX_UNPINNED_BYTES)
