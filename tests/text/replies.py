"""Writes and reads replies in each format."""

import pytest

from orlop.text import formats
from orlop.text.parser import ReplyParser
from text.conversations import SCHEMAS, read

FORMATS = {format.name: format for format in (*formats.CALL_FORMATS, formats.HARMONY)}
_BY_CLOSE = {(format.close, format.resume): format for format in formats.REASONING_FORMATS}
REASONING = {
    "harmony": formats.ANALYSIS,
    "gemma4": _BY_CLOSE["<channel|>", ""],
    "muse": _BY_CLOSE["<|eom|>", "<|start|>assistant"],
    "inkling": _BY_CLOSE["<|end_message|>", "<|message_model|>"],
    "solar": _BY_CLOSE["<|end|>", "<|begin|>assistant"],
    "apriel": _BY_CLOSE["[BEGIN FINAL RESPONSE]", ""],
}
every_format = pytest.mark.parametrize("name", FORMATS)


def reasoning_of(name):
    return REASONING.get(name, formats.THINK)


def reply_with(name, calls):
    return FORMATS[name].write(calls)


def parser(name, tools=SCHEMAS, **options):
    return ReplyParser(FORMATS[name], tools, reasoning_of(name), **options)


def parse(name, text, cut=None, **options):
    """Read the text whole and a character at a time, which must agree."""
    whole = read(parser(name, **options), [text], cut)
    assert read(parser(name, **options), text, cut) == whole
    return whole
