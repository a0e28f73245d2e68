"""Tool-call output. Four bytes choose the formats, the options and the pieces; the rest is text."""

import json
import random
import re
import warnings

from orlop.text import formats
from orlop.text.events import ArgumentsDelta, CallEnd, CallStart, collect
from orlop.text.parser import ReplyParser
from text.conversations import ARGUMENTS, SCHEMAS

FORMATS = (*formats.CALL_FORMATS, formats.HARMONY)
REASONING = (*formats.REASONING_FORMATS, None)
OPTIONS = ("in_reasoning", "continued", "hold_calls", "one_call")
WORD = re.compile(r"(<[^<>]*>|\[[A-Z_]+\]|[{}\[\],:\s\"])")
ODD_WORDS = (
    *("\\", "\\u00", "\\ud800", "\\udc00", "\\d", "\0", "\x85", "'", "'''", "#", "(", ")", "{1}"),
    *("1e999", "-", "9" * 1001, "NaN", "None", "b'a'", "1j", "1if", "...", "[" * 200, "-" * 500),
    *("<|start|>", "<|end|>", "to=", '"{}"', '"name"', '"arguments"', "ping", "other"),
)


def seeds():
    inputs = []
    for index, format in enumerate(FORMATS):
        calls = [("edit", ARGUMENTS), ("ping", {})][: 1 + format.parallel]
        for kind in (0, 1, 4):
            thought = REASONING[kind].open + "Hm." + REASONING[kind].close + REASONING[kind].resume
            inputs.append(bytes([index, kind, 0, 0]) + (thought + format.write(calls)).encode())
        late = format.write([("edit", {"lines": "['a', None]", "style": '{"a": "\\u00e9"}'})])
        late = re.sub(r'("name": "edit"), (.*\})\}', r"\2, \1}", late)
        inputs.append(bytes([index, 6, 4, 0]) + late.encode())
    return inputs


def mutate(data, rng):
    head, words = bytearray(data[:4].ljust(4)), WORD.split(data[4:].decode(errors="replace"))
    format = FORMATS[head[0] % len(FORMATS)]
    markers = [format.short_open, *format.stops, *WORD.split(format.write([("ping", {"a": 1})]))]
    head[rng.randrange(1, 4)] = rng.randrange(256)
    for _ in range(rng.randint(1, 3)):
        at, word = rng.randrange(len(words) + 1), rng.choice(rng.choice((ODD_WORDS, markers)))
        words[at : at + rng.choice((0, 0, 1, 2, 9))] = [word[: rng.choice((None, None, 3, 0))]]
    return bytes(head) + "".join(words).encode()


def read(head, pieces):
    options = {name: bool(head[2] >> bit & 1) for bit, name in enumerate(OPTIONS)}
    format, reasoning = FORMATS[head[0] % len(FORMATS)], REASONING[head[1] % len(REASONING)]
    parser = ReplyParser(format, {} if head[2] >= 240 else SCHEMAS, reasoning, **options)
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish()
    inside = False
    for event in events:
        assert inside == isinstance(event, ArgumentsDelta | CallEnd)
        inside = isinstance(event, CallStart | ArgumentsDelta)
    assert not inside
    return collect(events)


def check(data):
    """Returns whether a whole call was read."""
    head, text = data[:4].ljust(4), data[4:].decode(errors="replace")
    rng, pieces, at = random.Random(head[3]), [], 0
    while at < len(text):
        pieces.append(text[at : (at := at + rng.randint(0, 1 + head[3] % 32))])
    with warnings.catch_warnings(record=True, action="always") as warned:
        reply = read(head, [text])
        assert read(head, pieces) == reply
    assert not warned, warned[0]
    # All of it is sent as UTF-8.
    (reply.reasoning + reply.content + "".join(c.name + c.arguments for c in reply.calls)).encode()
    whole = [call for call in reply.calls if call.complete]
    for call in whole:
        assert json.dumps(json.loads(call.arguments), allow_nan=False).startswith("{")
    return bool(whole)
