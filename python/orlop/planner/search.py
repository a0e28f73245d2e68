"""Finds the fastest layout for one context: ranks by estimates, then sizes the best exactly."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..machine import Machine
from ..options import Constraints, Workload
from ..runtime import DryRun
from .cost import CostModel
from .feasibility import possible_splits
from .fit import MISFIT_S, Fit, Fitter, Weights, misfit_s
from .layout import Layout
from .splits import Split, Tables, descend, neighbours, to_split

CPU_CHUNK = 512
"""The CPU gains nothing from more, and its buffers are host memory."""
RESIDENT_CHUNK = 4096
STREAMED_CHUNK = 8192
"""Larger than the others, because what is on the host crosses the link once per chunk."""
CHUNKS = (1, 8, 32, 128, 256, 512, 1024, 2048, 4096, 8192)

PROMISING = 1.06
"""A candidate is sized if its estimate comes this near to the best time found."""
POLISHED = 3
EFFORT = 32_000
"""After so much work, only what is needed for an answer is tried. A clock would not repeat."""
TIGHT_HOST = 0.9
"""The drive is considered where a layout, with all its experts cached, needs more of the host."""


class Found(NamedTuple):
    score: float
    """`request_s`, if it fits."""
    split: Split
    chunk: int
    fits: tuple[Fit, ...]


class Search:
    """Where host memory is short, a second, `tiered` search may leave experts to the drive."""

    def __init__(
        self,
        model: DryRun,
        machine: Machine,
        workload: Workload,
        constraints: Constraints,
        context: int,
        tiered: bool = False,
    ) -> None:
        self.model = model
        self.machine = machine
        self.workload = workload
        self.constraints = constraints
        self.context = context
        self.fitter = Fitter(model, machine, workload, constraints, context, tiered)
        self.rules = self.fitter.rules
        self.cuts = self.fitter.cuts()
        # An order of their own, so that the order in the rig file decides nothing.
        self.gpus = sorted(self.rules.gpus, key=lambda n: repr(machine.gpus[n]))
        self.cpu_split: Split = ((None, 0, self.cuts[-1]),)
        self.top_chunk = min(context, constraints.chunk or context, STREAMED_CHUNK)
        self.chunks = self._chunks(min(self.top_chunk, workload.prompt_tokens))
        self.size = cache(self._size)
        self._tables = cache(self._make_tables)
        self._unranked = list(self.chunks)
        self._ranked: list[tuple[float, Split, int]] = []

    def _chunks(self, top: int) -> list[int]:
        """Smallest first. One step must hold every sequence."""
        return sorted({max(min(size, top), self.workload.sequences) for size in CHUNKS})

    def best(self) -> Layout | None:
        if self._tiered is not None and self._exceeds_memory:
            return self._tiered.best()
        if not self._is_tight(self._layout) or self._tiered is None:
            return self._layout
        return self._faster(self._layout, self._tiered.best())

    @cached_property
    def _tiered(self) -> "Search | None":
        if self.fitter.tiered or not self.gpus or not any(c.experts for c in self.fitter.costs):
            return None
        inputs = (self.model, self.machine, self.workload, self.constraints, self.context)
        return Search(*inputs, tiered=True)

    @cached_property
    def _exceeds_memory(self) -> bool:
        """Then nothing fits without the drive, which a search would be slow to find out."""
        fitter = self.fitter
        all_bytes = sum(c.dense_bytes + c.experts * c.expert_bytes for c in fitter.costs)
        vram_bytes = sum(max(fitter.room_bytes(gpu), 0) for gpu in self.gpus)
        return all_bytes > vram_bytes + self.machine.host.free_bytes

    def _is_tight(self, layout: Layout | None) -> bool:
        """Whether a lack of host memory may have shaped it."""
        if layout is None:
            return True
        resident_bytes = sum(
            layout.costs[n].experts * layout.costs[n].expert_bytes
            for part in layout.parts
            for n in set(part.layers).difference(part.stage.cached_layers)
            if part.gpu is not None
        )
        wanted_bytes = layout.host_needed_bytes + resident_bytes
        offloads = bool(layout.cpu_layers or layout.pinnable_bytes)
        return offloads and wanted_bytes > TIGHT_HOST * self.machine.host.free_bytes

    def _faster(self, *layouts: Layout | None) -> Layout | None:
        def key(layout: Layout) -> tuple[bool, float]:
            return self.workload.exact and not layout.on_gpu, self.request_s(layout)

        return min(filter(None, layouts), key=key, default=None)

    @cached_property
    def _layout(self) -> Layout | None:
        found = self._fastest()
        if found.score >= MISFIT_S:
            found = self._smallest
            if found.score >= MISFIT_S:
                return None
            found = self._polish(min((self.size(found.split, n) for n in self.chunks), key=_score))
        return self._widened(found)

    def like(self, layout: Layout) -> Layout | None:
        """A quick answer where `layout` is the best for inputs that differ a little."""
        if len(self.gpus) < 2 or self.rules.shares or self.workload.exact:
            return self.best()
        own = self._near(layout)
        if self._tiered is None or not self._is_tight(own):
            return own
        return self._faster(own, self._tiered._near(layout))

    def _near(self, layout: Layout) -> Layout | None:
        split = tuple((part.gpu, *part.span) for part in layout.parts)
        chunk = max(size for size in self.chunks if size <= layout.settings.chunk)
        tables = self._tables(chunk, False)
        splits = [split, *tables.ranked(1)[:1]]
        found = min((self.size(split, chunk) for split in splits), key=_score)
        return self._widened(found) if found.score < MISFIT_S else None

    def fits(self) -> bool:
        if self._tiered is None:
            return self._fits()
        return (not self._exceeds_memory and self._fits()) or self._tiered.fits()

    def _fits(self) -> bool:
        return self._smallest.score < MISFIT_S

    def shortfall(self) -> tuple[int, int] | None:
        """The least host memory and VRAM to add. None if the constraints allow no layout at all."""
        found = self._smallest
        if self._tiered is not None and self._tiered._smallest.score < found.score:
            return self._tiered.shortfall()
        if found.score == math.inf:
            return None
        layout = self._to_layout(found)
        return layout.host_shortfall_bytes, sum(fit.lacking_bytes for fit in found.fits)

    def request_s(self, layout: Layout) -> float:
        return CostModel(layout, self.workload.skew).request_s(self.workload, self.context)

    def best_with(self, gpu: int) -> float | None:
        """The request's time on the likeliest layouts that use this card, if any of them fits."""
        layout = self.best()
        if layout is not None and layout.tiered and self._tiered is not None:
            return self._tiered.best_with(gpu)
        ranked = dict.fromkeys(entry[1:] for entry in self._ranked)
        using = [(r, n) for r, n in ranked if any(span[0] == gpu for span in r)]
        score = min((self.size(*candidate).score for candidate in using[:2]), default=math.inf)
        return score if score < MISFIT_S else None

    def _make_tables(self, chunk: int, frugal: bool) -> Tables:
        return Tables(self.fitter, self.gpus, self.cuts, chunk, frugal, not self.workload.exact)

    def _fastest(self) -> Found:
        on_cpu = min((self.size(self.cpu_split, n) for n in reversed(self.chunks)), key=_score)
        if not self.gpus:
            return on_cpu
        if self.rules.shares:
            split = self._shared_split(0)
            return min((self.size(split, chunk) for chunk in reversed(self.chunks)), key=_score)

        self._rank()
        self.fitter.effort = 0
        if not self._ranked or (self._ranked[0][0] >= MISFIT_S and not self._fits()):
            return on_cpu
        sized = self._size_the_promising() + [on_cpu] * (not self.workload.exact)
        if self._unranked and sized and min(map(_score, sized)) > PROMISING * self._ranked[0][0]:
            self._rank(min(map(_score, sized)))
            sized += self._size_the_promising()
        starts = sorted({found[1:3]: found for found in sized}.values(), key=_score)[:POLISHED]
        if not starts or (starts[0].score >= MISFIT_S and not self._fits()):
            return on_cpu
        found = min(
            (self._polish(start) for start in starts if start.score <= 2 * starts[0].score),
            key=_score,
        )
        # Processors round differently, so under `exact` noise must not choose between them.
        if self.workload.exact and self._smallest.split != self.cpu_split:
            return found
        return min(found, on_cpu, key=_score)

    def _rank(self, known_s: float = 0.0) -> None:
        """Ever smaller chunks, while they could beat the best estimate or else `known_s`."""
        while self._unranked:
            if self._ranked and self._floor_s(self._unranked[-1]) > (known_s or self._ranked[0][0]):
                return
            chunk = self._unranked.pop()
            tables = self._tables(chunk, False)
            splits = self._add_splits(tables, chunk, POLISHED)
            wanted_bytes = max(map(tables.host_bytes, splits[:POLISHED]), default=0)
            if wanted_bytes > 0.95 * self.fitter.host_room_bytes and not self.fitter.tiered:
                self._add_splits(self._tables(chunk, True), chunk, POLISHED)

    def _add_splits(self, tables: Tables, chunk: int, polished: int) -> list[Split]:
        splits = tables.ranked(polished)
        self._ranked += [(tables.score(split), split, chunk) for split in splits]
        self._ranked.sort(key=_score)
        return splits

    def _size_the_promising(self) -> list[Found]:
        # A card alone is sized on a looser test, so that no estimate lets a second one do harm.
        alone: dict[Split, int] = {}
        for estimate_s, split, chunk in self._ranked:
            if len(split) == 1 and split != self.cpu_split and estimate_s <= 2 * self._ranked[0][0]:
                alone.setdefault(split, chunk)
        sized = [self.size(split, chunk) for split, chunk in alone.items()]
        seen: set[tuple[Split, int]] = set()
        while waiting := next((entry for entry in self._ranked if entry[1:] not in seen), None):
            estimate_s, split, chunk = waiting
            best_s = min(map(_score, sized), default=math.inf)
            if estimate_s > PROMISING * best_s or self._spent() > (0.6 if best_s < MISFIT_S else 1):
                break
            seen.add((split, chunk))
            sized.append(found := self.size(split, chunk))
            # A hopeful estimate may have hidden a better split of the same cards.
            if found.score > PROMISING * estimate_s and found.fits:
                tables = self._tables(chunk, False)
                tables.correct(found.fits)
                near = neighbours(split, self.gpus, (1,))
                self._ranked += [(tables.score(other), other, chunk) for other in near]
                self._add_splits(tables, chunk, 1)
        return sized

    def _floor_s(self, chunk: int) -> float:
        """No layout with this chunk beats the best device for each phase with all at hand."""
        request, end = self.fitter.request(chunk), self.cuts[-1]
        memory = self.fitter.part(self.cpu_split[0], chunk).memory
        times = [request.times(gpu, 0, end, memory, 1.0) for gpu in (None, *self.gpus)]
        prompt_s = request.chunks / sum(1 / t.chunk_s for t in times)
        return float(request.generated * min(t.decode_s for t in times) + prompt_s)

    def _spent(self) -> float:
        return self.fitter.effort / EFFORT

    def _polish(self, found: Found) -> Found:
        """Estimates are a little off, so the exact best may be a step away."""

        def around(chunk: int, split: Split) -> Iterator[Split]:
            tables = self._tables(chunk, False)
            now_s = self.size(split, chunk).score
            # Estimates cannot see which layers --kv-gpu-layers picks.
            trusted = now_s < MISFIT_S and not self.constraints.kv_gpu_layers
            for other in sorted(neighbours(split, self.gpus, (1, 2, 4)), key=tables.score):
                if self._spent() > (1 if now_s < MISFIT_S else 3):
                    return
                guessed_s = tables.score(other)
                promising = guessed_s < max(now_s, tables.score(split)) * PROMISING
                doubtful = guessed_s >= MISFIT_S and len(other) >= len(split)
                if not trusted or promising or (doubtful and self._spent() < 0.5):
                    yield other

        while not self.rules.shares and self.gpus:
            chunk = found.chunk
            split = descend(found.split, partial(self._sized_s, chunk), partial(around, chunk))
            index = self.chunks.index(chunk)
            near = self.chunks[max(index - 1, 0) : index + 2]
            found = min((self.size(split, n) for n in (chunk, *near)), key=_score)
            if found.chunk == chunk:
                break
        return found

    def _sized_s(self, chunk: int, split: Split) -> float:
        return self.size(split, chunk).score

    @cached_property
    def _smallest(self) -> Found:
        """A layout that fits if any does, found with the smallest chunk."""
        chunk, exact = self.chunks[0], self.workload.exact
        found = on_cpu = self.size(self.cpu_split, chunk)
        if self.rules.shares:
            sized = [self.size(self._shared_split(0), chunk)]
            for more_on_cpu in range(1 if exact else self.cuts[-1] - self.rules.cpu_layers):
                if sized[-1].score >= 1e6 * MISFIT_S:
                    sized.append(self.size(self._shared_split(more_on_cpu), chunk))
            return min(sized, key=_score)
        if not self.gpus or (on_cpu.score < MISFIT_S and not exact):
            return on_cpu
        tables = self._tables(chunk, True)
        splits = sorted(tables.splits(), key=tables.score)
        found = self.size(splits[0], chunk) if splits else on_cpu

        def around(split: Split) -> Iterator[Split]:
            if self.size(split, chunk).score >= MISFIT_S:
                others = sorted(neighbours(split, self.gpus, (1, 2)), key=tables.score)
                yield from others[: EFFORT // 100 // self.cuts[-1] + 6]

        for split in splits[:POLISHED]:
            if found.score >= MISFIT_S:
                split = descend(split, partial(self._sized_s, chunk), around)
                found = min(found, self.size(split, chunk), key=_score)
        if found.score < MISFIT_S:
            return found
        # Few layers can be searched to the end. With many, the splits differ too little to matter.
        last_effort = self.fitter.effort + EFFORT * min(12 / self.cuts[-1], 1)
        for split in possible_splits(self.fitter, self.gpus, self.cuts, chunk, not exact):
            found = min(found, self.size(split, chunk), key=_score)
            if found.score < MISFIT_S:
                return found
            if self.fitter.effort > last_effort:
                break
        return min(found, on_cpu, key=_score)

    def _shared_split(self, more_on_cpu: int) -> Split:
        """The split of -ts, as near as layers allow. The output layer goes to the last card."""
        shares, count = self.rules.shares, self.cuts[-1] - 1
        first = min(cut for cut in self.cuts if cut >= self.rules.cpu_layers + more_on_cpu)
        wanted = [
            first + (count - first) * s / sum(shares.values()) for s in accumulate(shares.values())
        ]
        cuts = [min(self.cuts, key=lambda cut: abs(cut - at)) for at in wanted[:-1]]
        counts = [end - start for start, end in pairwise([0, first, *cuts, count + 1])]
        return to_split(list(zip((None, *shares), counts, strict=True)))

    def _size(self, split: Split, chunk: int) -> Found:
        fitter, room_bytes = self.fitter, self.fitter.tier_room_bytes
        mixed = self.workload.exact and split[0][0] is None and len(split) > 1
        wasteful = split == self.cpu_split and chunk > CPU_CHUNK
        if (
            mixed
            or wasteful
            or not all(span[1] in self.cuts and self.rules.allows(*span) for span in split)
        ):
            return Found(math.inf, split, chunk, ())

        def fit(index: int, host_bytes: int) -> Fit:
            span = split[index]
            return fitter.best(span, chunk, self.rules.banned_on(split, span), host_bytes)

        def used_bytes(fits: list[Fit]) -> int:
            return sum(fit.part.host_bytes for fit in fits)

        fits = [fit(index, room_bytes) for index in range(len(split))]
        if len(split) == 1 or used_bytes(fits) <= room_bytes:
            return self._found(split, chunk, fits)
        # Each takes the least that it can, and then what is left is shared out in a few ways.
        smallest = [fit(index, 0) for index in range(len(split))]
        found = self._found(split, chunk, smallest)
        if fitter.tiered:
            # An equal share of what each card lacks stays in host memory.
            lacks = [f.part.sizes.experts_bytes - f.part.expert_cache_bytes for f in fits]
            lacks = [max(lack_bytes, 0) for lack_bytes in lacks]
            spare_bytes = max(room_bytes - used_bytes(smallest), 0)
            fits = [
                fit(index, least.part.host_bytes + spare_bytes * lacks[index] // (sum(lacks) or 1))
                for index, least in enumerate(smallest)
            ]
            return min(found, self._found(split, chunk, fits), key=_score)
        indices = range(len(split))
        for order in (indices, indices[::-1]) if used_bytes(smallest) < room_bytes else ():
            for evenly in (True, False):
                fits = list(smallest)
                for done, index in enumerate(order):
                    spare_bytes = (room_bytes - used_bytes(fits)) // (len(split) - done) ** evenly
                    fits[index] = fit(index, fits[index].part.host_bytes + spare_bytes)
                found = min(found, self._found(split, chunk, fits), key=_score)
        return found

    def _found(self, split: Split, chunk: int, fits: list[Fit]) -> Found:
        request, times = self.fitter.request(chunk), [fit.times for fit in fits]
        found = Found(0, split, chunk, tuple(fits))
        layout = self._to_layout(found)
        if self.fitter.base.settings.pin_limit_bytes is not None:
            pinned = layout.pinned_share
            times = [request.times(f.part.gpu, *f.part.span, f.part.memory, pinned) for f in fits]
        over_bytes = layout.host_shortfall_bytes
        lacking_bytes = sum(fit.lacking_bytes for fit in fits)
        return found._replace(score=request.total_s(times) + misfit_s(over_bytes, lacking_bytes))

    def _to_layout(self, found: Found) -> Layout:
        return self.fitter.layout(tuple(fit.part for fit in found.fits), found.chunk)

    def _widened(self, found: Found) -> Layout:
        """The same placement with the largest chunk that costs the request nothing."""
        layout = self._to_layout(found)
        if found.split == self.cpu_split or found.chunk < self.chunks[-1]:
            return layout
        top = min(self.top_chunk, STREAMED_CHUNK if layout.pinnable_bytes else RESIDENT_CHUNK)
        chunks = [size for size in self._chunks(top) if size > found.chunk]
        if layout.tiered:
            return self._best_for_long_prompts(found, chunks)
        for chunk in reversed(chunks):
            parts = []
            for span, stage in zip(found.split, (part.stage for part in layout.parts), strict=True):
                weights = Weights(stage.cached_layers, stage.host_layers)
                parts.append(
                    self.fitter.part(span, chunk, weights, stage.host_kv_layers, stage.kv_slabs)
                )
            wider = self.fitter.layout(tuple(parts), chunk)
            fits = all(
                p.gpu is None or p.pool_bytes <= self.fitter.room_bytes(p.gpu) for p in parts
            )
            if (
                fits
                and not wider.host_shortfall_bytes
                and self.request_s(wider) <= found.score * (1 + 1e-4)
            ):
                return wider
        return layout

    def _best_for_long_prompts(self, found: Found, chunks: list[int]) -> Layout:
        """Each chunk of a prompt reads the drive, so a prompt of the largest chunk counts too."""
        long = replace(self.workload, prompt_tokens=max([found.chunk, *chunks]))

        def both_s(sized: Found) -> float:
            model = CostModel(self._to_layout(sized), long.skew)
            return sized.score + model.request_s(long, self.context)

        sizes = [found, *(self.size(found.split, chunk) for chunk in chunks)]
        return self._to_layout(min((s for s in sizes if s.score < MISFIT_S), key=both_s))


def _score(candidate: tuple[float, Split, int] | Found) -> float:
    return candidate[0]
