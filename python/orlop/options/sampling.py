"""The settings of sampling, under the names and with the defaults that llama-server has."""

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

MAX_COUNT = (1 << 31) - 1
MAX_LIST_ITEMS = 64
MAX_ITEM_CHARACTERS = 40

SAMPLERS = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
    "infill": "i",
}
"""The stages in their usual order, each with its letter. Only infill is not used by default."""

_SPELLINGS = {name.replace("_", ""): name for name in SAMPLERS}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}
_SPELLINGS |= {letter: name for name, letter in SAMPLERS.items()}
# Clients list adaptive-p even while it is off. A target that turns it on is refused.
_IGNORED = ("", "a", "adaptivep")


class Sampling(TypedDict, total=False):
    """The keys of `SETTINGS`, for type checkers."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    typical_p: float | None
    top_n_sigma: float | None
    min_keep: int | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    samplers: str | Sequence[str] | None


@dataclass(frozen=True)
class Setting:
    flags: str
    help: str
    default: Any
    low: float = 0
    high: float = 1
    file_key: str | None = None
    """Its name under `general.sampling` in a model's file."""

    @property
    def typed(self) -> tuple[Any, str]:
        """The type of what is typed on the command line, and what the help calls it."""
        kind = type(self.default)
        return kind, "N" if kind is int else "P" if self.high == 1 else "X"

    @property
    def wanted(self) -> str:
        kind = "whole number" if isinstance(self.default, int) else "number"
        return f"a {kind} from {self.low} to {int(self.high)}"

    def read(self, value: Any) -> Any:
        """Return the value in its plain form, or None if it is not allowed."""
        kind: Any = numbers.Integral if isinstance(self.default, int) else numbers.Real
        fits = isinstance(value, kind) and self.low <= value <= self.high
        return type(self.default)(value) if fits else None


class Texts(Setting):
    typed: tuple[Any, str] = list[str], "TEXT"
    wanted = f"a list of up to {MAX_LIST_ITEMS} strings of up to {MAX_ITEM_CHARACTERS} characters"

    def read(self, value: Any) -> Any:
        if not isinstance(value, list | tuple) or len(value) > MAX_LIST_ITEMS:
            return None
        if not all(isinstance(text, str) and len(text) <= MAX_ITEM_CHARACTERS for text in value):
            return None
        return [text.encode(errors="replace").decode() for text in value]


class Order(Texts):
    """A list of names, or one string of names between semicolons, or of their letters."""

    typed = str, "LIST"
    wanted = f"some of {', '.join(SAMPLERS)}"

    def read(self, value: Any) -> Any:
        if isinstance(value, str):
            has_names = re.search("[;,]", value) or _squeezed(value) in _SPELLINGS
            value = re.split("[;,]", value) if has_names else list(value[: MAX_LIST_ITEMS + 1])
        if (texts := super().read(value)) is None:
            return None
        names = [_SPELLINGS.get(word) for word in map(_squeezed, texts) if word not in _IGNORED]
        return names if all(names) else None


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


SETTINGS = {
    "temperature": Setting("--temp --temperature", "0 takes the likeliest.", 0.8, 0, 1e6, "temp"),
    "top_k": Setting("--top-k", "Keep the N likeliest; 0 is off.", 40, -1, MAX_COUNT, "top_k"),
    "top_p": Setting("--top-p", "Keep this much probability; 1 is off.", 0.95, file_key="top_p"),
    "min_p": Setting("--min-p", "Drop below P times the best; 0 is off.", 0.05, file_key="min_p"),
    "repeat_penalty": Setting(
        "--repeat-penalty", "On recent tokens; 1 is off.", 1.0, 0.001, 1000, "penalty_repeat"
    ),
    "repeat_last_n": Setting(
        "--repeat-last-n", "How many tokens count as recent.", 64, -1, MAX_COUNT, "penalty_last_n"
    ),
    "presence_penalty": Setting("--presence-penalty", "Once per recent token.", 0.0, -1e6, 1e6),
    "frequency_penalty": Setting(
        "--frequency-penalty", "Per use of a recent token.", 0.0, -1e6, 1e6
    ),
    "seed": Setting("-s --seed", "Makes a reply repeatable.", -1, -1, (1 << 64) - 1),
    "typical_p": Setting("--typical --typical-p", "Keep this much of the most typical.", 1.0),
    "top_n_sigma": Setting(
        "--top-nsigma --top-n-sigma", "Keep logits within X deviations of the best.", -1.0, -1, 1e6
    ),
    "min_keep": Setting("--min-keep", "The fewest tokens that a filter leaves.", 0, 0, MAX_COUNT),
    "dynatemp_range": Setting(
        "--dynatemp-range", "How far the temperature follows the entropy.", 0.0, 0, 1e6
    ),
    "dynatemp_exponent": Setting("--dynatemp-exp", "The power of that entropy.", 1.0, 0, 1e6),
    "xtc_probability": Setting(
        "--xtc-probability", "How often top choices are excluded.", 0.0, 0, 1, "xtc_probability"
    ),
    "xtc_threshold": Setting(
        "--xtc-threshold", "The probability that makes a top choice.", 0.1, 0, 1, "xtc_threshold"
    ),
    "dry_multiplier": Setting("--dry-multiplier", "On repeated sequences; 0 is off.", 0.0, 0, 1e6),
    "dry_base": Setting("--dry-base", "That penalty's growth per token.", 1.75, 0, 1e6),
    "dry_allowed_length": Setting(
        "--dry-allowed-length", "The longest repeat that is free.", 2, 0, MAX_COUNT
    ),
    "dry_penalty_last_n": Setting(
        "--dry-penalty-last-n", "How many tokens DRY looks at.", 64, -1, MAX_COUNT
    ),
    "dry_sequence_breakers": Texts(
        "--dry-sequence-breaker", "Text that ends a repeat, or none. Repeatable.", [*'\n:"*']
    ),
    "samplers": Order(
        "--samplers --sampler-seq --sampling-seq",
        "The samplers in order, between semicolons.",
        [*SAMPLERS][:-1],
        file_key="sequence",
    ),
}
