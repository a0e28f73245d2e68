"""Limits which tokens may come next: schemas, grammars, tool calls and the reasoning budget."""

from orlop.text.grammar.matcher import Grammar, Matcher, Thinking
from orlop.text.grammar.turn import ToolChoice, raw_grammar, reply_grammar

__all__ = ["Grammar", "Matcher", "Thinking", "ToolChoice", "raw_grammar", "reply_grammar"]
