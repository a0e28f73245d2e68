"""Writes the rules for the JSON values of a shape."""

import json
from typing import NamedTuple

from orlop.text.grammar.keywords import Relaxations
from orlop.text.grammar.lark import (
    MAX_COUNT,
    Rules,
    all_of,
    containing,
    either,
    literal,
    repeat,
    when,
)
from orlop.text.grammar.numbers import Numbers, digits_of, exact
from orlop.text.grammar.shapes import Arrays, Constant, Objects, Option, OtherKeys, Shape
from orlop.text.grammar.strings import Strings, matches

SPACE = r"[ \t\r\n]{0,40}"
"""It is bounded, or a model could pad a document for ever."""
_COMMA, _COLON = f"/{SPACE},{SPACE}/", f"/{SPACE}:{SPACE}/"
_OPEN_ARRAY, _CLOSE_ARRAY = rf"/\[{SPACE}/", rf"/{SPACE}\]/"
_OPEN_OBJECT, _CLOSE_OBJECT = rf"/\{{{SPACE}/", rf"/{SPACE}\}}/"
_UNESCAPED = r'[^"\\\x00-\x1f]'
_CHARACTER = (
    rf'/{_UNESCAPED}|\\["\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{{3}}|d[0-7][0-9a-f]{{2}})'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})/"
)
_QUOTE = literal('"')
_BARE_WORD = r"""[^:=,{}\[\]()<"'\s]+"""
_BARE_KEY = f"{_BARE_WORD}( {_BARE_WORD})*"

# A rule's parameter has 64 bits: one for each key that has come, and then a count.
_KEY_BITS = 52
_COUNT = f"[{_KEY_BITS}:64]"


class Member(NamedTuple):
    """A key of an object whose keys come in any order."""

    key: str | OtherKeys
    values: Shape
    condition: str
    """When it may come, in terms of the rule's parameter."""
    updates: tuple[str, ...]
    """What its coming does to the parameter."""


class Members:
    """Tracks the keys of an object in a rule's parameter, so that they may come in any order."""

    def __init__(self, objects: Objects, relaxations: Relaxations) -> None:
        needed = len(objects.required)
        if needed > _KEY_BITS:
            relaxations.add("required", objects.path)
        fewest = objects.min_keys - needed
        has_room = "" if objects.max_keys is None else f"lt({_COUNT}, {objects.max_keys - needed})"
        counted = (f"incr({_COUNT})",) if has_room or fewest > 0 else ()

        keys = [key for key, values in objects.properties.items() if values.options]
        keys.sort(key=lambda key: key not in objects.required)
        self.all: list[Member] = []
        for bit, key in enumerate(keys):
            # A key without a bit may be repeated.
            absent, mark = (
                (f"bit_clear({bit})", (f"set_bit({bit})",)) if bit < _KEY_BITS else ("", ())
            )
            room, count = ("", ()) if bit < needed else (has_room, counted)
            self.all.append(
                Member(key, objects.properties[key], all_of([absent, room]), mark + count)
            )
        others = [other for other in objects.others if other.values.options]
        self.all += [Member(other, other.values, has_room, counted) for other in others]
        unlimited = bool(others or keys[_KEY_BITS:])
        if unlimited and fewest > 1:
            # A repeated key would be counted twice.
            relaxations.add("minProperties", objects.path)

        has_required = f"is_ones([0:{min(needed, _KEY_BITS)}])" if needed else ""
        self.complete = all_of([has_required, f"ge({_COUNT}, {fewest})" if fewest > 0 else ""])
        """When the object may end, or "" if it always may."""
        unused = "" if unlimited or not keys else f"not(is_ones([0:{len(keys)}]))"
        self.more = all_of([unused, has_room])
        """When another key can come, or "" if one always can."""
        if has_room and has_required:
            self.more = f"or(not({has_required}), {self.more})"
        if objects.max_keys == 0:
            self.all = []

    @staticmethod
    def then(rules: Rules, rule: str, updates: tuple[str, ...]) -> str:
        """Return a use of `rule` with the parameter updated. One use makes only one update."""
        for update in updates[1:]:
            step = rules.reserve()
            # Without a condition, llguidance would take the rule for an alias and lose its update.
            rules.define(f"{step}::_", when(f"{rule}::{update}", "ge(_, 0)"))
            rule = step
        return f"{rule}::{updates[0] if updates else '_'}"


