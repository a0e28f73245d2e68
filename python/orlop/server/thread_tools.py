"""Remembers each thread's tools, for a client that leaves them out when it asks for a summary.

Tools are at a prompt's head, so without them the whole conversation would be computed again.
"""

import json
import threading

from . import generation
from .faults import encode_in_slices
from .fields import Fields

MAX_THREADS = 16
MAX_TOOLS_BYTES = 1 << 20


class ThreadTools:
    def __init__(self) -> None:
        self._tools: dict[tuple[str, str], bytes] = {}
        """By cache scope and `prompt_cache_key`, the most recent last."""
        self._lock = threading.Lock()

    def restore(self, body: Fields) -> Fields:
        """A thread that has called tools and offers none sees its last ones, and may call none."""
        key = (generation.cache_scope(body), body.get("prompt_cache_key", str, ""))
        if not key[1]:
            return body
        if tools := body.get("tools", list):
            self._keep(key, encode_in_slices(tools))
        elif (kept := self._tools.get(key)) and _only_looks_back(body):
            restored = Fields(body.values | {"tools": json.loads(kept), "tool_choice": "none"})
            restored.owner = body.owner
            return restored
        return body

    def _keep(self, key: tuple[str, str], tools: bytes) -> None:
        with self._lock:
            self._tools.pop(key, None)
            if len(tools) + sum(map(len, key)) <= MAX_TOOLS_BYTES:
                self._tools[key] = tools
            if len(self._tools) > MAX_THREADS:
                del self._tools[next(iter(self._tools))]


def _only_looks_back(body: Fields) -> bool:
    """Whether its input holds calls, and nothing that would make a tool callable."""
    if isinstance(body.raw("input"), str) or body.raw("tool_choice") not in (None, "auto", "none"):
        return False
    kinds = {item.get("type", str) for item in body.children("input")}
    offers = kinds & {"additional_tools", "configuration_update"}
    return not offers and bool(kinds & {"function_call", "custom_tool_call"})
