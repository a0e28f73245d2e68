"""Writes the Lark grammar of a reply that must be a tool call, or JSON, or either."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from orlop.text.formats import CallFormat, to_json
from orlop.text.grammar.compiler import json_rule
from orlop.text.schemas import Schema, closed, loosened, properties, required, standalone, types_of
from orlop.text.tokenizer import Tokenizer

_ID = "\0"
_NOTHING = '""'


def reply_grammars(
    tokenizer: Tokenizer,
    format: CallFormat,
    tools: Mapping[str, Schema],
    *,
    parallel: bool,
    schema: Schema | None = None,
    prefix: str = "",
) -> Iterator[str]:
    """Yield ever looser grammars for calls to `tools`, or `prefix` and JSON fitting `schema`."""
    steps: list[tuple[Callable[[Schema], Schema], Callable[[Schema], Schema]]] = [
        (closed, closed),
        (closed, _loose),
        (_loose, _loose),
        (_loose, lambda _: {}),
    ]
    for for_answer, for_tools in steps:
        rules, choices = _Rules(tokenizer, format), []
        if tools:
            choices.append(rules.calls({k: for_tools(v) for k, v in tools.items()}, parallel))
        if schema is not None:
            choices.append(f"{rules.text(prefix)} {rules.add(json_rule(for_answer(schema)))}")
        yield "\n".join([f"start: {' | '.join(choices)}", *rules.lines])


def prefixed(tokenizer: Tokenizer, prefix: str, lark: str) -> str:
    """Return a grammar for `prefix` and then what `lark` allows."""
    if not prefix:
        return lark
    return f"start: {_literal(tokenizer, prefix)} answer\nanswer: %lark {{\n{lark}\n}}"


def _literal(tokenizer: Tokenizer, text: str) -> str:
    """No text in a grammar matches a control token, so those go by id."""
    return " ".join(
        f"<[{tokenizer.controls[part]}]>" if index % 2 else to_json(part)
        for index, part in enumerate(tokenizer.control_pattern.split(text))
        if part
    )


def _loose(schema: Schema) -> Schema:
    result: Schema = closed(loosened(schema))
    return result


class _Rules:
    def __init__(self, tokenizer: Tokenizer, format: CallFormat) -> None:
        self.lines: list[str] = []
        self._tokenizer, self._format = tokenizer, format
        self._names: dict[str, str] = {}

    def add(self, body: str, option: str = "") -> str:
        if body not in self._names:
            self._names[body] = f"r{len(self.lines)}"
            self.lines.append(f"{self._names[body]}{option}: {body}")
        return self._names[body]

    def text(self, text: str) -> str:
        return _literal(self._tokenizer, text)

    def calls(self, tools: Mapping[str, Schema], parallel: bool) -> str:
        format = self._format
        call = self.add(" | ".join(self._call(name, schema) for name, schema in tools.items()))
        more = f"({self.text(format.between)} {call})*" if parallel and format.parallel else ""
        return f"{self.text(format.begin)} {call} {more} {self.text(format.end)}"

    def _call(self, name: str, schema: Schema) -> str:
        format = self._format
        head = " /[a-zA-Z0-9]{9}/ ".join(map(self.text, format.head(name, _ID).split(_ID)))
        if format.quote:
            arguments = f'"{{" {self._members(schema, sorted(properties(schema)), ",")} "}}"'
        elif format.parameter:
            arguments = self._members(schema, list(properties(schema)), "")
        else:
            empty = {"additionalProperties": False} if schema.get("properties") == {} else {}
            arguments = self.add(json_rule({**empty, **schema, "type": "object"}))
        return f"{head} {arguments} {self.text(format.tail)}"

    def _members(self, schema: Schema, keys: list[str], comma: str) -> str:
        """Each key comes at most once and in order, so that a call must end."""
        needed, first, rest = required(schema), "", ""
        for key in reversed(keys):
            member = self.add(self._member(key, standalone(properties(schema)[key], schema)))
            skipped = "" if key in needed else f" | {first or _NOTHING}"
            first = self.add(f"{member} {rest}{skipped}")
            rest = self.add(f"({self.text(comma)} {member}){'' if key in needed else '?'} {rest}")
        return first

    def _member(self, key: str, schema: Schema) -> str:
        quote, tags = self._format.quote, self._format.parameter
        if tags:
            start, end = tags.open + key, tags.close
            raw, other = (
                (start + tags.middle, end),
                (start + (tags.json_middle or tags.middle), end),
            )
        else:
            raw, other = (f"{key}:{quote}", quote), (f"{key}:", "")
        types, choices = types_of(schema, schema), []
        listed: Any = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list) and listed:
            return " | ".join(
                self.text(value.join(raw) if isinstance(value, str) else to_json(value).join(other))
                for value in listed
            )
        if "string" in types or (tags and not types):
            choices.append(f"{self.text(raw[0])} {self._any_text_until(raw[1])}")
        if not choices or (quote and types != {"string"}):
            value = self.add(json_rule(schema))
            choices.append(f"{self.text(other[0])} {value} {self.text(other[1])}")
        return " | ".join(choices)

    def _any_text_until(self, marker: str) -> str:
        plain = self._tokenizer.control_pattern.split(marker)[0]
        if plain == marker:
            plain = marker.rstrip()
            text = self.add(f"/(?s:.*)/ {self.text(plain)}", "[lazy]")
        else:
            # The control token in the marker ends the text, since no pattern matches it.
            text = self.add("/(?s:.*)" + "".join(f"\\x{{{ord(c):x}}}" for c in plain) + "/")
        return f"{text} {self.text(marker[len(plain) :])}"