class ValueWriter:
    """With `quote`, keys may also be bare, and strings may be unescaped between two of it."""

    def __init__(self, rules: Rules, *, ordered: bool, quote: str = "") -> None:
        self._rules, self._ordered, self._quote = rules, ordered, quote
        self._names: dict[Shape, str] = {}
        self._waiting: list[Shape] = []

    def write(self, shape: Shape, relaxations: Relaxations) -> str:
        """Return the name of the shape's rule."""
        name = self._value(shape)
        while self._waiting:
            shape = self._waiting.pop()
            self._rules.define(self._names[shape], self._body(shape.options, relaxations))
        return name

    def _value(self, shape: Shape) -> str:
        if not any(isinstance(option, Arrays | Objects) for option in shape.options):
            return self._rules.rule(either(self._scalars(shape.options)))
        if shape not in self._names:
            self._names[shape] = self._rules.reserve()
            self._waiting.append(shape)
        return self._names[shape]

    def _body(self, options: list[Option], relaxations: Relaxations) -> str:
        choices = self._scalars(options)
        for option in options:
            if isinstance(option, Arrays):
                choices.append(self._array(option))
            elif isinstance(option, Objects):
                choices.append(self._object(option, relaxations))
        return either(choices)

    def _scalars(self, options: list[Option]) -> list[str]:
        terminals, rules = [], []
        for option in options:
            if isinstance(option, Constant):
                terminals.append(self._constant(option))
            elif isinstance(option, Numbers) and option.regular:
                terminals.append(option.terminal())
            elif isinstance(option, Strings) and not option.patterns:
                text = repeat(
                    self._rules.terminal(_CHARACTER), option.min_length, option.max_length
                )
                terminals.append(f"{_QUOTE} {text} {_QUOTE}")
            elif isinstance(option, Numbers | Strings):
                rules.append(self._rules.rule(option.json_rule()))
            if isinstance(option, Strings) and self._quote:
                quote = literal(self._quote)
                terminals.append(f"{quote} ({option.terminal()} & ~{containing(quote)}) {quote}")
        return [self._rules.terminal(either(terminals)), *rules] if terminals else rules

    def _constant(self, constant: Constant) -> str:
        value = constant.value
        if isinstance(value, str) and self._quote and self._quote not in value:
            return f"{json_spellings(value)} | {literal(self._quote + value + self._quote)}"
        return json_spellings(value)

    def _array(self, arrays: Arrays) -> str:
        low, high = arrays.min_items, arrays.max_items
        shapes = [*arrays.first, arrays.rest]
        for at, shape in enumerate(shapes):
            if not shape.options:
                high = at if high is None else min(high, at)
        if high == 0:
            return f"{_OPEN_ARRAY} {_CLOSE_ARRAY}"
        first, items = (arrays.first or shapes)[:high], ""
        if high is None or high > len(first):
            item = self._rules.rule(f"{_COMMA} {self._value(arrays.rest)}")
            most = None if high is None or high > MAX_COUNT else high - len(first)
            items = repeat(item, max(low - len(first), 0), most)
        for at, shape in reversed(list(enumerate(first))):
            items = self._rules.rule(f"{_COMMA if at else ''} {self._value(shape)} {items}")
            items += "?" * (at >= low)
        return f"{_OPEN_ARRAY} {items} {_CLOSE_ARRAY}"

    def _object(self, objects: Objects, relaxations: Relaxations) -> str:
        counted = objects.max_keys is not None or objects.min_keys > len(objects.required)
        in_order = self._ordered or not objects.properties or len(objects.required) > _KEY_BITS
        if in_order and not counted:
            return f"{_OPEN_OBJECT} {self._in_order(objects)} {_CLOSE_OBJECT}"
        members = Members(objects, relaxations)
        empty = [] if members.complete else [f"{_OPEN_OBJECT} {_CLOSE_OBJECT}"]
        if not members.all:
            return empty[0]
        member, after = self._rules.reserve(), self._rules.reserve()
        choices = (
            when(
                f"{self._member(objects, one.key, one.values)} "
                f"{Members.then(self._rules, after, one.updates)}",
                one.condition,
            )
            for one in members.all
        )
        self._rules.define(f"{member}::_", either(choices))
        ends = when(_CLOSE_OBJECT, members.complete), when(f"{_COMMA} {member}::_", members.more)
        self._rules.define(f"{after}::_", either(ends))
        return either([*empty, f"{_OPEN_OBJECT} {member}::0"])

    def _in_order(self, objects: Objects) -> str:
        """The listed keys come in the schema's order, and any others after them."""
        listed = [
            (self._rules.rule(self._member(objects, key, values)), key in objects.required)
            for key, values in objects.properties.items()
            if values.options
        ]
        others = [self._member(objects, o, o.values) for o in objects.others if o.values.options]
        other = self._rules.rule(either(others)) if others else ""
        rest = f"({_COMMA} {other})*" if other else ""
        # Any key up to the first required one may be the first, which has no comma.
        starts = [f"{other} {rest}"] if other and not objects.required else []
        last_start = next((at for at, (_, needed) in enumerate(listed) if needed), len(listed))
        for at, (member, needed) in reversed(list(enumerate(listed))):
            if at <= last_start:
                rest = rest and self._rules.rule(rest)
                starts.append(f"{member} {rest}")
            rest = f"({_COMMA} {member}){'' if needed else '?'} {rest}"
        return self._rules.rule(either(starts)) + "?" * (not objects.required) if starts else ""

    def _member(self, objects: Objects, key: str | OtherKeys, values: Shape) -> str:
        if isinstance(key, str):
            spellings = self._constant(Constant(key))
            if self._quote and matches(_BARE_KEY, key):
                spellings += f" | {literal(key)}"
        elif objects.properties or key.excluded or key.names != Strings():
            # An escape could disguise a listed key.
            name = self._rules.terminal(other_key(objects, key))
            spellings = f"{_QUOTE} ({name} & /{_UNESCAPED}*/) {_QUOTE}"
            if self._quote:
                spellings += f" | {self._quoted_or_bare(f'({name} & /{_BARE_KEY}/)')}"
        else:
            spellings = self._scalars([Strings()])[0]
            if self._quote:
                spellings += f" | {self._quoted_or_bare(f'/{_BARE_KEY}/')}"
        return f"{self._rules.terminal(spellings)} {_COLON} {self._value(values)}"

    def _quoted_or_bare(self, key: str) -> str:
        return f"{key} | {literal(self._quote)} {key} {literal(self._quote)}"


def other_key(objects: Objects, keys: OtherKeys) -> str:
    """Return a terminal for the text of keys that are not listed."""
    taken = either([*map(literal, objects.properties), *(f"/{p}/" for p in keys.excluded)])
    return keys.names.terminal() + (f" & ~({taken})" if taken else "")


def json_spellings(value: str | float | bool | None) -> str:
    spellings = [json.dumps(value)]
    if isinstance(value, str) and value == value.encode(errors="replace").decode():
        spellings.append(json.dumps(value, ensure_ascii=False))
    elif isinstance(value, float):
        spellings.append("-" * (value < 0) + ".".join(filter(None, digits_of(exact(value)))))
    return either(map(literal, spellings))
