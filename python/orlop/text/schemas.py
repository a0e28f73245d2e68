"""What the readers and the grammars need to know about a JSON schema, which may be malformed."""

from collections.abc import Mapping
from typing import Any

from orlop.errors import UsageError

Schema = Mapping[str, Any]

MAX_DEPTH = 128

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_BRANCHES = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")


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
            target: Any = root
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            waiting.append(target)
    return found


def standalone(schema: Any, root: Schema) -> Schema:
    """Return a part of `root` with the definitions that it may refer to."""
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    return {**definitions, **schema} if isinstance(schema, Mapping) else {}


def closed(schema: Any) -> Any:
    """Allow only the listed keys of an object that does not say, or a model invents more."""
    if not isinstance(schema, Mapping) or any(key in schema for key in (*_BRANCHES, "$ref")):
        return schema
    result = dict(schema)
    if "items" in schema:
        result["items"] = closed(schema["items"])
    if isinstance(listed := schema.get("properties"), Mapping):
        result["properties"] = {key: closed(part) for key, part in listed.items()}
        if listed and required(schema) <= set(listed) and "patternProperties" not in schema:
            result.setdefault("additionalProperties", False)
    return result


def loosened(schema: Any) -> Schema:
    """Keep only the keywords that every grammar can express."""
    if not isinstance(schema, Mapping):
        return {}
    result = {key: schema[key] for key in ("type", "enum", "const", "required") if key in schema}
    if "items" in schema:
        result["items"] = loosened(schema["items"])
    if listed := properties(schema):
        result["properties"] = {key: loosened(part) for key, part in listed.items()}
    if branches := _list(schema.get("anyOf") or schema.get("oneOf")):
        result["anyOf"] = list(map(loosened, branches))
    return result


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
