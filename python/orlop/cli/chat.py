"""Replies on the terminal, and the chat."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from ..errors import TemplateError, UsageError
from .terminal import Meter, notice, show
from .turn_options import EFFORT_CHOICES

if TYPE_CHECKING:
    from ..engine import Completion, Engine
    from ..engine.engine import Prompt

REASONING = {"on": True, "off": False, "auto": None} | {effort: effort for effort in EFFORT_CHOICES}
COMMANDS = {
    "/clear": "Forget the conversation.",
    "/reasoning": "Add on, off, auto, or an effort from minimal to max.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
KEYS = {
    "Alt-Enter": "Add a line. Pasted text is one message.",
    "Up, Ctrl-R": "Recall or search earlier messages.",
    "Ctrl-C": "Stop a reply, or clear the line.",
}


@dataclass(frozen=True)
class Speaker:
    """Prints replies."""

    engine: "Engine"
    max_tokens: int | None
    stop: list[str] | None
    options: dict[str, Any]
    as_json: bool

    def answer(self, prompt: "Prompt") -> "Completion":
        """The answer and any calls go to standard output, and reasoning to standard error."""
        from ..text.events import ContentDelta, ReasoningDelta

        reply = self.engine.begin(prompt, self.max_tokens, self.stop, self.options)
        reasoning = False
        for part in () if self.as_json else reply.parts:
            if reasoning and not isinstance(part, ReasoningDelta):
                print("\n", file=sys.stderr, flush=True)
            reasoning = isinstance(part, ReasoningDelta)
            if isinstance(part, ReasoningDelta | ContentDelta):
                show(part.text, sys.stderr if reasoning else sys.stdout)
        result = reply.complete()
        if self.as_json:
            print(json.dumps(asdict(result)), flush=True)
        else:
            if result.text or not result.tool_calls:
                print(flush=True)
            for call in result.tool_calls:
                print(json.dumps({"name": call.name, "arguments": call.arguments}), flush=True)
        if result.finish_reason == "length" and len(result.tokens) != self.max_tokens:
            notice("The reply stopped because the context is full.")
        if sys.stderr.isatty() and not self.as_json:
            notice(
                "[{prompt_tokens} tokens in at {prefill_tps:.0f}/s, "
                "{generated_tokens} out at {decode_tps:.1f}/s]".format(**result.timings)
            )
        return result


def chat(speaker: Speaker, meter: Meter, opening: list[dict[str, Any]], raw: bool) -> None:
    from .editor import reader

    notice("/help lists the commands, Ctrl-C stops a reply, and Ctrl-D leaves.")
    read, history = reader(COMMANDS), opening
    while True:
        owed = _unanswered_call(history)
        try:
            text = read(f"result of {owed['function']['name']}> " if owed else "> ")
        except EOFError:
            return
        match text.split():
            case []:
                pass
            case ["/exit"]:
                return
            case ["/clear"]:
                history = opening
            case ["/reasoning", mode] if mode in REASONING:
                speaker = replace(speaker, options=speaker.options | {"reasoning": REASONING[mode]})
                notice(f"Reasoning is set to {mode}.")
            case ["/reasoning", *_]:
                notice(COMMANDS["/reasoning"])
            case ["/help" | "/?"]:
                for name, meaning in (COMMANDS | KEYS).items():
                    notice(f"{name:12}{meaning}")
            case [word] if word[0] == "/" and word[1:].isalpha():
                notice(f"There is no command {word}; /help lists them.")
            case _:
                sender = {"role": "tool", "tool_call_id": owed["id"]} if owed else {"role": "user"}
                asked = [*history, {**sender, "content": text}]
                history = _answered(speaker, meter, asked, raw) or history


def _answered(
    speaker: Speaker, meter: Meter, asked: list[dict[str, Any]], raw: bool
) -> list[dict[str, Any]] | None:
    """The conversation with its reply, or None if there was none."""
    if _unanswered_call(asked):
        return asked
    try:
        return [*asked, speaker.answer(asked[-1]["content"] if raw else asked).message]
    except KeyboardInterrupt:
        meter.clear()
        notice("")
    except (UsageError, TemplateError) as error:
        notice(f"{error}, or type /clear")
    return None


def _unanswered_call(history: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Whoever types stands in for the tools."""
    answered = {message.get("tool_call_id") for message in history}
    calls = (call for message in history for call in message.get("tool_calls", ()))
    return next((call for call in calls if call["id"] not in answered), None)
