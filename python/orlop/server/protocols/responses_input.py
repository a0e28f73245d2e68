"""OpenAI's responses, as Codex speaks them: what comes in."""

from dataclasses import dataclass

from ...text.turn import Reasoning
from .. import generation
from ..fields import Fields
from ..service import Conversation, note_dropped_tool
from . import adapter
from .adapter import Json

ROLES = ("user", "assistant", "system", "developer")
MODES = ("auto", "none", "required")
RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Tool:
    name: str
    namespace: str | None = None
    custom: bool = False
    """It takes raw text, which the model writes as a function's one parameter."""


class Toolbox:
    """The model sees flat function names, and the client gets its own back."""

    def __init__(self, body: Fields) -> None:
        self.functions: list[Json] = []
        self._by_flat_name: dict[str, Tool] = {}
        self._flat_names: dict[tuple[str | None, str], str] = {}
        for entry in body.children("tools"):
            grouped = entry.raw("type") == "namespace"
            for tool in entry.children("tools") if grouped else [entry]:
                self._add(tool, entry.need("name", str) if grouped else None)

    def _add(self, tool: Fields, namespace: str | None) -> None:
        kind = tool.get("type", str, "function")
        if kind not in ("function", "custom"):
            note_dropped_tool(kind[:40])
            return
        name = tool.need("name", str)
        flat = self.flat_name(name, namespace)
        if flat in self._by_flat_name:
            flat = f"{flat}_{len(self.functions)}"
        self._by_flat_name[flat] = Tool(name, namespace, kind == "custom")
        self._flat_names[namespace, name] = flat
        parameters = RAW_INPUT if kind == "custom" else tool.get("parameters", dict)
        self.functions.append(adapter.function_tool(flat, tool, parameters))
        if grammar := tool.child("format").get("definition", str):
            self.functions[-1]["function"]["description"] += f"\nThe grammar of `input`:\n{grammar}"

    def flat_name(self, name: str, namespace: str | None) -> str:
        joined = f"{namespace.rstrip('_')}__{name}" if namespace else name
        return self._flat_names.get((namespace, name), joined)

    def flat_name_of(self, item: Fields) -> str:
        return self.flat_name(item.need("name", str), item.get("namespace", str))

    def find(self, flat_name: str) -> Tool:
        return self._by_flat_name.get(flat_name, Tool(flat_name))


def read_conversation(body: Fields) -> Conversation:
    for name in ("previous_response_id", "conversation"):
        if name in body:
            raise body.refuse(name, "needs stored responses; send the whole history as input")
    toolbox, messages = Toolbox(body), []
    if instructions := body.get("instructions", str):
        messages.append({"role": "system", "content": instructions})
    if isinstance(body.raw("input"), str):
        messages.append({"role": "user", "content": body.raw("input")})
    else:
        body.need("input", list)
        for item in body.children("input"):
            _add_item(messages, item, toolbox)

    adapter.check_forced_tool(body, ("function", "custom", "namespace"))
    tools, choice = toolbox.functions, body.raw("tool_choice")
    if not isinstance(choice, dict):
        choice = body.choice("tool_choice", MODES)
    elif (given := body.child("tool_choice")).raw("type") == "allowed_tools":
        names = {toolbox.flat_name_of(tool) for tool in given.children("tools") if "name" in tool}
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        choice = given.choice("mode", MODES)
    else:
        choice = {"type": "function", "function": {"name": toolbox.flat_name_of(given)}}
    return Conversation(
        messages,
        tools,
        choice,
        body.get("parallel_tool_calls", bool, True),
        Reasoning(effort=body.child("reasoning").get("effort", str)),
        generation.schema(body.child("text").child("format")),
    )


def _add_item(messages: list[Json], item: Fields, toolbox: Toolbox) -> None:
    """Consecutive reasoning, text and calls were one turn of the model. Other kinds are skipped."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def extend(key: str, text: str) -> None:
        turn()[key] = "\n".join(filter(None, (turn().get(key), text)))

    match item.get("type", str, "message"):
        case "message":
            item.need("role", str)
            role, text = item.choice("role", ROLES), adapter.text_of(item.parts("content"))
            if role == "assistant":
                extend("content", text)
            else:
                messages.append({"role": role, "content": text})
        case "reasoning":
            if text := "".join(part.get("text", str, "") for part in item.parts("content")):
                extend("reasoning_content", text)
        case "function_call" | "custom_tool_call" as kind:
            arguments: object = item.raw("arguments") or "{}"
            if kind == "custom_tool_call":
                arguments = {"input": item.get("input", str, "")}
            call = (item.get("call_id", str, ""), toolbox.flat_name_of(item), arguments)
            turn().setdefault("tool_calls", []).append(adapter.function_call(*call))
        case "function_call_output" | "custom_tool_call_output":
            call_id, text = item.get("call_id", str, ""), adapter.text_of(item.parts("output"))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
