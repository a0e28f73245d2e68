"""Limits which tokens may come next: schemas, grammars, tool calls and the reasoning budget."""

from orlop.text.grammar.compiler import Bitmask
from orlop.text.grammar.matcher import Grammar, Matcher, Thinking
from orlop.text.grammar.turn import ToolChoice, reply_grammar

__all__ = ["Bitmask", "Grammar", "Matcher", "Thinking", "ToolChoice", "reply_grammar"]
