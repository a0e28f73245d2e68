"""Finds the fastest layout for one context."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import UsageError
from ..machine import MIB, Machine
from ..runtime import Cpu, DryRun, Settings, Sizes, Stage
from .cost import CostModel
from .layout import Layout, Part, pool_room_bytes
from .wishes import Constraints, Workload

CPU_CHUNK = 512
RESIDENT_CHUNK = 4096
CACHED_CHUNK = 8192
"""Larger than the others, because uncached experts cross the link once per chunk."""


@dataclass(frozen=True)
class Shape:
    """The CPU runs the layers before `split`, and the GPU the rest."""

    gpu: int | None
    split: int
    cached_layers: tuple[int, ...] = ()


class Search:
    def __init__(
        self,
        model: DryRun,
        machine: Machine,
        workload: Workload,
        constraints: Constraints,
        context: int,
    ) -> None:
        self.model = model
        self.machine = machine
        self.workload = workload
        self.constraints = constraints
        host = machine.host
        threads = constraints.threads or host.cores
        self.settings = Settings(
            context=context,
            chunk=min(CPU_CHUNK, context),
            sequences=workload.sequences,
            k_type=workload.k_type,
            v_type=workload.v_type,
            exact=workload.exact,
            threads=threads,
            cpu_share=not workload.exact,
            cpu_gbs=host.matvec_gbs * min(threads / host.cores, 1),
            pin_limit_bytes=host.pin_limit_bytes,
        )
        self.costs = tuple(model.layer_costs(self.settings))
        self.layer_count = len(self.costs) - 1
        self._sizes: dict[tuple[int, Stage], Sizes] = {}

        allowed = range(len(machine.gpus)) if constraints.gpus is None else constraints.gpus
        self.gpus = [] if constraints.gpu_layers == 0 else list(allowed)
        shapes = [Shape(None, self.layer_count)]
        for gpu in self.gpus:
            shapes += self._shapes(gpu)
        self._candidates = shapes

    def fitting(self) -> Iterator[Layout]:
        """Each layout worth pricing that fits, with the largest chunk that it allows."""
        for shape in self._candidates:
            if layout := self._largest(shape):
                yield layout

    def best(self) -> Layout | None:
        layouts = list(self.fitting())
        if self.workload.exact:
            # Processors round differently, so a rate's noise must not choose between them.
            layouts = [layout for layout in layouts if not layout.cpu_layers] or layouts
        return min(layouts, key=self.request_s, default=None)

    def request_s(self, layout: Layout) -> float:
        return CostModel(layout, self.workload.skew).request_s(self.workload, self.settings.context)

    def shortfall_bytes(self) -> int:
        """The least host memory to add for some layout to fit."""
        layouts = (self.layout(shape, self._chunks(shape)[0]) for shape in self._candidates)
        return min(layout.host_shortfall_bytes for layout in layouts if layout)

    def can_use(self, gpu: int) -> bool:
        """Whether the card can hold any allowed share of the model."""
        return any(shape.gpu == gpu for shape in self._candidates)

    def _shapes(self, gpu: int) -> list[Shape]:
        """For experts resident and for experts cached, the splits from the first that fits."""
        splits = self._splits()
        experts = [n for n in range(self.layer_count) if self.costs[n].experts]
        shapes: list[Shape] = []
        for cached in ([], experts) if experts else ([],):
            family = [Shape(gpu, s, tuple(n for n in cached if n >= s)) for s in splits]
            first = bisect_left(family, True, key=self._fits_gpu)
            # Past the split that allows the largest chunk, a GPU would only give up work.
            for shape in family[first:]:
                shapes.append(shape)
                if self._gpu_part(shape, self._chunks(shape)[-1]):
                    break
            if cached and first < len(family):
                # A resident layer saves its exchange with the host, and its place in the arena.
                shape = family[first]
                for count in reversed(range(1, len(shape.cached_layers))):
                    mixed = replace(shape, cached_layers=shape.cached_layers[:count])
                    if not self._fits_gpu(mixed):
                        break
                    shapes.append(mixed)
        return shapes

    def _splits(self) -> list[int]:
        first, limits = 0, self.constraints
        if limits.gpu_layers is not None:
            first = max(self.layer_count - limits.gpu_layers, 0)
        owners = [n for n in range(self.layer_count) if self.costs[n].kv_bytes]
        if limits.kv_gpu_layers is not None and limits.kv_gpu_layers < len(owners):
            first = max(first, owners[-limits.kv_gpu_layers - 1] + 1)
        splits = range(first, 1 if self.workload.exact else self.layer_count + 1)
        if any(cost.kv_read_bytes and not cost.kv_bytes for cost in self.costs):
            return [split for split in splits if self._can_split(split)]
        return list(splits)

    def _can_split(self, split: int) -> bool:
        """The runtime refuses to part a layer from the one whose KV it shares."""
        try:
            self._measure(self.workload.sequences, Stage(Cpu(), (split, self.layer_count)))
        except UsageError:
            return False
        return True

    def _chunks(self, shape: Shape) -> list[int]:
        """The sizes to choose from, smallest first. One step must hold every sequence."""
        top = CACHED_CHUNK if shape.cached_layers else RESIDENT_CHUNK
        top = CPU_CHUNK if shape.gpu is None else top
        top = min(top, self.settings.context, self.constraints.chunk or top)
        sizes = {min(1 << n, top) for n in range(top.bit_length() + 1)}
        return sorted({max(size, self.workload.sequences) for size in sizes})

    def _fits_gpu(self, shape: Shape) -> bool:
        return self._gpu_part(shape, self._chunks(shape)[0]) is not None

    def _largest(self, shape: Shape) -> Layout | None:
        def too_large(chunk: int) -> bool:
            layout = self.layout(shape, chunk)
            return layout is None or layout.host_shortfall_bytes > 0

        chunks = self._chunks(shape)
        count = bisect_left(chunks, True, key=too_large) if too_large(chunks[-1]) else len(chunks)
        return self.layout(shape, chunks[count - 1]) if count else None

    def layout(self, shape: Shape, chunk: int) -> Layout | None:
        """None if the GPU cannot hold its part. The host's memory is not checked."""
        parts = []
        if shape.split or shape.gpu is None:
            hands_off = shape.gpu is not None and shape.split == self.layer_count
            stage = Stage(Cpu(), (0, shape.split), hands_off=hands_off)
            parts.append(Part(None, stage, self._measure(chunk, stage)))
        if shape.gpu is not None:
            part = self._gpu_part(shape, chunk)
            if part is None:
                return None
            parts.append(part)
        return Layout(self.machine, replace(self.settings, chunk=chunk), tuple(parts), self.costs)

    def _gpu_part(self, shape: Shape, chunk: int) -> Part | None:
        assert shape.gpu is not None
        gpu, limits = self.machine.gpus[shape.gpu], self.constraints
        layers = (shape.split, self.layer_count)
        stage = Stage(gpu.device, layers, shape.cached_layers, link_gbs=gpu.link_gbs)
        sizes = self._measure(chunk, stage)
        room_bytes = pool_room_bytes(gpu) - (limits.spare_vram_mib or 0) * MIB - sizes.fixed_bytes
        if room_bytes < sizes.min_slabs * sizes.slab_bytes:
            return None
        slabs, limit = sizes.min_slabs, None
        if shape.cached_layers:
            cache_slabs = sizes.all_experts_slabs
            if limits.expert_cache_mib is not None:
                limit = min(cache_slabs, limits.expert_cache_mib * MIB // sizes.slab_bytes)
                cache_slabs = limit
            useful = sizes.kv_slabs + sizes.prompt_slabs + cache_slabs
            slabs = max(slabs, min(useful, room_bytes // sizes.slab_bytes))
        return Part(shape.gpu, replace(stage, slabs=slabs, cache_limit_slabs=limit), sizes)

    def _measure(self, chunk: int, stage: Stage) -> Sizes:
        if (chunk, stage) not in self._sizes:
            self._sizes[chunk, stage] = self.model.sizes(replace(self.settings, chunk=chunk), stage)
        return self._sizes[chunk, stage]
