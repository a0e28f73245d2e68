import json
import random

import numpy as np
import pytest

from orlop.errors import UsageError
from orlop.text import Grammar, Reasoning, formats, prepare_turn
from orlop.text.grammar.calls import reply_grammars
from orlop.text.parser import ReplyParser
from text.conversations import (
    ARGUMENTS,
    CHATML,
    SCHEMAS,
    TOKENIZER,
    TOOLS,
    allowed,
    calls_of,
    follows,
    read,
    said,
    template,
)
from text.vocabularies import make

HELLO = [said("user", "Hi")]
NUMBERED = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
END = min(TOKENIZER.end_ids)
MARKERS = ["[TOOL_CALLS]", "[ARGS]", '<|"|>', "\uff5cDSML\uff5c", "</arg_value>", "<|channel|>"]


def permits(text, source=CHATML, **options):
    return follows(prepare_turn(template(source), HELLO, **options).grammar, TOKENIZER, text)


def sample(grammar, tokenizer, seed, limit=400):
    """Return a random reply that the masks allow, or None if it does not end."""
    matcher, choose, ids = grammar.matcher(), random.Random(seed).choice, []
    for _ in range(limit):
        mask = matcher.mask()
        bits = np.ones(256) if mask is None else np.unpackbits(mask.view("u1"), bitorder="little")
        token = int(choose(np.flatnonzero(bits)))
        assert matcher.accept(token), matcher.error
        if token in tokenizer.end_ids:
            return tokenizer.decode(ids)
        ids.append(token)
    return None


def test_a_schema_is_enforced_and_completes():
    grammar = Grammar.from_schema(TOKENIZER, NUMBERED)
    assert all(json.loads(sample(grammar, TOKENIZER, seed))["n"] in (1, 2) for seed in range(5))
    matcher = grammar.matcher()
    assert matcher.mask().dtype == np.uint32
    for token in b'{"n": 1}':
        assert not matcher.complete and not allowed(matcher, END)
        assert matcher.accept(token)
    assert matcher.complete and allowed(matcher, END) and not allowed(matcher, ord(" "))
    matcher = grammar.matcher()
    assert not matcher.accept(ord("x")) and matcher.error and not matcher.complete


def test_gbnf_needs_no_space_before_it_under_sentencepiece():
    tokenizer = make(["\u2581"], ["</s>"], model="llama", eos_token_id=257)
    grammar = Grammar.from_gbnf(tokenizer, 'root ::= "yes" | "no" [0-9]+')
    assert follows(grammar, tokenizer, "yes") and follows(grammar, tokenizer, "no12")
    assert not follows(grammar, tokenizer, "no")


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        ('([0-9]+)? "." # a "comment"', ".", "1"),
        ('("a"{1, 2}){2} |', "aaa", "aaaaa"),
        ('start "x"\nstart ::= [a-z]+', "axx", "x"),
        (r'"\x41\u00e9\"/\n" [^/\]a-c-] .', 'Aé"/\nd\n', 'Aé"/\n-\n'),
        ('"(" root ")" root | ""', "(())()", "(()"),
    ],
)
def test_gbnf(rules, good, bad):
    grammar = Grammar.from_gbnf(TOKENIZER, f"root ::= {rules}")
    assert follows(grammar, TOKENIZER, good) and not follows(grammar, TOKENIZER, bad)


@pytest.mark.parametrize(
    "odd", [{"pattern": "(?<=a)\\1"}, {"format": "odd"}, {"$ref": "#/nowhere"}, {"not": {}}]
)
def test_a_keyword_that_cannot_be_expressed_only_loosens(odd):
    schema = {"type": "object", "properties": {"a": {"type": "string", **odd}}}
    assert permits('{"a": "x"}', schema=schema) and not permits('{"a": 1}', schema=schema)


