"""One stage's part in a step, by cause. Each figure may be an array of candidates."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._core import (
    EXPERT_CARD_MAX_ROWS,
    MAX_DECODE_ROWS,
    MAX_ROWS_ON_DEMAND,
    REFILL_SHARE,
)
from .causes import (
    CPU_ARITHMETIC,
    GPU_ARITHMETIC,
    HOST_KV,
    HOST_WEIGHTS,
    LAUNCHES,
    MISSES,
    RAM,
    STREAMING,
    VRAM,
)
from .efficiency import Efficiency
from .kernels import Kernels, Shape, Work
from .layout import Layout
from .memory import Figure, Memory, Use, ratio
from .misses import Misses, Roads
from .routing import Routing

Seconds = dict[str, Figure]
ASKING_DOUBT, DOUBTED_ROWS = 1.4, (3072, 4096)
"""Asking for a full chunk's experts has taken so many times its price, while streaming's is sure.

Over these rows, the gain that asking must promise grows to cover that.
"""
ROWS_STEP = 16
CHANNEL_TIMEOUT_S = 0.9
"""A GPU that has waited so long for the CPU fails its step."""
MEMORY_BOUND = (0.4, 0.7)
"""Between these shares of the CPU's rate on Q4_K, a type begins to wait for memory."""


class RowsOnDemand(NamedTuple):
    """The largest chunks that ask for their experts."""

    gaining: int
    """Up to here that beats streaming them."""
    in_time: int
    """Up to here it cannot stall."""


class Chunk(NamedTuple):
    seconds: Seconds
    link_bytes: Figure = 0.0
    """What its link could have copied in the time for which it keeps that busy."""
    cpu_s: Figure = 0.0
    """The time for which it keeps the CPU's help from the other stages."""
    drive_bytes: Figure = 0.0
    """Experts that are in no memory while it runs."""
    streams: Figure = 0.0
    """One if it brings in all missing experts, and zero if it asks for those that it picks."""


