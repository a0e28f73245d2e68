"""Checks a JSON schema, finds what its references mean, and records what cannot be enforced."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from orlop.errors import UsageError
from orlop.text.schemas import check_data, pointed_at

log = logging.getLogger("orlop")

MAX_SCHEMA_CHARACTERS = 1 << 20
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) and value else [value]
    return all(isinstance(name, str) and name.lower() in TYPES for name in names)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


# Each row has keywords, what their value must be, and a test of that. The oldest drafts allow a
# boolean for an exclusive bound and for `required`.
_ROWS: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("type", f"one or a list of {', '.join(TYPES)}", _is_type),
    ("enum", "a list", lambda value: isinstance(value, list)),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda v: _is_number(v) or type(v) is bool),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
    (
        "minLength maxLength minItems maxItems minProperties maxProperties",
        "a whole number from 0",
        lambda value: _is_number(value) and value >= 0 and value == int(value),
    ),
    ("pattern format $ref $dynamicRef $recursiveRef", "a string", lambda v: isinstance(v, str)),
    ("required", "a list of names", lambda value: _is_names(value) or type(value) is bool),
    ("uniqueItems", "true or false", lambda value: type(value) is bool),
    ("dependentRequired dependencies", "an object", lambda value: isinstance(value, dict)),
]
_VALUES = {name: (wanted, test) for names, wanted, test in _ROWS for name in names.split()}
_ONE_SCHEMA = {
    "items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not", "if",
    "then", "else", "unevaluatedItems", "unevaluatedProperties",
}  # fmt: skip
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_DEFINITIONS = {"$defs", "definitions"}


@dataclass(eq=False)
class Node:
    """One schema object, without its annotations. Schemas in its keywords are nodes too."""

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)


NEVER = Node("#", {"enum": []})


class InvalidSchemaError(UsageError):
    pass


class Relaxations:
    """The keywords of one schema that are not enforced. Under `strict`, the first is an error.

    With `lenient`, an invalid keyword is left out too. Otherwise it is always an error.
    """

    def __init__(self, subject: str, strict: bool, lenient: bool = False) -> None:
        self.subject, self.strict, self.lenient = subject, strict, lenient
        self._places: dict[str, None] = {}

    def add(self, keyword: str, path: str) -> None:
        place = f"'{keyword}' at {path!r:.200}"
        if self.strict:
            raise UsageError(
                f"{self.subject} is strict, but its {place} cannot be enforced; "
                "remove that keyword or turn strict off"
            )
        self._places[place] = None

    def add_invalid(self, cause: str) -> None:
        if not self.lenient:
            raise InvalidSchemaError(f"{self.subject} is invalid: {cause}; correct it")
        self._places[f"what is invalid ({cause})"] = None

    def log(self) -> None:
        if places := list(self._places):
            more = f" and {len(places) - 5} more" if places[5:] else ""
            log.warning(f"{self.subject} is enforced except for {', '.join(places[:5])}{more}")


def schema_text(schema: Any, subject: str) -> str:
    if not isinstance(schema, dict):
        raise UsageError(f"{subject} must be an object; pass {{}} to allow any JSON")
    check_data(schema, subject)
    if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise UsageError(f"{subject} has over {MAX_SCHEMA_CHARACTERS:,} characters; shorten it")
    return text


def read_nodes(text: str, relaxations: Relaxations) -> Node:
    """Return the root. A `$ref` holds its target, or stays a string if that is in another file."""
    return _Reader(relaxations).read(json.loads(text))


class _Reader:
    def __init__(self, relaxations: Relaxations) -> None:
        self._invalid = relaxations.add_invalid
        self._nodes: dict[int, Node] = {}
        self._resources: dict[str, dict[str, Any]] = {}
        self._anchors: dict[tuple[int, str], Node] = {}
        self._references: list[tuple[Node, dict[str, Any]]] = []

    def read(self, schema: dict[str, Any]) -> Node:
        root = self._node(schema, "#", schema)
        while self._references:
            node, resource = self._references.pop()
            node.keywords["$ref"] = self._target(node, resource)
        return root

    def _node(self, schema: Any, path: str, resource: dict[str, Any]) -> Node:
        """`resource` is the nearest schema with an `$id`, where references start from."""
        if isinstance(schema, bool):
            return Node(path) if schema else NEVER
        if not isinstance(schema, dict):
            self._invalid(f"{path!r:.200} is {json.dumps(schema):.40}, and not a schema")
            return Node(path)
        if id(schema) in self._nodes:
            return self._nodes[id(schema)]
        node = self._nodes[id(schema)] = Node(path)
        name, anchor = schema.get("$id"), schema.get("$anchor")
        if isinstance(name, str) and name.startswith("#"):
            anchor = name[1:]
        elif isinstance(name, str):
            resource = self._resources[name.rstrip("#")] = schema
        if isinstance(anchor, str):
            self._anchors[id(resource), anchor] = node
        for keyword, value in schema.items():
            # Clients in typed languages write null for what they leave out.
            if keyword == "const":
                node.keywords[keyword] = value
            elif value is not None:
                value = self._value(keyword, value, path, resource)
                if value is not None and keyword not in _DEFINITIONS:
                    node.keywords[keyword] = value
        if "$ref" in node.keywords:
            self._references.append((node, resource))
        return node

    def _value(self, keyword: str, value: Any, path: str, resource: dict[str, Any]) -> Any:
        """Return None for an annotation."""
        here = f"{path}/{keyword}"
        if keyword in _SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
            if isinstance(value, list) and (value or not keyword.endswith("Of")):
                return [self._node(part, f"{here}/{at}", resource) for at, part in enumerate(value)]
            wanted = "a list of schemas"
        elif keyword in _SCHEMA_MAPS or keyword in _DEFINITIONS:
            if isinstance(value, dict):
                return {k: self._node(part, f"{here}/{k}", resource) for k, part in value.items()}
            wanted = "an object"
        elif keyword == "not" and not isinstance(value, dict | bool):
            wanted = "a schema"
        elif keyword in _ONE_SCHEMA:
            return self._node(value, here, resource)
        elif keyword in _VALUES:
            wanted, test = _VALUES[keyword]
            if test(value):
                return value
        else:
            return None
        self._invalid(
            f"'{keyword}' at {path!r:.200} is {json.dumps(value):.40}, and must be {wanted}"
        )
        return None

    def _target(self, node: Node, resource: dict[str, Any]) -> Node | str:
        reference: str = node.keywords["$ref"]
        address, _, fragment = reference.partition("#")
        if address and address not in self._resources:
            return reference
        resource = self._resources[address] if address else resource
        if anchored := self._anchors.get((id(resource), fragment)):
            return anchored
        target = None if unquote(fragment).partition("/")[0] else pointed_at(resource, fragment)
        if target is None:
            self._invalid(f"'$ref' at {node.path!r:.200} names nothing: {reference!r:.80}")
            return Node(reference)
        return self._node(target, reference, resource)
