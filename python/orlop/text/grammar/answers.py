"""Writes the Lark grammar of an answer that must fit a schema or a GBNF grammar."""

from typing import Any

from orlop.text.grammar.gbnf import read_gbnf
from orlop.text.grammar.keywords import Relaxations, schema_text
from orlop.text.grammar.lark import Rules, literal
from orlop.text.grammar.lexemes import write_grammar
from orlop.text.grammar.shapes import read_shape
from orlop.text.grammar.values import ValueWriter

_SUBJECT = "the JSON schema"


def gbnf_lark(source: str, prefix: str = "") -> str:
    rules = Rules()
    return rules.text(f"{literal(prefix)} {write_grammar(read_gbnf(source), rules)}")


def schema_lark(schema: Any, strict: bool) -> str:
    rules = Rules()
    return rules.text(write_schema(rules, schema, strict))


def write_schema(rules: Rules, schema: Any, strict: bool) -> str:
    """Keys come in the schema's order, so that one can hold the working for the next."""
    relaxations = Relaxations(_SUBJECT, strict)
    shape = read_shape(schema_text(schema, _SUBJECT), relaxations)
    name = ValueWriter(rules, ordered=True).write(shape, relaxations)
    relaxations.log()
    return name
