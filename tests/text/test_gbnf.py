import itertools
import random

import pytest

from orlop.errors import UsageError
from orlop.text.grammar import compiler, lexemes, raw_grammar
from orlop.text.grammar.gbnf import MAX_NESTING
from orlop.text.grammar.turn import gbnf_lark
from text.conversations import TOKENIZER, allowed, follows
from text.vocabularies import make

LETTERS = "aéè"
"""The last two start with the same byte."""


def accepts(source, text):
    return follows(raw_grammar(TOKENIZER, gbnf=source), TOKENIZER, text)


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        ('([0-9]+)? "." # a "comment"', ".", "1"),
        ('("a"{1, 2}){2} |', "aaa", "aaaaa"),
        ('start "x"\nstart ::= [a-z]+', "axx", "x"),
        (r'"\x41\u00e9\"/\n" [^/\]a-c-] .', 'Aé"/\nd\n', 'Aé"/\n-\n'),
        ('"(" root ")" root | ""', "(())()", "(()"),
        ('[a-c-e] "b"+? "c"{0}', "-bb", "d"),
    ],
)
def test_notation(rules, good, bad):
    assert accepts(f"root ::= {rules}", good) and not accepts(f"root ::= {rules}", bad)


def test_no_space_comes_first_under_sentencepiece():
    tokenizer = make(["\u2581"], ["</s>"], model="llama", eos_token_id=257)
    grammar = raw_grammar(tokenizer, gbnf='root ::= "yes" | "no" [0-9]+')
    assert follows(grammar, tokenizer, "yes") and follows(grammar, tokenizer, "no12")
    assert not follows(grammar, tokenizer, "no")


def test_white_space_leaves_the_line_break_that_ends_a_line():
    source = r"""
        root ::= (expr "=" ws num ws "\n")+
        expr ::= term ([-+] ws term)*
        term ::= num ws | "(" ws expr ")" ws
        num ::= [0-9]+
        ws ::= [ \t\n]*"""
    for text in "1=1\n", "(1 + 2) = 3 \n", "1=1\n\n2=\n2\n":
        assert accepts(source, text) and not accepts(source, text.rstrip())


@pytest.mark.parametrize(
    "rules",
    ["[a-z] root |", "([a-z] root)?", '(text | "<" root ">")*\ntext ::= [^<>]+'],
)
def test_a_long_sentence_costs_no_more_per_token(rules):
    assert accepts(f"root ::= {rules}", "a" * 2500)


def test_strings_stay_whole_for_the_lexer():
    source = r"""
        root ::= ws ("[" root ("," root)* "]" | text) ws
        text ::= "\"" ([^"\\] | "\\" .)* "\""
        ws ::= " "*"""
    assert accepts(source, '[ "a, \\"]" ,["b"] ]')
    assert [line[0] for line in gbnf_lark(source).splitlines() if "{0,}" in line].count("T") == 2


def any_expression(chance, depth):
    """An expression is a tuple, whose first item is its kind."""
    kind = chance.choice(
        ["text", "set", "rule"] + ["then", "then", "or", "repeat", "repeat"] * (depth > 0)
    )
    if kind in ("text", "set"):
        return kind, "".join(chance.choices(LETTERS, k=chance.randint(kind == "set", 2)))
    if kind == "rule":
        return kind, chance.choice(["root", "x", "y"])
    if kind == "repeat":
        counts = chance.choice([(0, 1), (0, None), (1, None), (2, 3), (2, None)])
        return kind, any_expression(chance, depth - 1), *counts
    return kind, any_expression(chance, depth - 1), any_expression(chance, depth - 1)


def written(expression):
    match expression:
        case "text", text:
            return f'"{text}"'
        case "set", letters:
            return f"[{letters}]"
        case "rule", name:
            return name
        case "repeat", part, low, high:
            return f"({written(part)}){{{low},{high or ''}}}"
    return f"({(' | ' if expression[0] == 'or' else ' ').join(map(written, expression[1:]))})"


