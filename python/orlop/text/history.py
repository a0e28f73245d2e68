"""Rewrites plain messages into those that one template can express.

Each rewrite is local, so a conversation that grows keeps the start of its prompt.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from orlop.text.dialect import THOUGHT_KEYS, Dialect, Message
from orlop.text.formats import CallFormat, to_json
from orlop.text.messages import as_user_text


def fit_history(messages: list[Message], dialect: Dialect, instructions: str = "") -> list[Message]:
    """`instructions` join the system prompt. The messages given are not changed."""
    start = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
    system = _joined(*(message["content"] for message in messages[:start]), instructions)
    rest = [dict(message) for message in messages[start:]]
    rest = _join_thoughts(rest)
    if not dialect.late_system:
        rest = _fold_system(rest)
    if dialect.calls.numbered:
        _number_calls(rest)
    if not dialect.parallel_calls:
        rest = list(_one_call_each(rest))
    rest = _join_neighbours([_spelled(message, dialect) for message in rest], dialect)

    asked = any(message["role"] == "user" for message in rest)
    if not asked or (dialect.alternates and rest[0]["role"] != "user"):
        rest.insert(0, {"role": "user", "content": ""})
    if system and not dialect.system:
        first = next(message for message in rest if message["role"] == "user")
        first["content"] = _joined(system, first["content"])
    elif system:
        rest.insert(0, {"role": "system", "content": system})
    return rest


def describe_tools(tools: list[dict[str, Any]], format: CallFormat) -> str:
    """Return instructions for a model whose template does not list tools."""
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    example = format.write([("TOOL_NAME", {"ARGUMENT": "VALUE"})])
    return (
        f"You can use these tools. Each line gives one, with the JSON schema of its arguments.\n"
        f"{listing}\n\nTo use a tool, write a call like this one, then stop and wait for the "
        f"result.\n{example}\nIf no tool is needed, just answer."
    )


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _join_thoughts(messages: list[Message]) -> list[Message]:
    """Some clients send a turn's reasoning as a message of its own, before the rest of the turn."""
    kept: list[Message] = []
    for message in messages:
        if kept and message["role"] == "assistant" and _says_nothing(kept[-1]):
            thoughts = (each.get("reasoning_content", "") for each in (kept.pop(), message))
            message["reasoning_content"] = _joined(*thoughts)
        kept.append(message)
    return kept


def _says_nothing(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _fold_system(messages: list[Message]) -> list[Message]:
    """Put late system text beside a neighbour. A new user turn would drop a loop's reasoning."""
    kept: list[Message] = []
    notes: list[str] = []
    for message in messages:
        if message["role"] == "system":
            note = f"<system-reminder>\n{message['content']}\n</system-reminder>"
            if kept[-1]["role"] == "assistant":
                notes.append(note)
            else:
                kept[-1]["content"] = _joined(kept[-1]["content"], note)
            continue
        if message["role"] == "user":
            message["content"] = _joined(*notes, message["content"])
        elif notes:
            kept.append({"role": "user", "content": _joined(*notes)})
        notes.clear()
        kept.append(message)
    return [*kept, {"role": "user", "content": _joined(*notes)}] if notes else kept


def _number_calls(messages: list[Message]) -> None:
    """Kimi was trained on ids that name the tool and count the calls, and imitates any other."""
    numbers, ids = itertools.count(), {}
    for message in messages:
        if calls := message.get("tool_calls"):
            ids = {c["id"]: f"functions.{c['function']['name']}:{next(numbers)}" for c in calls}
            message["tool_calls"] = [{**call, "id": ids[call["id"]]} for call in calls]
        elif message["role"] == "tool":
            message["tool_call_id"] = ids[message["tool_call_id"]]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    at = 0
    while at < len(messages):
        message, results = messages[at], {}
        while (at := at + 1) < len(messages) and messages[at]["role"] == "tool":
            results[messages[at]["tool_call_id"]] = messages[at]
        if "tool_calls" not in message:
            yield message
        for call in message.get("tool_calls", []):
            yield {**message, "tool_calls": [call]}
            if call["id"] in results:
                yield results[call["id"]]
            message = {"role": "assistant", "content": ""}


def _spelled(message: Message, dialect: Dialect) -> Message:
    if message["role"] == "tool":
        if not dialect.renders_results:
            return {"role": "user", "content": as_user_text(message["content"]), "result": True}
        message["tool_call_id"] = _id(message["tool_call_id"], dialect)
    message.pop("thought_closed", None)
    thought, calls = message.pop("reasoning_content", ""), message.pop("tool_calls", [])
    if calls and not dialect.renders_calls:
        pairs = ((call["function"]["name"], call["function"]["arguments"]) for call in calls)
        message["content"] = "\n".join(
            filter(None, [message["content"], dialect.calls.write(pairs)])
        )
    elif calls:
        message["tool_calls"] = [_spelled_call(call, dialect) for call in calls]
        if not dialect.text_before_calls:
            # Such templates refuse the text, drop it, or end the turn with it after the results.
            thought, message["content"] = _joined(thought, message["content"]), ""
    if thought:
        message |= dict.fromkeys(THOUGHT_KEYS, thought)
    return message


def _spelled_call(call: Message, dialect: Dialect) -> Message:
    function = call["function"]
    if dialect.string_arguments:
        function = {**function, "arguments": to_json(function["arguments"])}
    return {**call, "id": _id(call["id"], dialect), "function": function}


def _id(id: str, dialect: Dialect) -> str:
    """Mistral's templates want nine letters and digits."""
    if not dialect.short_ids or (len(id) == 9 and id.isalnum()):
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]


def _join_neighbours(messages: list[Message], dialect: Dialect) -> list[Message]:
    kept: list[Message] = []
    for message in messages:
        role, last = message["role"], kept[-1] if kept else {"role": ""}
        # Where the template leaves old reasoning out, the turn would teach an empty answer.
        if _says_nothing(message) and not (dialect.lone_thoughts and "thinking" in message):
            continue
        same = role == last["role"] != "tool" and "tool_calls" not in last
        refused = role == "user" and last["role"] == "tool" and not dialect.user_after_results
        if refused or (same and (dialect.alternates or "result" in last)):
            content = _joined(last["content"], message["content"])
            last.update({} if refused else message, content=content)
        else:
            kept.append(message)
    for message in kept:
        if dialect.thinking_parts and "thinking" in message:
            thought = {"type": "thinking", "thinking": message["thinking"]}
            message["content"] = [thought, {"type": "text", "text": message["content"]}]
    return kept
