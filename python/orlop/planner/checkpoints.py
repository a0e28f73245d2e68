"""The host memory that a host tier leaves for checkpoints.

Recurrent state and windows cannot be rolled back. With no checkpoint, a prompt that differs from
the last one anywhere would be computed again from its start.
"""

from collections.abc import Sequence

from ..machine import Host
from ..models import Program
from ..runtime import LayerCost

CHECKPOINTS = 3
"""Beside one for each sequence."""
MAX_HOST_SHARE = 1 / 16
WINDOW_SLACK_TOKENS = 128
"""A window starts and ends inside pages."""


def checkpoints_bytes(
    program: Program, costs: Sequence[LayerCost], host: Host, sequences: int
) -> int:
    each_bytes = sum(cost.state_bytes for cost in costs)
    if any(cache.window for cache in program.caches):
        each_bytes += sum(
            min((cost.window + WINDOW_SLACK_TOKENS) * cost.kv_read_bytes, cost.kv_bytes)
            for cost in costs
            if cost.window
        )
    return min((CHECKPOINTS + sequences) * each_bytes, int(MAX_HOST_SHARE * host.free_bytes))
