"""A header's keys and values, of which the long ones are built when first read."""

import struct
from collections import UserDict
from typing import Any, NamedTuple

STRING = 8
NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
LENGTH = struct.Struct("<Q")
_ITEM_TYPES = {6: float, 7: bool, STRING: str, 12: float}


class Unbuilt(NamedTuple):
    """A value that is known to lie inside `data`. A scalar has no length."""

    data: bytearray
    kind: int
    position: int
    length: int | None

    def build(self) -> Any:
        data, position, unpack = self.data, self.position, LENGTH.unpack_from
        count = 1 if self.length is None else self.length
        if self.kind == STRING:
            items = []
            for _ in range(count):
                start = position + 8
                position = start + unpack(data, position)[0]
                items.append(data[start:position].decode("utf-8", "replace"))
        else:
            items = list(struct.unpack_from(f"<{count}{NUMBER_FORMATS[self.kind]}", data, position))
        return items[0] if self.length is None else items


class Metadata(UserDict[str, Any]):
    """So planning a model, or refusing it, costs nothing for its vocabulary."""

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        if isinstance(value, Unbuilt):
            value = self.data[key] = value.build()
        return value

    def __repr__(self) -> str:
        return repr(dict(self))

    def array(self, key: str) -> tuple[type, int] | None:
        """The type of an array's items and their number, for which it is not built."""
        value = self.data.get(key)
        if isinstance(value, Unbuilt) and value.length is not None:
            return _ITEM_TYPES.get(value.kind, int), value.length
        return (type(next(iter(value), None)), len(value)) if isinstance(value, list) else None
