"""The options that shape a reply, which `run` and `serve` share."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError
from ..options.declare import option
from ..options.reasoning import EFFORTS
from .options import one_of, read_text
from .serve_line import FALSE, TRUE

EFFORT_CHOICES = ("none", *EFFORTS)


@dataclass(frozen=True)
class TurnOptions:
    grammar: str | None = option(None, "--grammar", "Replies follow this grammar.", metavar="GBNF")
    grammar_file: str | None = option(
        None, "--grammar-file", "The same, from a file.", metavar="FILE"
    )
    json_schema: str | None = option(
        None, "-j --json-schema", "Replies fit this schema.", metavar="JSON"
    )
    json_schema_file: str | None = option(
        None, "-jf --json-schema-file", "The same, from a file.", metavar="FILE"
    )
    chat_template_kwargs: str | None = option(
        None, "--chat-template-kwargs", "Template variables.", metavar="JSON"
    )
    reasoning: str = option("auto", "-rea --reasoning", "on, off or auto.", metavar="MODE")
    reasoning_effort: str | None = option(
        None, "--reasoning-effort", "From none to max.", metavar="LEVEL"
    )
    reasoning_budget: int | None = option(
        None, "--reasoning-budget", "The most tokens of reasoning.", min=-1
    )

    def fields(self) -> dict[str, Any]:
        """By the names that a request uses."""
        given = dataclasses.asdict(self)
        for name in ("grammar", "json_schema"):
            if (path := given.pop(f"{name}_file")) is not None:
                given[name] = read_text(f"--{name.replace('_', '-')}-file", path)
        for name in ("json_schema", "chat_template_kwargs"):
            given[name] = _json_object(f"--{name.replace('_', '-')}", given[name])
        mode = one_of("--reasoning", given.pop("reasoning"), ("auto", *TRUE, *FALSE))
        given["enable_thinking"] = None if mode == "auto" else mode in TRUE
        effort = one_of("--reasoning-effort", self.reasoning_effort, ("default", *EFFORT_CHOICES))
        if effort == "default":
            del given["reasoning_effort"]
        return given


def _json_object(flag: str, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{flag} is not a JSON object: {error}; check its quotes") from None
    except (ValueError, RecursionError):
        value = None
    if text is not None and not isinstance(value, dict):
        raise UsageError(f"{flag} is not a JSON object; check its quotes")
    return value
