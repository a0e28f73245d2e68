"""What the readers and the grammars need to know about a JSON schema, which may be malformed."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from orlop.errors import UsageError

Schema = Mapping[str, Any]

MAX_DEPTH = 128

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_BRANCHES = ("anyOf", "oneOf", "allOf")


def check_data(value: Any, what: str) -> None:
    """Refuse what is not JSON, or is so deep that walking it would exhaust the stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict | list | tuple):
                below += item.values() if isinstance(item, dict) else item
            elif not isinstance(item, str | int | float | None):
                raise UsageError(f"{what} holds a {type(item).__name__}; use only JSON's types")
        if not (level := below):
            return
    raise UsageError(f"{what} is nested over {MAX_DEPTH} deep; flatten it")


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object" if isinstance(value, Mapping) else "array")


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def required(schema: Schema) -> set[str]:
    return {key for key in _list(schema.get("required")) if isinstance(key, str)}


def types_of(schema: Any, root: Schema) -> set[str]:
    """Return the types that `schema` names, through its branches and references."""
    found: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        named = schema.get("type")
        found.update(kind.lower() for kind in [named, *_list(named)] if isinstance(kind, str))
        found.update(map(type_of, [schema["const"]] if "const" in schema else []))
        found.update(map(type_of, _list(schema.get("enum"))))
        waiting += [branch for key in _BRANCHES for branch in _list(schema.get(key))]
        if isinstance(path := schema.get("$ref"), str):
            waiting.append(pointed_at(root, path))
    return found


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def pointed_at(root: Any, fragment: str) -> Any:
    """Return the part of `root` that a JSON pointer names, or None."""
    for step in unquote(fragment).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, Mapping) else None
    return root
