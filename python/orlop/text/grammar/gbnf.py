"""Reads GBNF, llama.cpp's grammar notation."""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from orlop.errors import UsageError
from orlop.text.grammar.expressions import (
    NOTHING,
    Characters,
    Choice,
    Expression,
    Reference,
    Repeat,
    Sequence,
    choice,
    repeated,
    sequence,
)

MAX_GBNF_CHARACTERS = 1 << 16
MAX_NESTING = 32
_MAX_INLINE_HEIGHT = 48
_MAX_INLINE_SIZE = 100_000

_TOKEN = re.compile(
    r"""(?:\s+|\#[^\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^]\\]|\\.)*)\]
    | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
    | (?P<sign>[()|.])
    | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"(?:\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|.)"
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL | re.ASCII)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_Tokens = list[tuple[str, str]]


def read_gbnf(source: str) -> dict[str, Expression]:
    """Return the body of each rule. A rule that cannot recur is put in place of its name."""
    tokens = _split_rules(source)
    uses = {rule: {text for kind, text in tokens[rule] if kind == "name"} for rule in tokens}
    if missing := {"root"}.union(*uses.values()) - set(tokens):
        raise _fault(f"lacks the rule {min(missing)!r}")
    rules: dict[str, Expression] = {}
    inline: dict[str, Expression] = {}
    for rule in _used_first(uses):
        body = rules[rule] = _without_tail_call(rule, _expression(tokens[rule], inline))
        if body.regular and body.height <= _MAX_INLINE_HEIGHT and body.size <= _MAX_INLINE_SIZE:
            inline[rule] = body
    return rules


def _split_rules(source: str) -> dict[str, _Tokens]:
    if not isinstance(source, str) or len(source) > MAX_GBNF_CHARACTERS:
        raise _fault(f"is not text of at most {MAX_GBNF_CHARACTERS:,} characters")
    rules: dict[str, _Tokens] = {}
    tokens = None
    for match in _TOKEN.finditer(source):
        if not (kind := match.lastgroup):
            continue
        if kind == "rule":
            tokens = rules[match[kind]] = []
        elif kind == "stray" or tokens is None:
            line = source.count("\n", 0, match.start()) + 1
            raise _fault(f"has an unexpected {match[0][:20]!r} in line {line}")
        else:
            tokens.append((kind, match[kind]))
    return rules


def _used_first(uses: dict[str, set[str]]) -> list[str]:
    """Put each rule after those that it uses. Rules that depend on a cycle come last."""
    sorter = TopologicalSorter({rule: used - {rule} for rule, used in uses.items()})
    with suppress(CycleError):
        sorter.prepare()
    order: list[str] = []
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return list(dict.fromkeys([*order, *uses]))


def _expression(tokens: _Tokens, inline: dict[str, Expression]) -> Expression:
    # The open parentheses, each with its alternatives, each with its items.
    groups: list[list[list[Expression]]] = [[[]]]
    for kind, text in tokens:
        items = groups[-1][-1]
        if kind == "name":
            items.append(inline.get(text) or Reference(text))
        elif kind == "text":
            codes = map(_code, re.findall(_CHARACTER, text, re.DOTALL | re.ASCII))
            items.append(sequence([Characters([(code, code)]) for code in codes]))
        elif kind == "set":
            items.append(_character_set(text))
        elif kind == "repeat" and items:
            items[-1] = repeated(items[-1], *_counts(text))
        elif text == ".":
            items.append(Characters([], negated=True))
        elif text == "|":
            groups[-1].append([])
        elif text == "(":
            groups.append([[]])
        elif text == ")" and groups[1:]:
            inner = choice(list(map(sequence, groups.pop())))
            groups[-1][-1].append(inner)
        else:
            raise _fault(f"has a misplaced {text!r}")
        # Each level of parentheses adds at most a choice, a sequence and a repetition.
        too_high = items and items[-1].height > _MAX_INLINE_HEIGHT + 3 * (MAX_NESTING + 1)
        if len(groups) > MAX_NESTING + 1 or too_high:
            raise _fault(f"is nested over {MAX_NESTING} deep")
    if groups[1:]:
        raise _fault("has an unclosed '('")
    return choice(list(map(sequence, groups[0])))


def _counts(text: str) -> tuple[int, int | None]:
    if text in _COUNTS:
        return _COUNTS[text]
    counts = text[1:-1].split(",")
    low, high = int(counts[0]), int(counts[-1]) if counts[-1].strip() else None
    if high is not None and high < low:
        raise _fault(f"has the impossible repetition {{{low},{high}}}")
    return low, high


def _character_set(text: str) -> Characters:
    negated = text.startswith("^")
    ranges = [(_code(low), _code(high or low)) for low, high in _RANGE.findall(text[negated:])]
    found = Characters(ranges, negated)
    if not found.ranges or any(high < low for low, high in ranges):
        raise _fault(f"has an empty or reversed range in {f'[{text}]'[:40]!r}")
    return found


def _code(character: str) -> int:
    if character[2:]:
        return int(character[2:], 16)
    return ord(_ESCAPES.get(character[1:], character[-1]))


def _without_tail_call(rule: str, body: Expression) -> Expression:
    """Turn `list ::= item list | last` into `item* last`.

    An Earley parser keeps an item for each open call, so the first form fails on a long list.
    """
    loops: list[Expression] = []
    exits: list[Expression] = []
    for option in _options(body):
        *head, last = option.parts if isinstance(option, Sequence) and option.parts else [option]
        tails = _options(last)
        others = [t for t in tails if not (isinstance(t, Reference) and t.name == rule)]
        if len(others) == len(tails):
            exits.append(option)
            continue
        loops.append(sequence(head))
        if others:
            exits.append(sequence([*head, choice(others)]))
    if not loops or not exits:
        return body
    return sequence([repeated(choice(loops), 0, None), choice(exits)])


def _options(expression: Expression) -> list[Expression]:
    if isinstance(expression, Repeat) and (expression.low, expression.high) == (0, 1):
        return [*_options(expression.parts[0]), NOTHING]
    return expression.parts if isinstance(expression, Choice) else [expression]


def _fault(cause: str) -> UsageError:
    return UsageError(f"the grammar {cause}; correct its GBNF")
