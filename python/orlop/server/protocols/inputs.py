"""What the three chat protocols read in the same way."""

import json

from ...errors import UsageError
from ...text.turn import Reasoning
from ..conversation import RAW_INPUT, VERBOSITIES, Json
from ..fields import Fields
from . import content

MODES = ("auto", "none", "required")
EXPLANATIONS = {"input_examples": "Examples of arguments", "output_schema": "Its result's schema"}


def function(tool: Fields, parameters: Json | None, preface: str = "") -> Json:
    """The definition that a template shows. Its description holds what has no key there."""
    extras = (
        f"{label}: {json.dumps(tool.raw(key), ensure_ascii=False)}"
        for key, label in EXPLANATIONS.items()
        if tool.raw(key)
    )
    return {
        "name": "",
        "description": content.lines(preface, tool.get("description", str), *extras),
        "parameters": parameters or {"type": "object", "properties": {}},
        **({"strict": True} if tool.get("strict", bool) else {}),
    }


def custom_function(tool: Fields, preface: str = "") -> Json:
    form, definition = tool.child("format"), function(tool, RAW_INPUT, preface)
    grammar = form.child("grammar") if "grammar" in form else form
    if rules := grammar.get("definition", str):
        syntax = grammar.get("syntax", str, "lark")
        definition["description"] += f"\nThe grammar of `input` ({syntax}):\n{rules}"
    return definition


def is_called_directly(tool: Fields) -> bool:
    """Otherwise only code that a provider runs may call it."""
    return "direct" in tool.get("allowed_callers", list, ["direct"])


def forced_provider_tool(kind: str) -> UsageError:
    return UsageError(
        f"tool_choice forces a tool of type {kind[:40]!r}, which only a provider can run; "
        "offer a function that your client runs, or let the choice be auto"
    )


def reasoning(effort: str | None) -> Reasoning:
    """In OpenAI's APIs, naming an effort asks for reasoning."""
    return Reasoning(effort != "none" if effort else None, effort)


def verbosity(fields: Fields) -> str:
    return VERBOSITIES[fields.choice("verbosity", tuple(VERBOSITIES)) or "medium"]