@pytest.mark.parametrize(
    "options",
    [
        {"gbnf": "root ::= missing"},
        {"gbnf": "root ::= ("},
        {"gbnf": "root ::= " + "(" * 5000},
        {"gbnf": 'root ::= "a"' + " " * 100_000},
        {"schema": {"type": "nothing"}},
        {"schema": []},
        {"schema": {"const": "a" * (1 << 20)}},
        {"schema": json.loads('{"items":' * 200 + "{}" + "}" * 200)},
        {"schema": {}, "gbnf": 'root ::= "a"'},
    ],
)
def test_a_bad_grammar_is_refused_in_one_line(options):
    with pytest.raises(UsageError) as raised:
        prepare_turn(template(), HELLO, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("format", [*formats.CALL_FORMATS, formats.HARMONY], ids=lambda f: f.name)
@pytest.mark.parametrize("controls", [[], MARKERS], ids=["plain", "controls"])
def test_forced_calls_are_those_that_the_parser_reads(format, controls):
    tokenizer = make([], ["<|im_end|>", *controls])
    grammar = Grammar(tokenizer, reply_grammars(tokenizer, format, SCHEMAS, parallel=True))
    calls = [("edit", ARGUMENTS), ("ping", {})][: 1 + format.parallel]
    assert follows(grammar, tokenizer, format.write(calls))
    for wrong in ("other", {}), ("edit", {}), ("edit", {"path": "a", "count": "x"}):
        assert not follows(grammar, tokenizer, format.write([wrong]))

    choices = {"a": {"enum": ["x y", 1]}, "b": {"type": "boolean"}, "c": {"const": "z"}}
    tools = {"f": {"properties": choices, "required": ["b"]}}
    grammar = Grammar(tokenizer, reply_grammars(tokenizer, format, tools, parallel=False))
    for seed in range(3):
        reply = read(ReplyParser(format, tools), [sample(grammar, tokenizer, seed)])
        [(name, arguments)] = calls_of(reply)
        assert name == "f" and arguments["b"] in (True, False)
        assert arguments.get("a", 1) in ("x y", 1)


def test_a_grammar_too_deep_to_compile_does_not_end_the_process():
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(15_000)}
    schema = {"type": "integer", "$ref": "#/$defs/d0", "$defs": {**links, "d15000": {}}}
    assert permits("1", schema=schema) and not permits("a", schema=schema)
    rules = "".join(f"r{at} ::= {'(' * 15}r{at + 1}{')?' * 15}\n" for at in range(990))
    with pytest.raises(UsageError, match="too deep"):
        Grammar.from_gbnf(TOKENIZER, f'root ::= r0\n{rules}r990 ::= "a"')


def test_large_grammars_work():
    assert permits('"v999"', schema={"enum": [f"v{number}" for number in range(1000)]})
    assert not permits('"v1000"', schema={"enum": [f"v{number}" for number in range(1000)]})
    rules = "".join(f"r{at} ::= r{at + 1} r{at + 1}\n" for at in range(60))
    matcher = Grammar.from_gbnf(TOKENIZER, f'root ::= r0\n{rules}r60 ::= "a"').matcher()
    assert allowed(matcher, ord("a")) and not allowed(matcher, ord("b"))


def test_tool_choice():
    ping = formats.HERMES.write([("ping", {})])
    edit = formats.HERMES.write([("edit", {"path": ""})])
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "ping"}}}
    assert permits(ping, **named) and not permits(edit, **named) and not permits("Hi", **named)
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert permits(f"{ping}\n{edit}", **required)
    assert not permits(f"{ping}\n{edit}", parallel_tool_calls=False, **required)
    none = {"tools": TOOLS, "tool_choice": "none"}
    assert permits("Hi", **none) and not permits(ping, **none)
    either = {"tools": TOOLS, "schema": NUMBERED}
    assert permits(ping, **either) and permits('{"n":1}', **either) and not permits("Hi", **either)
    assert prepare_turn(template(), HELLO, tools=TOOLS).grammar is None


def test_reasoning_may_come_first():
    assert permits('\n<think>\nAny {text}\n</think>\n\n{"n":1}', schema=NUMBERED)
    assert permits('{"n":1}', schema=NUMBERED)
    assert not permits("<think>No answer", schema=NUMBERED)
    assert not permits("<think></think>Text", schema=NUMBERED)
    assert not permits('<think></think>{"n":1}', schema=NUMBERED, reasoning=Reasoning(False))
    assert permits("Hm</think>yes", CHATML + "<think>", gbnf='root ::= "yes"')


def test_channels_share_their_start_with_the_answer():
    source = "{# <|channel|> #}{% for m in messages %}{{ m.content }}{% endfor %}"
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    for start in (thought, ""):
        assert permits(start + "<|channel|>final<|message|>yes", source, gbnf='root ::= "yes"')
        assert permits(start + '<|channel|>final<|message|>{"n":1}', source, schema=NUMBERED)
        assert not permits(start + '{"n":1}', source, schema=NUMBERED)


def test_the_budget_closes_reasoning_between_characters():
    budget = {"reasoning": Reasoning(budget=3)}
    assert permits("<think>abc\n</think>Free text", **budget)
    assert permits("<think>ab中\n</think>", **budget)
    assert permits("<think>a</think>Free text", **budget)
    assert permits("No reasoning at all", **budget)
    assert not permits("<think>abcd", **budget)
    assert permits('<think>abc\n</think>{"n":2}', schema=NUMBERED, **budget)