def sentences(rules, longest):
    """Derive every sentence of up to `longest` letters, by growing the rules' sets."""
    known = {name: set() for name in rules}

    def join(left, right):
        return {a + b for a in left for b in right if len(a + b) <= longest}

    def derive(expression):
        match expression:
            case "text", text:
                return {text}
            case "set", letters:
                return set(letters)
            case "rule", name:
                return known[name]
            case "or", left, right:
                return derive(left) | derive(right)
            case "then", left, right:
                return join(derive(left), derive(right))
        _, part, low, high = expression
        once, runs = derive(part), [{""}]
        for _ in range(high or longest):
            runs.append(join(runs[-1], once))
        return set().union(*runs[low:])

    while (grown := {name: derive(body) for name, body in rules.items()}) != known:
        known = grown
    return known["root"]


@pytest.mark.parametrize(("grammars", "max_steps"), [(120, 1_000_000), (15, 0)])
def test_the_language_is_exactly_the_grammars(grammars, max_steps, monkeypatch):
    monkeypatch.setattr(lexemes, "_MAX_STEPS", max_steps)
    texts = ["".join(t) for length in range(5) for t in itertools.product(LETTERS, repeat=length)]
    for seed in range(grammars):
        chance = random.Random(seed)
        # The last alternatives give each rule some sentence.
        rules = {
            name: ("or", any_expression(chance, depth), ("text", chance.choice(LETTERS)))
            for name, depth in (("root", 3), ("x", 2), ("y", 2))
        }
        source = "\n".join(f"{name} ::= {written(body)}" for name, body in rules.items())
        grammar = raw_grammar(TOKENIZER, gbnf=source)
        found = {text for text in texts if follows(grammar, TOKENIZER, text)}
        assert found == sentences(rules, 4), source


def test_a_grammar_that_grows_too_costly_fails_and_does_not_end_the_reply(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_MASK_SECONDS", 0.003)
    with pytest.raises(UsageError, match="a mask takes over"):
        accepts("root ::= x\nx ::= x x | [a-z ]", "a" * 5000)


def test_slow_steps_are_taken_outside_the_gil_with_the_same_result(monkeypatch):
    monkeypatch.setattr(compiler, "_SLOW_STEP_SECONDS", -1)
    matcher = raw_grammar(TOKENIZER, gbnf='root ::= "abc"').matcher()
    assert all(map(matcher.accept, b"abc")) and matcher.complete and not matcher.accept(ord("d"))


def test_a_dead_end_fails_and_does_not_end_the_reply():
    with pytest.raises(UsageError):
        accepts('root ::= "a" stuck\nstuck ::= stuck "b"', "a")


@pytest.mark.parametrize(
    "source",
    [
        "root ::= missing",
        "root ::= (",
        "root ::= [z-a]",
        'root ::= "a"{3,2}',
        "root ::= <think>",
        'root ::= "a"' + "?" * 5000,
        'root ::= "a"' + " " * 100_000,
    ],
    ids=lambda source: source[:20],
)
def test_a_bad_grammar_is_refused_in_one_line(source):
    with pytest.raises(UsageError, match=r"\Athe grammar .*; correct its GBNF\Z"):
        raw_grammar(TOKENIZER, gbnf=source)


def test_the_limit_on_nesting_is_stated():
    def nested(depth):
        return "root ::= " + '("a" ' * depth + '| "b" root)?' * depth

    assert accepts(nested(MAX_NESTING), "aab")
    with pytest.raises(UsageError, match=f"nested over {MAX_NESTING} deep"):
        accepts(nested(MAX_NESTING + 1), "aab")


def test_large_grammars_work():
    words = " | ".join(f'"w{number}"' for number in range(3000))
    assert accepts(f'root ::= "(" root ")" | word " " word\nword ::= {words}', "(w29 w2999)")
    rules = "".join(f"r{at} ::= r{at + 1} r{at + 1}\n" for at in range(60))
    matcher = raw_grammar(TOKENIZER, gbnf=f'root ::= r0\n{rules}r60 ::= "a"').matcher()
    assert allowed(matcher, ord("a")) and not allowed(matcher, ord("b"))


def test_a_grammar_too_deep_to_compile_does_not_end_the_process():
    rules = "".join(f"r{at} ::= {'(' * 15}r{at + 1}{')?' * 15}\n" for at in range(990))
    with pytest.raises(UsageError, match="too deep"):
        raw_grammar(TOKENIZER, gbnf=f'root ::= r0\n{rules}r990 ::= "a"')
