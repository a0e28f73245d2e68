"""Translates GBNF, llama.cpp's grammar notation, into llguidance's Lark.

llguidance's own translator refuses plain grammars such as `root ::= ([0-9]+)?`.
"""

import re

from orlop.errors import UsageError

MAX_GBNF_CHARACTERS = 1 << 16
_MAX_NESTING = 24
_MAX_TERMINAL_HEIGHT = 12

_TOKEN = re.compile(
    r"""(?:\s+|\#[^\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^]\\]|\\.)*)\]
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<sign>[()|.])
    | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[\da-f]{2}|\\u[\da-f]{4}|\\U[\da-f]{8}|\\.|.", re.DOTALL | re.I)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

_Tokens = list[tuple[str, str]]


def gbnf_rules(source: str) -> str:
    """Return Lark rules whose `start` is the grammar's `root`."""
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
    uses = {rule: {text for kind, text in rules[rule] if kind == "name"} for rule in rules}
    if missing := {"root"}.union(*uses.values()) - set(rules):
        raise _fault(f"lacks the rule {min(missing)!r}")

    # A rule that cannot recur is a terminal, which llguidance matches as one fast pattern.
    regular: set[str] = set()
    for _ in range(_MAX_TERMINAL_HEIGHT):
        regular = {rule for rule, used in uses.items() if used <= regular}
    names = {rule: f"{'G' if rule in regular else 'g'}{at}" for at, rule in enumerate(rules)}
    lines = [f"{names[rule]}: {_expression(rules[rule], names)}" for rule in rules]
    return "\n".join([f"start: {names['root']}", *lines])


def _expression(tokens: _Tokens, names: dict[str, str]) -> str:
    groups: list[list[list[str]]] = [[[]]]
    """The open parentheses, each with its alternatives, each with its items."""
    for kind, text in tokens:
        items = groups[-1][-1]
        if kind == "name":
            items.append(names[text])
        elif kind == "text":
            items.append(f"/{_pattern(text, '')}/" if text else '""')
        elif kind == "set":
            negated = text.startswith("^")
            items.append(f"/[{'^' * negated}{_pattern(text[negated:], '-')}]/")
        elif kind == "repeat" and items and items[-1][-1] not in "*+?}":
            items[-1] += "".join(text.split())
        elif text == ".":
            items.append("/(?s:.)/")
        elif text == "|":
            groups[-1].append([])
        elif text == "(" and len(groups) < _MAX_NESTING:
            groups.append([[]])
        elif text == ")" and groups[1:]:
            inner = _alternatives(groups.pop())
            groups[-1][-1].append(f"({inner})")
        else:
            raise _fault(f"has a misplaced or too deeply nested {text!r}")
    if groups[1:]:
        raise _fault("has an unclosed '('")
    return _alternatives(groups[0])


def _alternatives(group: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in group)


def _pattern(text: str, dash: str) -> str:
    """Spell each character by its number. An inner `dash` stays, to make a range."""
    spelled, characters = [], _CHARACTER.findall(text)
    for at, character in enumerate(characters):
        if character == dash and 0 < at < len(characters) - 1:
            spelled.append(dash)
            continue
        plain = _ESCAPES.get(character[1:], character[-1])
        spelled.append(f"\\x{{{int(character[2:], 16) if character[2:] else ord(plain):x}}}")
    return "".join(spelled)


def _fault(cause: str) -> UsageError:
    return UsageError(f"the grammar {cause}; correct its GBNF")
