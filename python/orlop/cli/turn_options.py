"""The options that shape a reply, which `run` and `serve` share."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Annotated, Any

from ..errors import UsageError
from .options import one_of, option, read_text
from .serve_line import FALSE, TRUE

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class TurnOptions:
    grammar: Annotated[
        str | None, option("--grammar", metavar="GBNF", help="Replies follow this grammar.")
    ] = None
    grammar_file: Annotated[
        str | None, option("--grammar-file", metavar="FILE", help="The same, from a file.")
    ] = None
    json_schema: Annotated[
        str | None, option("-j", "--json-schema", metavar="JSON", help="Replies fit this schema.")
    ] = None
    json_schema_file: Annotated[
        str | None,
        option("-jf", "--json-schema-file", metavar="FILE", help="The same, from a file."),
    ] = None
    chat_template_kwargs: Annotated[
        str | None, option("--chat-template-kwargs", metavar="JSON", help="Template variables.")
    ] = None
    reasoning: Annotated[
        str, option("-rea", "--reasoning", metavar="MODE", help="on, off or auto.")
    ] = "auto"
    reasoning_effort: Annotated[
        str | None, option("--reasoning-effort", metavar="LEVEL", help="From none to max.")
    ] = None
    reasoning_budget: Annotated[
        int | None, option("--reasoning-budget", min=-1, help="The most tokens of reasoning.")
    ] = None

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
        if one_of("--reasoning-effort", self.reasoning_effort, ("default", *EFFORTS)) == "default":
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
