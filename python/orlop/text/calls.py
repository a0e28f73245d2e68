"""Reads tool calls in any `CallFormat`."""

import json
import os.path
import re
from collections.abc import Mapping

from orlop.text.events import EventWriter
from orlop.text.formats import CallFormat, Parameter, first_word, to_json
from orlop.text.scanner import SPACES, Scanner, Step
from orlop.text.schemas import Schema, properties, types_of
from orlop.text.values import copy_value, escaping, read_key, strict_json, typed

_NAME = re.compile(r'[^\s<>{}\[\]"]*')
_KEY = re.compile(r'[^<>"\n]*')
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')


class CallReader:
    """`tools` maps each offered name to the schema of its arguments."""

    def __init__(
        self, scanner: Scanner, out: EventWriter, format: CallFormat, tools: Mapping[str, Schema]
    ) -> None:
        self._scanner, self._out, self._format, self._tools = scanner, out, format, tools

    def read(self, marker: str) -> Step[str]:
        """Read the calls that start at `marker`, and return the text that proved to be none."""
        scanner, format = self._scanner, self._format
        scanner.record()
        doubtful = marker != format.trigger or not marker
        if format.arguments_key:
            yield from scanner.take(marker)
            whole = yield from self._objects(doubtful)
        else:
            whole = yield from self._named_calls(doubtful)
        return self._leftover(whole)

    def read_json(self, name: str) -> Step[str]:
        """Read the arguments of a call whose name has been read, and return what `read` does."""
        self._scanner.record()
        return self._leftover((yield from self._json_call(name)))

    def _leftover(self, whole: bool) -> str:
        text = self._scanner.recorded()
        return "" if whole or self._out.break_call(cut=self._scanner.exhausted) else text

    def _end_call(self) -> None:
        self._out.end_call()
        self._scanner.record()

    def _objects(self, doubtful: bool) -> Step[bool]:
        """Models mix up one object, several and a list, so each is read in every format."""
        scanner, format = self._scanner, self._format
        listed = yield from scanner.expect("[")
        while (yield from self._object(doubtful)):
            yield from scanner.span(SPACES)
            yield from scanner.take(",", ";")
            yield from scanner.span(SPACES)
            if not (yield from scanner.ahead("{")):
                yield from scanner.expect("]" * listed)
                yield from scanner.expect(format.close or format.end.removeprefix("]"))
                return True
        return False

    def _object(self, doubtful: bool) -> Step[bool]:
        scanner, out = self._scanner, self._out
        if not (yield from scanner.expect("{")):
            return False
        named, arguments = False, None
        while not (closed := (yield from scanner.expect("}"))):
            key = yield from read_key(scanner)
            if key is None or (doubtful and key not in ('"name"', '"type"', *_ARGUMENT_KEYS)):
                break
            yield from scanner.span(SPACES)
            wanted = key in _ARGUMENT_KEYS and arguments is None
            streams = wanted and named and (yield from scanner.peek()) == "{"
            parts: list[str] = []
            if not (yield from copy_value(scanner, out.arguments if streams else parts.append)):
                break
            if wanted:
                if (arguments := "" if streams else _object_text("".join(parts))) is None:
                    break
            elif key == '"name"' and not named:
                name = json.loads("".join(parts))
                if not (named := isinstance(name, str) and self._accepts(name, doubtful)):
                    break
                out.start_call(name)
            if not (yield from scanner.expect(",")):
                closed = yield from scanner.expect("}")
                break
        # Whole arguments make a whole call, even if the brace after them is missing.
        if not named or (arguments is None and not closed):
            return False
        out.arguments("{}" if arguments is None else arguments)
        self._end_call()
        return True

    def _accepts(self, name: str, doubtful: bool) -> bool:
        return name in self._tools or bool(name and not doubtful and name.isprintable())

    def _named_calls(self, doubtful: bool) -> Step[bool]:
        scanner, format = self._scanner, self._format
        if not (yield from scanner.expect(format.begin)):
            return False
        while (yield from self._named_call(doubtful)):
            yield from scanner.span(SPACES)
            if not format.begin or not (yield from scanner.ahead(first_word(format.open))):
                yield from scanner.expect(format.end)
                return True
        return False

    def _named_call(self, doubtful: bool) -> Step[bool]:
        scanner, format = self._scanner, self._format
        if not (yield from scanner.expect(format.short_open if doubtful else format.open)):
            return False
        yield from scanner.span(SPACES)
        name = yield from scanner.span(_NAME)
        if (yield from scanner.take(format.id_open)):
            yield from scanner.span(_NAME)
        if not self._accepts(name, doubtful) or not (yield from scanner.expect(format.named)):
            return False
        if format.parameter:
            return (yield from self._tagged_call(name, format.parameter))
        if whole := (yield from self._json_call(name)):
            yield from scanner.expect(format.close)
        return whole

    def _json_call(self, name: str) -> Step[bool]:
        yield from self._scanner.span(SPACES)
        if (yield from self._scanner.peek()) != "{":
            return False
        self._out.start_call(name)
        if whole := (yield from copy_value(self._scanner, self._out.arguments, self._format.quote)):
            self._end_call()
        return whole

    def _tagged_call(self, name: str, tags: Parameter) -> Step[bool]:
        scanner, out, close = self._scanner, self._out, self._format.close
        follows = first_word(tags.open), first_word(close)
        yield from scanner.span(SPACES)
        if not (marker := (yield from scanner.ahead(*follows))):
            return False
        out.start_call(name)
        out.arguments("{")
        schema, comma = self._tools.get(name, {}), ""
        while marker == follows[0]:
            if not (yield from scanner.expect(tags.open)):
                return False
            key = (yield from scanner.span(_KEY)).strip()
            types = yield from self._value_types(tags, schema, key)
            if types is None:
                return False
            out.arguments(f"{comma}{to_json(key)}: ")
            marker, comma = (yield from self._tagged_value(tags, types, follows)), ", "
        if marker:
            out.arguments("}")
            self._end_call()
            yield from scanner.expect(close)
        return bool(marker)

    def _value_types(self, tags: Parameter, schema: Schema, key: str) -> Step[set[str] | None]:
        """Read from a key to its value."""
        scanner = self._scanner
        if tags.json_middle:
            shared = os.path.commonprefix([tags.middle, tags.json_middle])  # noqa: RUF071
            text, other = tags.middle[len(shared) :], tags.json_middle[len(shared) :]
            found = (yield from scanner.expect(shared)) and (yield from scanner.take(text, other))
            return ({"string"} if found == text else set()) if found else None
        if not (yield from scanner.expect(tags.middle)):
            return None
        yield from scanner.take("\n" * tags.middle.endswith("\n"))
        return types_of(properties(schema).get(key), schema)

    def _tagged_value(
        self, tags: Parameter, types: set[str], follows: tuple[str, str]
    ) -> Step[str]:
        """Nothing is escaped, so a closing tag counts only before one of `follows`. Return it."""
        scanner, out = self._scanner, self._out
        closers = tags.close.rstrip(), tags.close.strip()
        parts: list[str] = []
        streams = types == {"string"}
        sink = escaping(out.arguments) if streams else parts.append
        out.arguments('"' * streams)
        held = ""
        while closer := (yield from scanner.until(closers, sink)):
            gap = yield from scanner.span(SPACES)
            if marker := (yield from scanner.ahead(*follows)):
                out.arguments('"' if streams else typed("".join(parts), types))
                return marker
            text, held = held + closer + gap, ""
            if (
                gap.endswith("\n")
                and closers[0][0] == "\n"
                and (yield from scanner.ahead(closers[1]))
            ):
                # That line break is padding if the next tag is the one that counts.
                text, held = text[:-1], "\n"
            sink(text)
        return ""


def _object_text(value: str) -> str | None:
    """Return arguments as an object. They may be null, or an object inside a string."""
    try:
        parsed = json.loads(value)
        parsed = json.loads(parsed or "{}") if isinstance(parsed, str) else parsed
        text = strict_json({} if parsed is None else parsed)
    except (ValueError, RecursionError):
        return None
    return text if text.startswith("{") else None
