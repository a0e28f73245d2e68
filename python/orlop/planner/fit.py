"""Turns decisions into stages with their exact sizes, by the runtime's dry run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..machine import Machine
from ..options import Constraints, Workload
from ..runtime import Cpu, Cuda, DryRun, ExpertCard, Settings, Sizes, Stage
from .checkpoints import checkpoints_bytes
from .cost import CostModel
from .cpu_rate import cpu_gbs
from .desktop import pin_limit_bytes, polite_bytes, spare_vram_bytes
from .layout import Layout, Part, driver_reserve_bytes
from .memory import Figure, ratio
from .process import Process
from .rules import Choice, Rules
from .stage_cost import RowsOnDemand

BORROWING_CHUNK = 2048
"""The chunk whose buffers stand for those of all others, token for token."""


class Buffers(NamedTuple):
    """What a stage needs beside its weights and KV is what its most demanding layer does."""

    scratch_bytes: Figure
    frame_bytes: Figure
    staging_bytes: Figure
    kv_ring_bytes: Figure
    dense_ring_bytes: Figure
    cached_frame_bytes: Figure
    cached_staging_bytes: Figure
    min_tier_bytes: Figure
    card_fixed_bytes: Figure
    encoder_bytes: Figure
    fixed_kv_share: Figure
    """Of its KV, the part that cannot leave VRAM."""


def settings_for(workload: Workload, limits: Constraints, machine: Machine) -> Settings:
    """All that follows from the options alone."""
    return Settings(
        context=workload.context or workload.max_context,
        sequences=workload.sequences,
        k_type=workload.k_type,
        v_type=workload.v_type,
        exact=workload.exact,
        threads=limits.threads or machine.host.cores,
        cpu_share=limits.cpu_share and not workload.exact,
        pin_limit_bytes=pin_limit_bytes(machine),
        disk_paced_gbs=machine.host.disk_gbs if machine.emulated else None,
    )


class Fitter:
    """For one context."""

    def __init__(
        self, model: DryRun, machine: Machine, workload: Workload, limits: Constraints, context: int
    ) -> None:
        program, host = model.program, machine.host
        settings = settings_for(replace(workload, context=context), limits, machine)
        self.model, self.costs = model, tuple(model.layer_costs(settings))
        settings = replace(settings, cpu_gbs=cpu_gbs(program, self.costs, host, settings.threads))
        process = Process(program.vocabulary)
        widths = (max(each.rows, each.columns) for each in program.weights if each.experts > 1)
        self.base = Layout(
            *(machine, settings, (), self.costs, 4 * program.values[0], process),
            driver_bytes=driver_reserve_bytes(self.costs, workload.sequences),
            expert_row_bytes=4 * max(widths, default=0),
            checkpoints_bytes=checkpoints_bytes(program, self.costs, host, workload.sequences),
        )
        self.rules = Rules(program, self.costs, machine, limits)
        self.host_room_bytes = host.free_bytes - process.reserve_bytes(machine, True)
        """For the stages of a layout that uses a GPU."""
        self.tiered_room_bytes = host.free_bytes - process.reserve_bytes(machine, True, True)
        """The same if it also uses the drive."""
        free_bytes = min(
            host.free_bytes - process.full_reserve_bytes(machine), polite_bytes(machine)
        )
        self.tier_room_bytes = max(free_bytes - self.base.checkpoints_bytes, 0)
        """The part of that which host tiers grow into."""
        self.effort = 0
        """The work done so far, in layers put through a dry run."""

        self.empty = cache(self._empty_layout)
        self.sizes = cache(self._sizes)
        self.buffers = cache(self._buffers)
        self.rows_on_demand = cache(self._rows_on_demand)
        self.cuts = self._cuts()
        self.blocks = self._blocks()
        self.base = self._with_borrowing(min(BORROWING_CHUNK, context))
        self.empty.cache_clear()
        whole = self.sizes(settings.sequences, Stage(Cuda(), (0, len(self.costs) - 1)))
        self.slab_bytes = whole.slab_bytes
        self.expert_sizes = len({cost.expert_bytes for cost in self.costs} - {0})
        self.prices = CostModel(self.base, workload.skew)

    def _empty_layout(self, chunk: int) -> Layout:
        """A window's KV has to hold a chunk as well."""
        settings, costs = replace(self.base.settings, chunk=chunk), self.costs
        if any(cache.window for cache in self.model.program.caches):
            costs = tuple(self.model.layer_costs(settings))
        return replace(self.base, settings=settings, costs=costs)

    def _sizes(self, chunk: int, stage: Stage) -> Sizes:
        self.effort += 4 + stage.layers[1] - stage.layers[0]
        return self.model.sizes(self.empty(chunk).settings, stage)

    def _cuts(self) -> list[int]:
        """Where a stage may start or end. Layers that share KV or a loop cannot part."""
        count = len(self.costs) - 1

        def possible(cut: int) -> bool:
            try:
                self.sizes(self.base.settings.sequences, Stage(Cpu(), (cut, count)))
            except UsageError:
                return False
            return True

        shares = any(cost.shares_kv or cost.passes > 1 for cost in self.costs)
        return [cut for cut in range(count + 2) if cut > count or not shares or possible(cut)]

    def _blocks(self) -> list[Stage]:
        """For each layer, the smallest stage that has it, or an earlier one of the same sizes."""
        count, first, stages = len(self.costs) - 1, dict[object, Stage](), []
        for start, end in zip(self.cuts, self.cuts[1:], strict=False):
            stage = Stage(Cuda(), (start, min(end, count)), hands_off=end <= count)
            stages += [first.setdefault((self.costs[start:end], end > count), stage)] * (
                end - start
            )
        return stages

    def cached(self, stage: Stage, rows_on_demand: int) -> Stage:
        routed = tuple(n for n in range(*stage.layers) if self.costs[n].experts)
        return replace(stage, cached_layers=routed, rows_on_demand=rows_on_demand)

    def _buffers(self, chunk: int, rows_on_demand: int) -> Buffers:
        """For each layer, from dry runs of it alone. A count of slabs is taken as one too high."""

        @cache
        def of(stage: Stage) -> Buffers:
            cached = self.cached(stage, rows_on_demand)
            ways = (
                *(stage, replace(stage, kv_slabs=0), cached, replace(cached, host_experts_bytes=0)),
                replace(stage, host_layers=tuple(range(*stage.layers))),
            )
            plain, spilled, whole, tiered, streamed = (self.sizes(chunk, way) for way in ways)
            costs = self.empty(chunk).costs[stage.layers[0] : stage.layers[1]]
            state_bytes = self.base.settings.sequences * sum(cost.state_bytes for cost in costs)

            def below(sizes: Sizes, slabs: int | None = None) -> int:
                slabs = sizes.min_slabs - sizes.kv_slabs if slabs is None else slabs
                return max(slabs - 1, 0) * sizes.slab_bytes

            return Buffers(
                scratch_bytes=plain.fixed_bytes - plain.weights_bytes - state_bytes,
                frame_bytes=below(plain),
                staging_bytes=plain.staging_bytes,
                kv_ring_bytes=below(spilled, spilled.ring_slabs),
                dense_ring_bytes=below(streamed, streamed.ring_slabs),
                cached_frame_bytes=min(below(whole), below(tiered)),
                cached_staging_bytes=tiered.staging_bytes,
                min_tier_bytes=whole.min_host_experts_bytes,
                card_fixed_bytes=tiered.expert_card_fixed_bytes,
                encoder_bytes=plain.encoder_host_bytes,
                fixed_kv_share=ratio(
                    below(spilled, spilled.kv_slabs), sum(c.kv_bytes for c in costs)
                ),
            )

        return Buffers(*np.array([of(stage) for stage in self.blocks], float).T)

    def _with_borrowing(self, chunk: int) -> Layout:
        def borrowed_bytes(stages: Sequence[Stage]) -> int:
            sizes = (self.sizes(chunk, stage) for stage in set(stages))
            return max(each.prompt_slabs * each.slab_bytes for each in sizes)

        frame_bytes = borrowed_bytes(self.blocks)
        ring_bytes = borrowed_bytes([self.cached(stage, 1) for stage in self.blocks]) - frame_bytes
        return replace(
            self.base, frame_row_bytes=frame_bytes / chunk, expert_ring_bytes=max(ring_bytes, 0)
        )

    def _rows_on_demand(self, gpu: int, cards: tuple[int, ...], slack: float = 1) -> RowsOnDemand:
        """It decides sizes, so it has to come before them, from rough shares.

        Other cards with layers take a part of the model, but expert `cards` help only tiny chunks.
        """
        base, settings = self.base, self.base.settings
        if not (all_bytes := base.experts_before[-1]):
            return RowsOnDemand(0, 0)
        room_bytes = sum(max(self.room_bytes(n), 0) for n in ([gpu] if cards else self.rules.gpus))
        missing = min(max(1 - (room_bytes - base.columns["dense_bytes"].sum()) / all_bytes, 0.1), 1)

        def most_missing(rows: int) -> float:
            layout = self.empty(max(min(rows, settings.context), settings.sequences))
            lacking_bytes = layout.model_bytes + rows * base.frame_row_bytes - self.room_bytes(gpu)
            return min(max(lacking_bytes / all_bytes, missing), 1)

        held_bytes, limit_bytes = min(all_bytes, self.tier_room_bytes), settings.pin_limit_bytes
        pinned = 1.0 if limit_bytes is None else min(limit_bytes / max(held_bytes, 1), 1)
        stage = partial(self.prices.stage, gpu)
        return stage(True).rows_on_demand(missing, most_missing, stage(False), pinned, slack)

    def may_never_stream(self, gpus: Sequence[int], cards: tuple[int, ...], chunk: int) -> bool:
        """Whether a chunk that would stream on one of `gpus` is in time on all if it asks."""
        limits = [self.rows_on_demand(gpu, cards) for gpu in gpus]
        is_in_time = all(chunk <= limit.in_time for limit in limits)
        return is_in_time and any(limit.gaining < chunk for limit in limits)

    def is_tight(self, gpus: Sequence[int], chunk: int) -> bool:
        """Whether a ring for experts comes close to pushing dense weights off them."""
        base = self.empty(chunk)
        lent_bytes = chunk * base.frame_row_bytes + 2 * base.expert_ring_bytes
        room_bytes = sum(self.room_bytes(gpu) - lent_bytes for gpu in gpus)
        return bool(room_bytes < base.columns["dense_bytes"].sum())

    def room_bytes(self, gpu: int) -> int:
        spare_bytes = spare_vram_bytes(self.base.machine.gpus[gpu], self.rules.limits)
        return self.base.room_bytes(gpu) - spare_bytes

    def cache_limit_bytes(self, start: Figure, end: Figure) -> Figure:
        """--moe-cache-mib is for all cards, and each gets its layers' share."""
        limit_mib, before = self.rules.limits.expert_cache_mib, self.base.experts_before
        share = ratio(before[end] - before[start], before[-1])
        return math.inf if limit_mib is None else (limit_mib << 20) * share

    def layout(self, parts: Sequence[Part], chunk: int) -> Layout:
        return replace(self.empty(chunk), parts=tuple(parts))

    def lacking_bytes(self, layout: Layout) -> int:
        """Of VRAM."""
        used = (n for n in range(len(layout.machine.gpus)) if layout.role(n) != "unused")
        return sum(max(layout.pool_bytes(n) - self.room_bytes(n), 0) for n in used)

    def part(
        self, choice: Choice, chunk: int, kv_slabs: int | None = None, tier_bytes: int | None = None
    ) -> Part:
        """With all the slabs that are useful and fit, or else the fewest that work.

        Its experts take at most `tier_bytes` of host memory, or else the least that works.
        """
        (gpu, start, end), costs = choice.span, self.empty(chunk).costs
        machine, count = self.base.machine, len(costs) - 1
        stage = Stage(Cpu(), (start, min(end, count)), hands_off=end == count)
        if gpu is None:
            return Part(None, stage, self.sizes(chunk, stage), costs)
        cached_layers, host_layers = choice.weights
        asked = max(self.rows_on_demand(gpu, choice.cards).gaining, chunk * choice.never_streams)
        stage = replace(
            stage,
            device=machine.gpus[gpu].device,
            link_gbs=machine.host_flow_gbs(gpu),
            pageable_link_gbs=machine.gpus[gpu].pageable_link_gbs,
            cached_layers=cached_layers,
            host_layers=host_layers,
            host_kv_layers=choice.banned,
            kv_slabs=kv_slabs,
            rows_on_demand=asked if cached_layers else None,
            host_experts_bytes=tier_bytes if cached_layers else None,
            expert_cards=tuple(self.expert_card(card, 0) for card in choice.cards),
        )
        sizes, limit = self.sizes(chunk, stage), None
        if max(tier_bytes or 0, sizes.min_host_experts_bytes) >= sizes.experts_bytes:
            stage = replace(stage, host_experts_bytes=None)
        idle_slabs = math.ceil(sizes.host_weights_bytes / sizes.slab_bytes)
        if cached_layers:
            idle_slabs = sizes.all_experts_slabs
            if (limit_bytes := self.cache_limit_bytes(start, end)) < math.inf:
                idle_slabs = limit = min(idle_slabs, int(limit_bytes // sizes.slab_bytes))
        useful = sizes.kv_slabs + max(sizes.prompt_slabs, sizes.ring_slabs) + idle_slabs
        slabs = max(sizes.min_slabs, min(useful, self._room_slabs(gpu, sizes)))
        stage = replace(stage, slabs=slabs, cache_limit_slabs=limit)
        picks = max((costs[n].experts_used for n in cached_layers), default=0)
        row_bytes = self.base.settings.cpu_share * picks * self.base.expert_row_bytes
        part = Part(gpu, stage, sizes, costs, miss_row_bytes=row_bytes)
        return self._with_cards(part, choice.cards) if choice.cards else part

    def expert_card(self, gpu: int, cache_bytes: int) -> ExpertCard:
        machine = self.base.machine
        return ExpertCard(machine.gpus[gpu].device, cache_bytes, machine.host_flow_gbs(gpu))

    def _with_cards(self, part: Part, gpus: tuple[int, ...]) -> Part:
        """They share out what the stage's cache lacks at full context, a slab at least."""
        sizes = part.sizes
        rooms = [max(self.room_bytes(gpu) - sizes.expert_card_fixed_bytes, 0) for gpu in gpus]
        share = min(ratio(part.memory.cached_bytes - part.expert_cache_bytes, sum(rooms)), 1)
        cards = (
            self.expert_card(gpu, max(int(share * room_bytes), sizes.slab_bytes))
            for gpu, room_bytes in zip(gpus, rooms, strict=True)
        )
        return replace(part, stage=replace(part.stage, expert_cards=tuple(cards)), expert_gpus=gpus)

    def _room_slabs(self, gpu: int | None, sizes: Sizes) -> int:
        assert gpu is not None
        return (self.room_bytes(gpu) - sizes.fixed_bytes) // sizes.slab_bytes

    def with_kv(self, choice: Choice, chunk: int, share: float, tier_bytes: int | None) -> Part:
        """VRAM keeps this share of the KV that can move and that it has room for."""
        gpu, part = choice.span[0], partial(self.part, choice, chunk, tier_bytes=tier_bytes)
        most = whole = part(None)
        if gpu is None:
            return whole
        room_slabs, all_slabs = self._room_slabs(gpu, whole.sizes), whole.sizes.all_kv_slabs
        if whole.sizes.least_kv_slabs >= all_slabs:
            return whole
        if whole.sizes.min_slabs > room_slabs:
            most, limit = part(0), 0
            # The more KV stays, the smaller the ring for the rest, which makes room for yet more.
            while limit < all_slabs - 1:
                spare = max(room_slabs - most.sizes.min_slabs, 1)
                limit = min(max(limit, most.sizes.kv_slabs) + spare, all_slabs - 1)
                if (more := part(limit)).sizes.min_slabs <= room_slabs:
                    most = more
                elif more.sizes.min_slabs > room_slabs + 1 or limit > most.sizes.kv_slabs + 1:
                    break
        least_slabs = whole.sizes.least_kv_slabs
        if share < 1:
            return part(least_slabs + int(share * (most.sizes.kv_slabs - least_slabs)))
        return most if most.sizes.min_slabs <= max(whole.sizes.min_slabs, room_slabs) else whole

    def with_tiers(
        self, choices: Sequence[Choice], least: Sequence[Part], chunk: int
    ) -> Iterator[list[Part]]:
        """From the `least` host tiers, these grow in proportion to the experts that each lacks.

        A tier that cannot take in all that a step asks for makes short prompts stream. So if any
        is that small, there is a second way, in which it gets that room first.
        """
        uses = [p.memory.use(1, p.memory.prompt_bytes - p.memory.ring_bytes) for p in least]
        lacks = np.array([use.drive_bytes_without_cards for use in uses])
        spare_bytes = max(self.tier_room_bytes - sum(part.host_bytes for part in least), 0)
        grants = lacks * min(ratio(spare_bytes, lacks.sum()), 1)
        yield (parts := list(map(partial(self._grown, chunk), choices, least, grants)))
        asked = [min(part.stage.rows_on_demand or 0, chunk) for part in parts]
        firsts = np.less([part.sizes.rows_on_demand for part in parts], asked) * min(
            self.expert_sizes * self.base.expert_ring_bytes, spare_bytes / len(least)
        )
        if np.any(firsts > grants):
            lacks = np.maximum(lacks - firsts, 0)
            grants = firsts + lacks * min(ratio(spare_bytes - firsts.sum(), lacks.sum()), 1)
            yield list(map(partial(self._grown, chunk), choices, least, grants))

    def _grown(self, chunk: int, choice: Choice, least: Part, more_bytes: float) -> Part:
        """With the largest host tier that takes at most `more_bytes` beyond the least one."""
        cut_bytes = 0.0
        while more_bytes > cut_bytes:
            limit_bytes = least.sizes.min_host_experts_bytes + int(more_bytes - cut_bytes)
            part = self.part(choice, chunk, least.stage.kv_slabs, limit_bytes)
            # The runtime rounds each layer's part of the tier, at times upwards.
            over_bytes = part.host_bytes - least.host_bytes - more_bytes
            # A tier that outgrows the pin limit needs room in VRAM for streaming.
            if part.slabs > max(least.slabs, self._room_slabs(part.gpu, part.sizes)):
                over_bytes = max(over_bytes, more_bytes / 16)
            if over_bytes <= 0:
                return part
            cut_bytes = 2 * cut_bytes + over_bytes
        return least
