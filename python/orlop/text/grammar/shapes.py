"""Reduces a JSON schema to a normal form: a choice between plain descriptions of values.

References and `allOf` are merged away, so a schema means the same however it is put together. What
cannot be enforced is left out, keyword by keyword, and reported.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from orlop.errors import UsageError
from orlop.text.grammar.keywords import (
    NEVER,
    TYPES,
    InvalidSchemaError,
    Node,
    Relaxations,
    read_nodes,
)
from orlop.text.grammar.numbers import MAX_BOUND, Bound, Numbers, exact
from orlop.text.grammar.strings import FORMATS, Strings, matches, whole_match
from orlop.text.schemas import MAX_DEPTH, type_of

MAX_SUBSCHEMAS = 50_000
"""The limit on a schema's parts once its branches are multiplied out."""
MAX_COUNTED_KEYS = 4000
_MAX_COMBINATIONS = 256
_MAX_COMPARISON_DEPTH = 4

_UNSUPPORTED = {
    "array": ("contains", "unevaluatedItems"),
    "object": ("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
}


@dataclass(eq=False)
class Shape:
    """The values that fit any of `options`. Shapes may refer to each other in a cycle."""

    options: list["Option"] = field(default_factory=list)
    path: str = "#"


class Constant(NamedTuple):
    value: str | float | bool | None


@dataclass(eq=False)
class Arrays:
    first: list[Shape]
    rest: Shape
    min_items: int = 0
    max_items: int | None = None


class OtherKeys(NamedTuple):
    """Keys that are not listed, fit `names` and match none of `excluded`, with their values."""

    names: Strings
    excluded: tuple[str, ...]
    values: Shape


@dataclass(eq=False)
class Objects:
    properties: dict[str, Shape]
    required: set[str]
    others: list[OtherKeys]
    min_keys: int = 0
    max_keys: int | None = None
    sealed: bool = False
    """Whether the schema itself forbids other keys."""
    path: str = "#"


Option = Constant | Strings | Numbers | Arrays | Objects

ANYTHING = Shape()
ANYTHING.options += [Constant(None), Constant(True), Constant(False), Numbers(), Strings()]
ANYTHING.options += [Arrays([], ANYTHING), Objects({}, set(), [OtherKeys(Strings(), (), ANYTHING)])]


def read_shape(text: str, relaxations: Relaxations, *, arguments: bool = False) -> Shape:
    """Read a schema's JSON. That of a tool's `arguments` allows only objects."""
    nodes = [root := read_nodes(text, relaxations)]
    if arguments:
        # A tool that lists no properties takes none, unless it says so.
        said = {key: value for key, value in root.keywords.items() if key != "type" and value != []}
        closed = {"additionalProperties": NEVER} if said == {"properties": {}} else {}
        nodes.append(Node("#", {"type": "object", **closed}))
    shape = _Merger(relaxations).read(nodes)
    if not shape.options:
        kind = "object" if arguments else "value"
        raise InvalidSchemaError(f"{relaxations.subject} is invalid: no {kind} fits it; correct it")
    return shape


class _Case(NamedTuple):
    """Nodes that must all hold, for one choice of branches."""

    nodes: tuple[Node, ...] = ()
    branches: tuple[tuple[Node, int], ...] = ()
    """The branch that was taken at each `oneOf`."""
    scalars: tuple[Any, ...] | None = None
    """The only values that an `enum` leaves."""

    def __and__(self, other: "_Case") -> "_Case":
        scalars = other.scalars if self.scalars is None else self.scalars
        if self.scalars is not None and other.scalars is not None:
            shared = set(map(_identity, other.scalars))
            scalars = tuple(value for value in self.scalars if _identity(value) in shared)
        nodes = tuple(dict.fromkeys(self.nodes + other.nodes))
        return _Case(nodes, self.branches + other.branches, scalars)

    def values(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def counts(self, noun: str) -> tuple[int, int | None]:
        low = max(self.values(f"min{noun}"), default=0)
        high = min(self.values(f"max{noun}"), default=None)
        return int(low), None if high is None else int(high)


def _identity(value: Any) -> tuple[bool, Any]:
    """In JSON, 1 equals 1.0 and does not equal true."""
    return isinstance(value, bool), value


class _Merger:
    def __init__(self, relaxations: Relaxations) -> None:
        self._relaxations = relaxations
        self._shapes: dict[tuple[Node, ...], Shape] = {}
        self._waiting: list[tuple[Node, ...]] = []
        self._cases: dict[Node, list[_Case]] = {}
        self._branches: dict[tuple[Shape, Node], list[tuple[int, Shape]]] = {}
        self._work = 0

    def read(self, nodes: list[Node]) -> Shape:
        root = self._shape(nodes)
        while self._waiting:
            self._fill(self._waiting.pop())
        parts = [part for branches in self._branches.values() for _, part in branches]
        _prune([*self._shapes.values(), *parts])
        for (_, node), branches in self._branches.items():
            self._spend(len(branches) ** 2 // 100)
            pairs = itertools.permutations(branches, 2)
            if not all(i == j or _excludes(a, b) for (i, a), (j, b) in pairs):
                self._relaxations.add("oneOf", node.path)
        return root

    def _shape(self, nodes: Iterable[Node]) -> Shape:
        if not (key := tuple(dict.fromkeys(node for node in nodes if node.keywords))):
            return ANYTHING
        if key not in self._shapes:
            self._shapes[key] = Shape(path=key[0].path)
            self._waiting.append(key)
        return self._shapes[key]

    def _fill(self, nodes: tuple[Node, ...]) -> None:
        shape, cases = self._shapes[nodes], [_Case()]
        for node in nodes:
            cases = self._combine(cases, self._expand(node, ()), "allOf", node)
        for case in cases:
            options = list(self._options(case))
            shape.options += options
            for node, branch in case.branches:
                self._branches.setdefault((shape, node), []).append((branch, Shape(options)))

    def _expand(self, node: Node, above: tuple[Node, ...]) -> list[_Case]:
        """Multiply out the keywords that apply other schemas to the same value."""
        if node in self._cases:
            return self._cases[node]
        if node in above or len(above) > MAX_DEPTH:
            raise InvalidSchemaError(
                f"{self._relaxations.subject} is invalid: '$ref' leads from {node.path!r:.200} "
                f"back to itself, or through over {MAX_DEPTH} schemas; correct it"
            )
        above += (node,)
        # Properties keep the order in which the schema's keywords bring them in.
        cases = [_Case()]
        for keyword, value in node.keywords.items():
            factors: list[list[_Case]] = []
            if keyword == "properties":
                factors = [[_Case((node,))]]
            elif keyword == "allOf" or (keyword == "$ref" and isinstance(value, Node)):
                factors = [
                    self._expand(p, above) for p in (value if keyword == "allOf" else [value])
                ]
            elif keyword in ("anyOf", "oneOf"):
                factors = [[]]
                for at, part in enumerate(value):
                    taken = _Case(branches=((node, at),) if keyword == "oneOf" else ())
                    factors[0] += [taken & case for case in self._expand(part, above)]
            elif keyword in ("enum", "const"):
                factors = [_listed(value if keyword == "enum" else [value], node.path)]
            elif keyword == "not" and not value.keywords:
                factors = [[]]
            elif keyword in ("not", "$ref", "$dynamicRef", "$recursiveRef") or (
                keyword == "if" and ("then" in node.keywords or "else" in node.keywords)
            ):
                self._relaxations.add(keyword, node.path)
            for factor in factors:
                cases = self._combine(cases, factor, keyword, node)
        self._cases[node] = [case & _Case((node,)) for case in cases]
        return self._cases[node]

    def _combine(self, a: list[_Case], b: list[_Case], keyword: str, node: Node) -> list[_Case]:
        if min(len(a), len(b)) > 1 and len(a) * len(b) > _MAX_COMBINATIONS:
            self._relaxations.add(keyword, node.path)
            return a
        self._spend(max(len(a) * len(b) - 1, 0))
        return [left & right for left in a for right in b]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_SUBSCHEMAS:
            raise SchemaTooLargeError(
                f"{self._relaxations.subject} expands to over {MAX_SUBSCHEMAS:,} parts; simplify it"
            )

    def _relax(self, case: _Case, *keywords: str) -> None:
        for node, keyword in itertools.product(case.nodes, keywords):
            if node.keywords.get(keyword) not in (None, False, {}):
                self._relaxations.add(keyword, node.path)

    def _options(self, case: _Case) -> Iterator[Option]:
        self._spend(1 + len(case.nodes) // 8)
        types = set(TYPES)
        for named in case.values("type"):
            names = {name.lower() for name in ([named] if isinstance(named, str) else named)}
            types &= names | ({"integer"} if "number" in names else set())
        strings = self._strings(case) if "string" in types else None
        numbers = self._numbers(case, "number" not in types) if "integer" in types else None
        for value in (None, True, False) if case.scalars is None else case.scalars:
            if isinstance(value, str):
                fits = strings is not None and value in strings
            elif type_of(value) in ("integer", "number"):
                finite = isinstance(value, int) or math.isfinite(value)
                fits = numbers is not None and finite and exact(value) in numbers
            else:
                fits = type_of(value) in types
            if fits:
                yield Constant(value)
        if case.scalars is not None:
            return
        if numbers and not numbers.empty:
            if not numbers.enforceable:
                self._relax(case, "multipleOf")
                numbers = numbers.without_step()
            yield numbers
        if strings:
            yield strings
        if "array" in types:
            yield self._arrays(case)
        if "object" in types:
            yield self._objects(case)

    def _strings(self, case: _Case) -> Strings | None:
        strings = Strings(*case.counts("Length"))
        if strings.max_length is not None and strings.max_length < strings.min_length:
            return None
        for node, keyword in itertools.product(case.nodes, ("format", "pattern")):
            if (source := node.keywords.get(keyword)) is None:
                continue
            self._spend(20)
            if keyword == "format":
                source = f"^({FORMATS[source]})$" if source in FORMATS else None
            pattern = None if source is None else whole_match(source)
            narrower = replace(strings, patterns=(*strings.patterns, pattern or ""))
            if pattern and not narrower.failure():
                strings = narrower
            elif pattern and narrower.failure() == "empty":
                return None
            else:
                self._relaxations.add(keyword, node.path)
        return strings

    def _numbers(self, case: _Case, whole: bool) -> Numbers:
        def tightest(name: str, sign: int) -> Bound | None:
            bounds, exclusive = [], f"exclusive{name.title()}"
            for node, keyword in itertools.product(case.nodes, (name, exclusive)):
                value = node.keywords.get(keyword)
                if value is None or isinstance(value, bool):
                    continue
                if abs(value) > MAX_BOUND:
                    self._relaxations.add(keyword, node.path)
                    continue
                strict = keyword == exclusive or node.keywords.get(exclusive) is True
                bounds.append(Bound(sign * exact(value), strict))
            return max(bounds, default=None)

        low, high = tightest("minimum", 1), tightest("maximum", -1)
        steps = [*map(exact, case.values("multipleOf")), *[Fraction(1)] * whole]
        numerators, denominators = ([s.numerator for s in steps], [s.denominator for s in steps])
        step = Fraction(math.lcm(*numerators), math.gcd(*denominators)) if steps else None
        return Numbers(low, -high if high else None, step)

    def _arrays(self, case: _Case) -> Arrays:
        low, high = case.counts("Items")
        self._relax(case, *_UNSUPPORTED["array"], *["uniqueItems"] * (high is None or high > 1))
        # Each node gives schemas for the first items, and one for the rest.
        layouts: list[tuple[list[Node], Node | None]] = []
        for node in case.nodes:
            items = node.keywords.get("items")
            if isinstance(items, list):
                layouts.append((items, node.keywords.get("additionalItems")))
            else:
                layouts.append((node.keywords.get("prefixItems", []), items))
        *first, rest = (
            self._shape(filter(None, (head[at] if head[at:] else tail for head, tail in layouts)))
            for at in range(1 + max((len(head) for head, _ in layouts), default=0))
        )
        return Arrays(first, rest, low, high)

    def _objects(self, case: _Case) -> Objects:
        self._relax(case, *_UNSUPPORTED["object"])
        listed = dict.fromkeys(key for found in case.values("properties") for key in found)
        required = [key for node in case.nodes for key in _required(node)]
        rules = [self._key_rule(node) for node in case.nodes]
        patterns = tuple(dict.fromkeys(p for rule in rules for p in rule.patterns))
        names = self._key_names(case)

        def values(key: str | None, matched: list[str]) -> Shape:
            return self._shape(node for rule in rules for node in rule.schemas(key, matched))

        self._spend(len(listed) * len(patterns) + len(patterns) ** 2)
        properties = {
            key: values(key, [pattern for pattern in patterns if matches(pattern, key)])
            if any(
                key == name.value if isinstance(name, Constant) else key in name for name in names
            )
            else self._shape([NEVER])
            for key in [*listed, *required, *(n.value for n in names if isinstance(n, Constant))]
            if isinstance(key, str)
        }
        # A model would invent more keys, so an object that lists some and does not say gets none.
        says = case.values("additionalProperties") or case.values("patternProperties")
        low, high = case.counts("Properties")
        closed = listed and not says and low <= len(properties)
        others = [
            OtherKeys(
                replace(name, patterns=(*name.patterns, *matched)),
                tuple(pattern for pattern in patterns if pattern not in matched),
                values(None, matched),
            )
            for name in names
            if isinstance(name, Strings) and not closed
            for matched in [*([pattern] for pattern in patterns), []]
        ]
        if max(low, high or 0) > MAX_COUNTED_KEYS:
            self._relax(case, "minProperties", "maxProperties")
            low, high = 0, None
        sealed = any(rule.otherwise is NEVER and not rule.patterns for rule in rules)
        path = next((node.path for node in case.nodes), "#")
        return Objects(properties, set(required), others, low, high, sealed, path)

    def _key_rule(self, node: Node) -> "_KeyRule":
        patterns, otherwise = {}, node.keywords.get("additionalProperties")
        for source, values in node.keywords.get("patternProperties", {}).items():
            self._spend(20)
            if pattern := whole_match(source):
                patterns[pattern] = values
            else:
                self._relaxations.add("patternProperties", node.path)
                otherwise = None
        return _KeyRule(node.keywords.get("properties", {}), patterns, otherwise)

    def _key_names(self, case: _Case) -> list[Strings | Constant]:
        cases = [_Case((Node("#", {"type": "string"}),))]
        for node in case.values("propertyNames"):
            cases = self._combine(cases, self._expand(node, ()), "propertyNames", node)
        for node, _ in (branch for found in cases for branch in found.branches):
            self._relaxations.add("oneOf", node.path)
        options = (option for found in cases for option in self._options(found))
        return [option for option in options if isinstance(option, Strings | Constant)]


class SchemaTooLargeError(UsageError):
    pass


class _KeyRule(NamedTuple):
    """What one node says about the values of an object's keys."""

    listed: dict[str, Node]
    patterns: dict[str, Node]
    otherwise: Node | None

    def schemas(self, key: str | None, matched: list[str]) -> list[Node]:
        found = [self.listed[key]] if key in self.listed else []
        found += [self.patterns[pattern] for pattern in matched if pattern in self.patterns]
        return found or ([self.otherwise] if self.otherwise else [])


def _required(node: Node) -> list[str]:
    """In the oldest drafts, a property says so itself."""
    named, listed = node.keywords.get("required"), node.keywords.get("properties", {})
    marked = [key for key, part in listed.items() if part.keywords.get("required") is True]
    return (named if isinstance(named, list) else []) + marked


def _listed(values: list[Any], path: str) -> list[_Case]:
    """An array or an object in an `enum` becomes a schema that fits only it."""
    scalars = tuple(value for value in values if not isinstance(value, list | dict))
    cases = [_Case(scalars=scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = [Node(path, {"const": item}) for item in value]
            keywords = {"prefixItems": items, "minItems": len(items), "maxItems": len(items)}
        elif isinstance(value, dict):
            members = {key: Node(path, {"const": item}) for key, item in value.items()}
            keywords = {"properties": members, "required": [*value], "additionalProperties": NEVER}
        else:
            continue
        cases.append(_Case((Node(path, {"type": type_of(value), **keywords}),)))
    return cases


def _prune(shapes: list[Shape]) -> None:
    """Remove what no finite value fits, so that a model is never led into a dead end."""
    possible = {ANYTHING}

    def is_possible(option: Option) -> bool:
        if isinstance(option, Arrays):
            needed = [*option.first, option.rest][: option.min_items]
            fits = option.max_items is None or option.min_items <= option.max_items
            return fits and possible.issuperset(needed)
        if isinstance(option, Objects):
            keys = [key for key, shape in option.properties.items() if shape in possible]
            unlimited = any(other.values in possible for other in option.others)
            fewest = max(option.min_keys, len(option.required))
            fits = option.max_keys is None or fewest <= option.max_keys
            return fits and option.required <= set(keys) and (unlimited or fewest <= len(keys))
        return True

    waiting = shapes[::-1]
    while True:
        # Parts are made after their wholes, so in this order most shapes are settled in one pass.
        before = len(possible)
        possible.update(shape for shape in waiting if any(map(is_possible, shape.options)))
        waiting = [shape for shape in waiting if shape not in possible]
        if len(possible) == before:
            break
    for shape in shapes:
        shape.options = list(filter(is_possible, shape.options))


def _excludes(a: Shape, b: Shape, depth: int = 0) -> bool:
    """Whether it is certain that no value written for `a` also fits `b`."""
    if depth > _MAX_COMPARISON_DEPTH:
        return False
    constants = {_identity(option.value) for option in b.options if isinstance(option, Constant)}
    kinds = [option for option in b.options if not isinstance(option, Constant)]
    return all(
        _identity(mine.value) not in constants and not any(_holds(k, mine.value) for k in kinds)
        if isinstance(mine, Constant)
        else all(_differs(mine, theirs, depth + 1) for theirs in b.options)
        for mine in a.options
    )


def _holds(option: Option, value: Any) -> bool:
    if isinstance(option, Strings):
        return isinstance(value, str) and value in option
    return isinstance(option, Numbers) and type(value) in (int, float) and exact(value) in option


def _differs(a: Option, b: Option, depth: int) -> bool:
    if isinstance(b, Constant):
        return not _holds(a, b.value)
    if isinstance(a, Numbers) and isinstance(b, Numbers):
        return Numbers(a.low, b.high, a.step).empty or Numbers(b.low, a.high, a.step).empty
    if isinstance(a, Strings) and isinstance(b, Strings):
        longest = min((s.max_length for s in (a, b) if s.max_length is not None), default=None)
        both = Strings(max(a.min_length, b.min_length), longest, a.patterns + b.patterns)
        return both.failure() == "empty"
    if isinstance(a, Objects) and isinstance(b, Objects):
        for key in a.required | b.required:
            mine, theirs = a.properties.get(key), b.properties.get(key)
            if mine and theirs and _excludes(mine, theirs, depth):
                return True
            if not theirs and b.sealed:
                return True
            if not mine and not any(other.values.options for other in a.others):
                return True
        return False
    return type(a) is not type(b)
