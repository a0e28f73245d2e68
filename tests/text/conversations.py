"""Messages, tools and a small template that the tests of turns share."""

import json

from orlop.text import ChatTemplate
from orlop.text.events import collect
from text.vocabularies import make

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where."},
        "count": {"type": "integer", "description": "How many."},
        "force": {"type": "boolean", "description": "Whether."},
        "lines": {"type": "array", "items": {"type": "string"}, "description": "What."},
        "style": {"type": "object", "description": "How."},
    },
    "required": ["path"],
}
SCHEMAS = {"edit": SCHEMA, "ping": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ARGUMENTS = {
    "path": '  007 "é"\n\t\\n 中\n',
    "count": -3,
    "force": True,
    "lines": ["a", "b, c"],
    "style": {"wide": False, "size": [1.5]},
}

CHATML = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }} <tool_call><|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + ' ' }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant ' }}
{%- if not enable_thinking %}<think></think>{% endif %}{% endif %}"""
TOKENIZER = make([], ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>"])


def template(source=CHATML):
    return ChatTemplate(source, TOKENIZER)


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def calling(*calls, content=None, **keys):
    """Each call is an id, a name and arguments."""
    listed = [{"id": id, "function": {"name": n, "arguments": a}} for id, n, a in calls]
    return said("assistant", content, tool_calls=listed, **keys)


def result(id, content):
    return said("tool", content, tool_call_id=id)


def read(parser, pieces, cut=None):
    return collect([event for piece in pieces for event in parser.push(piece)] + parser.finish(cut))


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls if call.complete]


def allowed(matcher, token):
    mask = matcher.mask()
    return mask is None or bool(mask[token // 32] >> token % 32 & 1)


def follows(grammar, tokenizer, text):
    """Whether the masks let a reply be `text` and then end."""
    matcher = grammar.matcher()
    ids = [*tokenizer.encode_inside(text, special=True), min(tokenizer.end_ids)]
    return all(allowed(matcher, token) and matcher.accept(token) for token in ids)


def reply_to(turn, text):
    return read(turn.parser(hold_calls=True), [text], None)
