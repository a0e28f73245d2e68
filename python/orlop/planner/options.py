"""What the user asks of the planner."""

import math
import operator
import re
from dataclasses import dataclass, replace
from typing import Any

from ..errors import UsageError

KV_TYPES = ("f16", "q8_0", "q4_0")
MAX_COUNT = (1 << 30) - 1

TEXT_SKEW = 5.0
"""Routing of real text. Traces of 128 tokens fit 6, and flatter large caches."""
RANDOM_SKEW = 3.3
"""Routing of random tokens: a cache of 35% of the experts hits about 75%."""


@dataclass(frozen=True)
class Workload:
    context: int | None = None
    """Tokens of KV for all sequences together. None lets the planner choose."""
    sequences: int = 1
    k_type: str = "f16"
    v_type: str = "f16"
    exact: bool = False
    prompt_tokens: int = 2048
    """With `generated_tokens`, the typical request whose time is minimised."""
    generated_tokens: int = 512
    skew: float = TEXT_SKEW

    def __post_init__(self) -> None:
        _check_count(self, "context", "the context (-c)", 1)
        _check_count(self, "sequences", "the number of sequences (-np)", 1, 256)
        for flag, name in (("-ctk", self.k_type), ("-ctv", self.v_type)):
            if name not in KV_TYPES:
                raise UsageError(
                    f"the KV type {name!r} ({flag}) is not supported; use {', '.join(KV_TYPES)}"
                )
        if self.context is not None and self.context < self.sequences:
            raise UsageError(f"-c {self.context} cannot hold {self.sequences} sequences; raise it")


FLAGS = {
    "chunk": "-ub",
    "gpus": "-dev",
    "gpu_layers": "-ngl",
    "main_gpu": "-mg",
    "one_gpu": "-sm",
    "shares": "-ts",
    "kv_gpu_layers": "--kv-gpu-layers",
    "overrides": "-ot",
    "host_expert_layers": "--n-cpu-moe",
    "host_dense_layers": "--n-cpu-ffn",
    "expert_cache_mib": "--moe-cache-mib",
    "spare_vram_mib": "--fit-target",
}
"""The fields of Constraints that bear on placement."""


@dataclass(frozen=True)
class Constraints:
    """None leaves the matter to the planner."""

    threads: int | None = None
    chunk: int | None = None
    gpus: tuple[int, ...] | None = None
    gpu_layers: int | None = None
    kv_gpu_layers: int | None = None
    expert_cache_mib: int | None = None
    spare_vram_mib: int | None = None
    main_gpu: int | None = None
    """It runs the output layer. Like `shares`, it counts among `gpus`."""
    one_gpu: bool | None = None
    shares: tuple[float, ...] | None = None
    """Of the layers, for each GPU in order."""
    overrides: tuple[tuple[str, int | None], ...] | None = None
    """Patterns of tensor names, each with a GPU, or None for the host. The first match counts."""
    host_expert_layers: int | None = None
    """So many first layers keep their experts in host memory."""
    host_dense_layers: int | None = None
    min_context: int | None = None
    """Where the planner chooses the context, it stops here."""
    cpu_share: bool = True

    def __post_init__(self) -> None:
        _check_count(self, "threads", "the number of threads (-t)", 1, 2048)
        _check_count(self, "chunk", "the chunk (-ub)", 1)
        _check_count(self, "min_context", "--fit-ctx", 1)
        for name in FLAGS.keys() - {"chunk", "gpus", "one_gpu", "shares", "overrides"}:
            _check_count(self, name, FLAGS[name], 0)
        if self.shares is not None and not (
            all(0 <= share < math.inf for share in self.shares) and 0 < sum(self.shares) < math.inf
        ):
            raise UsageError("-ts gives no GPU a share; write proportions such as 3,1")
        for pattern, _ in self.overrides or ():
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise UsageError(f"-ot {pattern!r} is not a regular expression: {error}") from None

    def each(self) -> dict[str, str]:
        """The constraints on placement as they are typed, by field."""
        typed = {}
        for name, flag in FLAGS.items():
            value = getattr(self, name)
            if value is None or value is False:
                continue
            if name == "overrides":
                value = [f"{text}={'CPU' if n is None else f'CUDA{n}'}" for text, n in value]
            elif name == "shares":
                value = [f"{share:g}" for share in value]
            elif name == "one_gpu":
                value = ()
            listed = isinstance(value, tuple | list)
            typed[name] = f"{flag} {','.join(map(str, value)) or 'none' if listed else value}"
        if self.host_expert_layers == MAX_COUNT:
            typed["host_expert_layers"] = "--cpu-moe"
        return typed

    @property
    def allows_gpus(self) -> bool:
        return self.gpus != () and self.gpu_layers != 0

    def flags(self) -> str:
        return " ".join(self.each().values())

    def without(self, *names: str) -> "Constraints":
        changes: dict[str, Any] = dict.fromkeys(names)
        return replace(self, **changes)


def _check_count(owner: object, name: str, label: str, low: int, high: int = MAX_COUNT) -> None:
    value = getattr(owner, name)
    if value is None:
        return
    if not hasattr(value, "__index__") or not low <= value <= high:
        raise UsageError(f"{label} is {value!r}; give a whole number from {low} to {high}")
    # NumPy's integers would not survive the trip through JSON.
    object.__setattr__(owner, name, operator.index(value))
