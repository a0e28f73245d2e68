"""One way to place a model, and the memory that it takes."""

from dataclasses import dataclass, replace

from ..machine import MIB, Gpu, Host, Machine
from ..runtime import LayerCost, Settings, Sizes, Stage

GPU_RESERVE_BYTES = 96 * MIB
"""Loaded kernels and graphs, which the driver allocates outside the pool."""
PROCESS_BYTES = 512 * MIB
"""The interpreter, the tokenizer and the driver's host side."""


def gpu_reserve_bytes(gpu: Gpu) -> int:
    # The cap keeps the few megabytes of an emulated card usable.
    return min(GPU_RESERVE_BYTES, max(gpu.free_bytes - gpu.overhead_bytes, 0) // 8)


def pool_room_bytes(gpu: Gpu) -> int:
    return gpu.free_bytes - gpu.overhead_bytes - gpu_reserve_bytes(gpu)


def with_pool_room(gpu: Gpu, room_bytes: int) -> Gpu:
    """The same card with just enough free memory for a pool of this size."""
    reserve_bytes = min(GPU_RESERVE_BYTES, room_bytes // 7)
    return replace(gpu, free_bytes=gpu.overhead_bytes + reserve_bytes + room_bytes)


def process_bytes(host: Host) -> int:
    return min(PROCESS_BYTES, host.free_bytes // 8)


@dataclass(frozen=True)
class Part:
    """A stage with its home and its sizes."""

    gpu: int | None
    """An index into the machine's GPUs, or None for the CPU."""
    stage: Stage
    sizes: Sizes

    @property
    def layers(self) -> range:
        return range(*self.stage.layers)

    @property
    def slabs(self) -> int:
        return self.sizes.min_slabs if self.stage.slabs is None else self.stage.slabs

    @property
    def pool_bytes(self) -> int:
        return self.sizes.fixed_bytes + self.slabs * self.sizes.slab_bytes

    def cache_slabs(self, filled: float = 1.0, lent: float = 0.0) -> float:
        """What experts keep with these shares of the KV and of the prompt buffers in use."""
        left = self.slabs - filled * self.sizes.kv_slabs - lent * self.sizes.prompt_slabs
        limit = self.stage.cache_limit_slabs
        return max(min(left, self.sizes.all_experts_slabs, left if limit is None else limit), 0)

    def cache_share(self, filled: float = 1.0, lent: float = 0.0) -> float:
        wanted = self.sizes.all_experts_slabs
        return self.cache_slabs(filled, lent) / wanted if wanted else 1.0

    @property
    def expert_cache_bytes(self) -> int:
        return int(self.cache_slabs()) * self.sizes.slab_bytes


@dataclass(frozen=True)
class Layout:
    machine: Machine
    settings: Settings
    parts: tuple[Part, ...]
    costs: tuple[LayerCost, ...]
    """One per layer, and a last one for the output layer."""

    def part_on(self, gpu: int | None) -> Part | None:
        return next((part for part in self.parts if part.gpu == gpu), None)

    @property
    def cpu_layers(self) -> int:
        """How many layers the CPU runs, the output layer included."""
        part = self.part_on(None)
        return len(part.layers) + (part is self.parts[-1]) if part else 0

    def gpu_peak_bytes(self, index: int) -> int:
        part, gpu = self.part_on(index), self.machine.gpus[index]
        return part.pool_bytes + gpu.overhead_bytes + gpu_reserve_bytes(gpu) if part else 0

    @property
    def arena_bytes(self) -> int:
        return sum(part.sizes.arena_bytes for part in self.parts)

    @property
    def staging_bytes(self) -> int:
        return sum(part.sizes.staging_bytes for part in self.parts)

    @property
    def mapped_bytes(self) -> int:
        return sum(part.sizes.mapped_bytes for part in self.parts)

    @property
    def pinned_bytes(self) -> int:
        limit, wanted = self.settings.pin_limit_bytes, self.arena_bytes + self.staging_bytes
        return wanted if limit is None else min(wanted, limit)

    @property
    def pinned_share(self) -> float:
        """The share of the arena that a GPU can read directly."""
        pinned_bytes = max(self.pinned_bytes - self.staging_bytes, 0)
        return pinned_bytes / self.arena_bytes if self.arena_bytes else 1.0

    @property
    def host_peak_bytes(self) -> int:
        pools = sum(part.pool_bytes for part in self.parts if part.gpu is None)
        weights = self.arena_bytes + self.mapped_bytes
        return pools + weights + self.staging_bytes + process_bytes(self.machine.host)

    @property
    def host_shortfall_bytes(self) -> int:
        return max(self.host_peak_bytes - self.machine.host.free_bytes, 0)
