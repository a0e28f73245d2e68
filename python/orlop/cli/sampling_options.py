"""The flags for sampling, which `run` and `serve` share."""

from dataclasses import make_dataclass
from typing import Any

from ..options.declare import option
from ..options.sampling import SETTINGS


def _read_breakers(group: Any) -> None:
    """A shell makes a line break hard to type, so `\\n` stands for one."""
    if typed := group.dry_sequence_breakers:
        texts = [text.replace(r"\n", "\n").replace(r"\t", "\t") for text in typed if text != "none"]
        object.__setattr__(group, "dry_sequence_breakers", texts)


def _group() -> Any:
    fields = []
    for name, setting in SETTINGS.items():
        kind, metavar = setting.typed
        flag = option(None, setting.flags, setting.help, metavar=metavar)
        fields.append((name, kind | None, flag))
    return make_dataclass("Flags", fields, namespace={"__post_init__": _read_breakers}, frozen=True)


class SamplingOptions(_group()):  # type: ignore[misc]
    """What is None is left to the model's file."""
