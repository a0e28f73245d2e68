"""Remembers the tokens of the text between control tokens, which agents send again every turn."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

_ENTRY_BYTES = 256


class PieceCache:
    """Drops the pieces used longest ago. It may be shared between threads."""

    def __init__(self, limit_bytes: int = 32 << 20) -> None:
        self._limit_bytes = limit_bytes
        self.size_bytes = 0
        self._pieces: OrderedDict[str, Sequence[int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, text: str, encode: Callable[[str], list[int]]) -> Sequence[int]:
        with self._lock:
            if (ids := self._pieces.get(text)) is not None:
                self._pieces.move_to_end(text)
                return ids
        ids = array("i", encode(text))
        with self._lock:
            # One huge text must not push every conversation out.
            if text not in self._pieces and _size_bytes(text, ids) <= self._limit_bytes // 4:
                self._pieces[text] = ids
                self.size_bytes += _size_bytes(text, ids)
            while self.size_bytes > self._limit_bytes:
                self.size_bytes -= _size_bytes(*self._pieces.popitem(last=False))
        return ids


def _size_bytes(text: str, ids: Sequence[int]) -> int:
    return _ENTRY_BYTES + len(text) * (1 if text.isascii() else 4) + 4 * len(ids)
