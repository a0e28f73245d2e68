"""What the user asks of the planner."""

import operator
from dataclasses import dataclass

from ..errors import UsageError

KV_TYPES = ("f16", "q8_0", "q4_0")
LARGEST_COUNT = (1 << 30) - 1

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


@dataclass(frozen=True)
class Constraints:
    """Ceilings. None leaves the matter to the planner."""

    threads: int | None = None
    chunk: int | None = None
    gpus: tuple[int, ...] | None = None
    gpu_layers: int | None = None
    kv_gpu_layers: int | None = None
    expert_cache_mib: int | None = None
    spare_vram_mib: int | None = None

    def __post_init__(self) -> None:
        _check_count(self, "threads", "the number of threads (-t)", 1, 2048)
        _check_count(self, "chunk", "the chunk (-ub)", 1)
        _check_count(self, "gpu_layers", "-ngl", 0)
        _check_count(self, "kv_gpu_layers", "--kv-gpu-layers", 0)
        _check_count(self, "expert_cache_mib", "--moe-cache-mib", 0)
        _check_count(self, "spare_vram_mib", "--fit-target", 0)

    def flags(self) -> str:
        """The constraints on placement, as they are typed."""
        values = {
            "-ub": self.chunk,
            "-dev": None if self.gpus is None else ",".join(map(str, self.gpus)) or "none",
            "-ngl": self.gpu_layers,
            "--kv-gpu-layers": self.kv_gpu_layers,
            "--moe-cache-mib": self.expert_cache_mib,
            "--fit-target": self.spare_vram_mib,
        }
        return " ".join(f"{flag} {value}" for flag, value in values.items() if value is not None)


def _check_count(owner: object, name: str, label: str, low: int, high: int = LARGEST_COUNT) -> None:
    value = getattr(owner, name)
    if value is None:
        return
    if not hasattr(value, "__index__") or not low <= value <= high:
        raise UsageError(f"{label} is {value!r}; give a whole number from {low} to {high}")
    # NumPy's integers would not survive the trip through JSON.
    object.__setattr__(owner, name, operator.index(value))
