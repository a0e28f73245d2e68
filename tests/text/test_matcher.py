import json

import numpy as np
import pytest

from orlop.errors import UsageError
from orlop.text import Reasoning, formats, prepare_turn
from orlop.text.grammar import raw_grammar
from text.constraints import HELLO, permits, sample
from text.conversations import (
    CHATML,
    TOKENIZER,
    TOOLS,
    allowed,
    template,
)

NUMBERED = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
END = min(TOKENIZER.end_ids)


def test_a_schema_is_enforced_and_completes():
    grammar = raw_grammar(TOKENIZER, NUMBERED)
    assert all(json.loads(sample(grammar, TOKENIZER, seed))["n"] in (1, 2) for seed in range(5))
    matcher = grammar.matcher()
    assert matcher.mask().dtype == np.uint32
    for token in b'{"n": 1}':
        assert not matcher.complete and not allowed(matcher, END)
        assert matcher.accept(token)
    assert matcher.complete and allowed(matcher, END) and not allowed(matcher, ord(" "))
    matcher = grammar.matcher()
    assert not matcher.accept(ord("x")) and matcher.error and not matcher.complete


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
    assert prepare_turn(template(), HELLO).grammar is None
    with pytest.raises(UsageError, match="only one"):
        prepare_turn(template(), HELLO, schema={}, gbnf='root ::= "a"')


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


PING = formats.HERMES.write([("ping", {})])
WRONG = formats.HERMES.write([("edit", {"path": 1})])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_inside_reasoning_is_constrained_and_the_thought_may_go_on(choice):
    options = {"tools": TOOLS, "tool_choice": choice}
    for end in "", "\n</think>":
        assert permits(f"<think>Hm.\n{PING}{end}", **options)
        assert not permits(f"<think>Hm.\n{WRONG}{end}", **options)
    quoted = f"<think>{PING} but I must not.</think>"
    assert permits(quoted + PING, **options) and not permits(quoted + WRONG, **options)
    assert permits(quoted, **options) == (choice == "auto")


def test_the_budget_neither_cuts_a_call_nor_makes_a_quoted_one_count():
    options = {"tools": TOOLS, "reasoning": Reasoning(budget=3)}
    holding = formats.HERMES.write([("edit", {"path": "</think>"})])
    assert permits(f"<think>\n{holding}\n</think>", **options)
    assert permits(f"<think>\n{PING} b\n</think>No.", **options)
    assert not permits(f"<think>\n{PING} but", **options)


def test_no_control_token_enters_a_constrained_answer():
    assert permits('"<think>"', schema={}) and not permits('"<|im_start|>"', schema={})