class StageCost:
    """For a stage on `gpu`, or on the CPU, whose host memory is all `pinned` or else none of it."""

    def __init__(
        self,
        layout: Layout,
        gpu: int | None,
        pinned: bool,
        kernels: dict[int | None, Kernels],
        routings: tuple[Routing, Routing],
        efficiency: Efficiency,
    ) -> None:
        """`routings` are those of replies and of prompts."""
        self.layout, self.gpu, self.pinned, self.kernels = layout, gpu, pinned, kernels
        self.routing, self.prompt_routing = routings
        self.efficiency = efficiency
        machine, cost = layout.machine, layout.columns
        self.cpu_share = layout.settings.cpu_share
        self.cpu_gbs = kernels[None].read_rate / efficiency.cpu_read / 1e9
        all_bytes = cost["experts"] @ cost["expert_bytes"]
        self.expert_bytes = float(ratio(all_bytes, cost["experts"].sum()))
        if gpu is not None:
            self.link_gbs = machine.host_flow_gbs(gpu)
            self.shared_gbs = machine.shared_gbs(gpu)
            self.copy_gbs = self.link_gbs * efficiency.link
            if not pinned:
                self.copy_gbs = min(machine.gpus[gpu].pageable_link_gbs, self.copy_gbs)

    def decode(
        self,
        span: tuple[Figure, Figure],
        memory: Memory,
        depth: float,
        sequences: int = 1,
        cards: tuple[int, ...] = (),
        known_hit_rate: float | None = None,
    ) -> tuple[Seconds, Use]:
        """A decode step, in which each sequence adds a token after `depth` others."""
        efficiency = self.efficiency
        seconds, work = self._at_hand(span, Shape(sequences, sequences, depth))
        use = memory.use(depth * sequences / self.layout.settings.context)
        if self.gpu is None:
            return seconds, use
        cpu_flops = self.kernels[None].peak * efficiency.cpu_decode_attention
        attending_gbs = cpu_flops / 1e9 * ratio(work.kv_bytes, work.kv_flops)
        attending_gbs = np.minimum(attending_gbs + 1e-9, self.cpu_gbs)

        # While the GPU computes, the link fills the ring. The CPU has to wait for its inputs.
        host_kv_bytes = use.host_kv_share * work.kv_bytes
        streamed_bytes = self.layout.passes * use.streamed_bytes
        host_bytes = host_kv_bytes + streamed_bytes
        streamed_layers = memory.host_layers * ratio(use.streamed_bytes, memory.host_weights_bytes)
        ahead_bytes = sum(seconds.values()) * self.copy_gbs * 1e9
        waited = 1 - efficiency.decode_overlap * np.minimum(ratio(ahead_bytes, host_bytes), 1)
        seconds[HOST_KV] = waited * host_kv_bytes / self._both_gbs(attending_gbs) / 1e9
        seconds[HOST_WEIGHTS] = waited * streamed_bytes / self._both_gbs(self.cpu_gbs) / 1e9
        seconds[LAUNCHES] = (
            seconds[LAUNCHES]
            + memory.cached_layers * efficiency.exchange_s
            + use.host_kv_layers * efficiency.host_kv_layer_s
            + streamed_layers * efficiency.host_layer_s
            + (host_bytes > 0) * efficiency.unrecorded_s
            + memory.host_layers * efficiency.launch_s
        )
        seconds[MISSES] = 0.0
        if self.expert_bytes:
            missing = 1 - use.cache_share - use.card_share
            missed = self.routing.miss_rate(sequences, missing)
            on_cards = self.routing.miss_rate(sequences, 1 - use.cache_share) - missed
            missed = missed if known_hit_rate is None else 1 - known_hit_rate
            seconds[MISSES] = memory.cached_layers * self._wait_s(
                sequences, missed, on_cards, cards
            )
            if not self.pinned and not self.cpu_share:
                # Nothing can read such experts where they are, so every step streams them.
                seconds[MISSES] = (1 - use.cache_share) * memory.cached_bytes / self.copy_gbs / 1e9
        return seconds, use

    def refill_s(
        self,
        memory: Memory,
        use: Use,
        prompt: tuple[float, float],
        step_s: Figure,
        steps: int,
        sequences: int = 1,
    ) -> Figure:
        """What a reply loses to the experts that its prompt's buffers pushed out of the cache.

        `prompt` is the rows of its last chunk, and the share of the context that it filled. Those
        experts were as popular as any, and they come back best first, in the link's idle time.
        """
        if self.gpu is None or not self.expert_bytes:
            return 0.0
        lost = use.cache_share - self._borrowing(memory, *prompt)[0].cache_share
        lost = np.maximum(lost, 0)
        usual = self.routing.miss_rate(sequences, 1 - use.cache_share - use.card_share)
        first = usual + ratio(lost, use.cache_share) * self.routing.hit_rate(use.cache_share)
        extra_s = memory.cached_layers * (
            self._wait_s(sequences, np.minimum(first, 1)) - self._wait_s(sequences, usual)
        )
        filling_s = lost * memory.cached_bytes / (REFILL_SHARE * self.copy_gbs * 1e9)
        lag = self.routing.refill_lag(use.cache_share) * filling_s / (step_s + extra_s / 2) + 1e-9
        return self.efficiency.refill * extra_s * lag * -np.expm1(-steps / lag)

    def chunk(
        self, span: tuple[Figure, Figure], memory: Memory, shape: Shape, cards: tuple[int, ...] = ()
    ) -> Chunk:
        seconds, work = self._at_hand(span, shape)
        if self.gpu is None:
            return Chunk(seconds)
        rows, filled = shape.rows, (shape.depth + shape.rows / 2) / self.layout.settings.context
        use, streams = self._borrowing(memory, rows, filled)
        missing = 1 - use.cache_share
        weights_bytes = streams * missing * memory.cached_bytes + use.streamed_bytes
        link_bytes = self.layout.passes * weights_bytes + use.host_kv_share * work.kv_bytes
        seconds[STREAMING] = self._exposed_s(link_bytes, work)
        seconds[MISSES], cpu_s = 0.0, 0.0
        drive_bytes = use.drive_bytes_without_cards
        if self.expert_bytes and not np.all(streams):
            layer_s = self._asking_s(rows, missing)
            if cards and rows <= (EXPERT_CARD_MAX_ROWS if self.cpu_share else MAX_DECODE_ROWS):
                layer_s = np.minimum(layer_s, self._asking_with_cards_s(rows, use, cards))
                drive_bytes = np.where(streams, drive_bytes, use.drive_bytes)
            seconds[MISSES] = (1 - streams) * memory.cached_layers * layer_s
            asked = (1 - streams) * self.prompt_routing.picked_share(rows, missing)
            asked = asked / self.efficiency.fetch
            link_bytes = link_bytes + asked * self.layout.passes * memory.cached_bytes
            # Stages that ask need the same CPU in every layer, so no overlap is counted on.
            cpu_s = self.cpu_share * (seconds[MISSES] > 0) * sum(seconds.values())
        return Chunk(seconds, link_bytes, cpu_s, drive_bytes, streams)

    def rows_on_demand(
        self,
        missing: float,
        most_missing: Callable[[int], float],
        unpinned: "StageCost",
        pinned_share: float,
        slack: float,
    ) -> RowsOnDemand:
        """How large a chunk may ask for its experts.

        The CPU gets every miss where memory is not pinned, or where the cache has no slot left. So
        it must be in time alone, with the `most_missing` that a chunk of so many rows can leave.
        More time stays spare where it is planned to be alone.
        """
        layout = self.layout
        max_s = slack * CHANNEL_TIMEOUT_S * (0.43 if pinned_share < 1 else 0.64)
        layers, count = layout.expert_visits, len(layout.costs)
        missing_bytes = missing * layers * self.routing.experts * self.expert_bytes

        def gain_s(stage: StageCost, rows: int) -> float:
            work = stage.kernels[stage.gpu].work(0, count, Shape(rows, 0, rows))
            doubt = np.interp(rows, DOUBTED_ROWS, (1, ASKING_DOUBT))
            asking_s = layers * stage._asking_s(rows, missing) * doubt
            return float(stage._exposed_s(missing_bytes, work) - asking_s)

        def streams_faster(rows: int) -> bool:
            total_s = pinned_share * gain_s(self, rows)
            if pinned_share < 1 and self.cpu_share:
                total_s += (1 - pinned_share) * gain_s(unpinned, rows)
            return total_s <= 0

        def is_late(rows: int) -> bool:
            return self.cpu_share and bool(unpinned.misses_s(rows, most_missing(rows)) > max_s)

        def last_before(test: Callable[[int], bool], most: int) -> int:
            sizes = range(ROWS_STEP, most + 1, ROWS_STEP)
            return sizes[bisect_left(sizes, True, 1, key=test) - 1]

        in_time = last_before(is_late, MAX_ROWS_ON_DEMAND)
        return RowsOnDemand(last_before(streams_faster, in_time), in_time)

    def misses_s(self, rows: float, missing: Figure) -> Figure:
        """What one layer of a chunk waits for the experts that it asks for."""
        return self._misses[1].chunk_s(rows, missing)

    def _at_hand(self, span: tuple[Figure, Figure], shape: Shape) -> tuple[Seconds, Work]:
        work = self.kernels[self.gpu].work(*span, shape)
        if self.gpu is None:
            seconds = {RAM: work.read_s, CPU_ARITHMETIC: work.arithmetic_s}
            return seconds | {LAUNCHES: work.launch_s}, work
        crossings = 1 + (span[1] < len(self.layout.costs))
        hand_off_s = crossings * shape.rows * self.layout.row_bytes / self.link_gbs / 1e9
        seconds = {VRAM: work.read_s, GPU_ARITHMETIC: work.arithmetic_s}
        return seconds | {LAUNCHES: work.launch_s + hand_off_s}, work

    def _borrowing(self, memory: Memory, rows: float, filled: float) -> tuple[Use, Figure]:
        """While a chunk runs, and whether it streams."""
        asks = (rows <= memory.rows_on_demand) & (self.pinned or self.cpu_share)
        streams = np.where(asks, 0.0, 1.0)
        ring_bytes = streams * (memory.cached_layers > 0) * self.layout.expert_ring_bytes
        return memory.use(filled, rows * self.layout.frame_row_bytes + ring_bytes), streams

    def _exposed_s(self, link_bytes: Figure, work: Work) -> Figure:
        """The link works on the next layer while this one computes."""
        stream_s = link_bytes / self.copy_gbs / 1e9
        hidden_s = np.minimum(stream_s, work.read_s + work.arithmetic_s)
        return stream_s - self.efficiency.prefill_overlap * hidden_s

    def _both_gbs(self, cpu_gbs: Figure) -> Figure:
        """For host bytes in decode. Unpinned ones are left to the CPU, if that is faster."""
        if not self.cpu_share:
            return self.copy_gbs
        both_gbs = np.minimum(self.copy_gbs + cpu_gbs, self.shared_gbs)
        # A split is never worse than one road alone.
        alone_gbs = np.maximum(cpu_gbs, self.copy_gbs)
        return np.maximum(self.pinned * both_gbs * self.efficiency.stream_split, alone_gbs)

    def _wait_s(
        self, rows: int, missed: Figure, on_cards: Figure = 0.0, cards: tuple[int, ...] = ()
    ) -> Figure:
        """In one layer of a decode step."""
        efficiency, misses = self.efficiency, self._misses[0]
        picks = misses.picks(rows)
        if not efficiency.whole_experts:
            return missed * picks * self.expert_bytes / self._both_gbs(self.cpu_gbs) / 1e9
        own_s, cards_s = self.kernels[self.gpu].experts_s(rows), None
        if cards:
            counts = np.arange(picks + 1)
            shares = np.ceil(counts / len(cards)) * len(cards) / picks
            cards_s = (counts > 0) * self._cards_s(cards, rows, shares)
        wait_s = misses.decode_s(rows, missed, own_s, on_cards, cards_s)
        return wait_s + (1 - (1 - missed) ** picks) * efficiency.admit_s

    def _cards_s(self, cards: tuple[int, ...], rows: float, share: Figure) -> Figure:
        """What expert cards take for this share of a step's picks in one layer."""
        link_gbs = min(map(self.layout.machine.host_flow_gbs, cards))
        rows_s = 2 * rows * self.layout.expert_row_bytes / link_gbs / 1e9
        all_s = max(self.kernels[card].experts_s(rows) for card in cards) / len(cards)
        return self.efficiency.expert_card_s + rows_s + share * all_s

    def _asking_s(self, rows: float, missing: Figure) -> Figure:
        """In one layer of a chunk. The CPU's inputs and outputs cross the link too."""
        rows_bytes = self.cpu_share * 2 * rows * self.layout.expert_row_bytes
        rows_s = rows_bytes / (self.link_gbs * self.efficiency.fetch * 1e9)
        return self.efficiency.exchange_s + rows_s + self.misses_s(rows, missing)

    def _asking_with_cards_s(self, rows: float, use: Use, cards: tuple[int, ...]) -> Figure:
        """The same where expert cards compute their part, which the stage's own card is spared."""
        rest, miss_rate = 1 - use.cache_share - use.card_share, self.prompt_routing.miss_rate
        share = miss_rate(rows, 1 - use.cache_share) - miss_rate(rows, rest)
        all_s = self.kernels[self.gpu].experts_s(rows)
        own_s = self._asking_s(rows, rest) + (1 - share) * all_s
        return np.maximum(np.maximum(own_s, self._cards_s(cards, rows, share)) - all_s, 0)

    @cached_property
    def _misses(self) -> tuple[Misses, Misses]:
        """In replies, and in prompts."""
        efficiency, routing, cpu = self.efficiency, self.routing, self.kernels[None]
        link_s = self.expert_bytes / (self.link_gbs * efficiency.fetch * 1e9)
        cpu_s = self.expert_bytes / self.cpu_gbs / 1e9
        # Idle threads prefetch a likely miss, which helps only types that wait for memory.
        speed = self.cpu_gbs / self.layout.machine.host.matvec_gbs
        held = self.layout.settings.threads * efficiency.prefetch_bytes / self.expert_bytes
        saved = efficiency.prefetched * min(held, 1) * float(np.interp(speed, MEMORY_BOUND, (0, 1)))
        further_s = tuple(
            (tokens, time_s - efficiency.read_overlap * min(time_s, cpu_s))
            for tokens, time_s in cpu.further_s()
        )
        roads = Roads(
            link_s=link_s if self.pinned or not self.cpu_share else math.inf,
            cpu_s=cpu_s if self.cpu_share else math.inf,
            further_s=further_s,
            link_start_s=efficiency.fetch_start_s,
            shared_s=self.expert_bytes / self.shared_gbs / 1e9,
            cpu_start_s=efficiency.cpu_start_s - saved * cpu_s,
        )
        slower_s = tuple((tokens, time_s / efficiency.cpu_chunk) for tokens, time_s in further_s)
        in_chunks = roads._replace(cpu_s=roads.cpu_s / efficiency.cpu_chunk, further_s=slower_s)
        return Misses(routing, roads), Misses(self.prompt_routing, in_chunks)
