"""Finds the fastest layout for one context, by branch and bound.

The tree's levels are the cards with their roles and the chunk, then the split, and then how each
stage spends its memory. Each node has a time that nothing below it beats. The node with the least
is opened next, and a leaf is sized by the dry run, until no node beats the best layout so far.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import count, pairwise, product, takewhile
from typing import NamedTuple

import numpy as np

from .._core import EXPERT_CARD_MAX_ROWS
from ..machine import Machine
from ..options import Constraints, Workload
from ..runtime import DryRun
from .cost import typical
from .estimate import MISFIT_S, Home, Table, estimates_s, fields, misfit_s
from .fit import Fitter
from .kernels import Shape
from .layout import Layout
from .memory import Figure
from .rules import Choice
from .splits import Team, descend, every_split, shared_split, teams

CPU_CHUNK = 512
"""The CPU gains nothing from more, and its buffers are host memory."""
RESIDENT_CHUNK = 4096
STREAMED_CHUNK = 8192
"""Larger than the others, because what is on the host crosses the link once per chunk."""
CHUNKS = (1, 8, 32, 128, 256, 512, 1024, 2048, 4096, 8192)

NEAR_TIE = 0.005
"""The share of a request's time that may go to a larger chunk, for the sake of long prompts."""

UNWANTED_S = 1e8
"""Added for each layer on the CPU, where the options want it there only as a last resort."""
MAX_EFFORT, NODE_EFFORT = 8000, 24
"""After so much work, the best layout so far is taken. A clock would not repeat."""
MISFIT_EFFORT, DOUBTED_EFFORT = 2 * MAX_EFFORT, 4 * MAX_EFFORT
"""The same while nothing fits, in the first pass and in the second."""
REACH = 1.2
"""Among three cards or more, what a smaller team is taken to gain at most from another chunk."""
MAX_LEAVES = 2048
"""For one split of three cards or more."""


class Leaf(NamedTuple):
    choices: tuple[Choice, ...]
    kv_shares: tuple[float, ...]
    chunk: int
    tiered: bool = False


class Found(NamedTuple):
    score: float
    """`request_s`, if it fits."""
    leaf: Leaf
    layout: Layout


Node = tuple[float, Callable[[], "Iterator[Node] | Found"]]
"""A bound, and what opens it."""
Role = tuple[int, str]


class Search:
    def __init__(
        self,
        model: DryRun,
        machine: Machine,
        workload: Workload,
        constraints: Constraints,
        context: int,
    ) -> None:
        self.model, self.machine, self.workload = model, machine, workload
        self.constraints, self.context = constraints, context
        self.fitter = Fitter(model, machine, workload, constraints, context)
        self.rules, self.cuts = self.fitter.rules, self.fitter.cuts
        self.request = typical(workload, context)
        self.gpus = self.rules.ranked_gpus
        self.top_chunk = min(context, constraints.chunk or context, STREAMED_CHUNK)
        self.chunks = self._chunks(min(self.top_chunk, workload.prompt_tokens))
        self.size, self._table = cache(self._size), cache(self._make_table)
        self._part = cache(self.fitter.with_kv)

    def _chunks(self, top: int) -> list[int]:
        """Smallest first. One step must hold every sequence."""
        return sorted({max(min(size, top), self.workload.sequences) for size in CHUNKS})

    def best(self) -> Layout | None:
        """A faster layout that never streams is taken unless a long prompt loses more by it."""
        if self.fastest is None:
            return None
        if self._fastest_never_streaming is self.fastest:
            return self._widened(self.fastest).layout
        ways = map(self._widened, (self.fastest, self._fastest_never_streaming))
        return min(ways, key=partial(self._with_long_prompt_s, self.top_chunk)).layout

    @cached_property
    def fastest(self) -> Found | None:
        if self._smallest.score >= MISFIT_S:
            return None
        known = min(self._on_cpu(self.chunks), self._smallest, key=_score)
        return self._improve(self.chunks, known)

    @cached_property
    def _fastest_never_streaming(self) -> Found:
        assert self.fastest
        return self._explore(self._never_streaming_roots(), self.fastest, MAX_EFFORT // 4)

    def fits(self) -> bool:
        return self._smallest.score < MISFIT_S

    @cached_property
    def _smallest(self) -> Found:
        """A layout that fits if any does, found with the smallest chunk."""
        on_cpu = self._on_cpu(self.chunks[:1])
        if on_cpu.score < MISFIT_S:
            return on_cpu
        return self._improve(self.chunks[:1], on_cpu, 0)

    def shortfall(self) -> tuple[int, int] | None:
        """The least host memory and VRAM to add. None if the constraints allow no layout at all."""
        found = self._explore(self._roots(self.chunks[:1]), self._smallest, ceiling_s=math.inf)
        if found.score == math.inf:
            return None
        return found.layout.host_shortfall_bytes, self.fitter.lacking_bytes(found.layout)

    def like(self, layout: Layout, role: Role | None = None) -> Layout | None:
        """A quick answer near a known one: the first that fits with its chunk, or else any.

        With `role`, that GPU has that role.
        """
        chunks = [size for size in self.chunks if size <= layout.settings.chunk]
        found = self._on_cpu(chunks)
        if role and role[1] != "unused":
            found = found._replace(score=math.inf)
        for size in (chunks[-1:], chunks[:-1]):
            if not found.layout.on_gpu:
                roots = self._roots(size, role)
                found = self._explore(roots, found, MAX_EFFORT // 16, misfit_effort=MAX_EFFORT // 2)
        return self._widened(found).layout if found.score < MISFIT_S else None

    def _improve(self, chunks: Sequence[int], known: Found, effort: int = MAX_EFFORT) -> Found:
        """On a card that is barely large enough, thousands of layouts fit only until rounded.

        If those use up the effort, a second pass rules out whole splits.
        """
        began = self.fitter.effort
        best = self._explore(self._roots(chunks), known, effort)
        is_better = best is not known and best.score < MISFIT_S
        if is_better or self.fitter.effort - began < MISFIT_EFFORT:
            return best
        roots = self._roots(chunks, is_doubted=True)
        return self._explore(roots, best, effort, misfit_effort=DOUBTED_EFFORT)

    def _explore(
        self,
        roots: Iterator[Node],
        best: Found,
        effort: int = MAX_EFFORT,
        ceiling_s: float = MISFIT_S,
        misfit_effort: int = MISFIT_EFFORT,
    ) -> Found:
        """The efforts count from the first layout that fits, and from the first that does not."""
        heap: list[tuple[float, int, Callable[[], Iterator[Node] | Found]]] = []
        order, fitter, last_effort = count(), self.fitter, math.inf
        opened: Iterator[Node] | Found = roots
        while True:
            if not isinstance(opened, Found):
                for bound_s, open_node in opened:
                    heapq.heappush(heap, (bound_s, next(order), open_node))
            else:
                more = effort if opened.score < ceiling_s else misfit_effort
                last_effort = min(last_effort, fitter.effort + more)
                best = opened if opened.score < best.score * (1 - 1e-12) else best
            if not heap or heap[0][0] >= min(best.score, ceiling_s) or fitter.effort >= last_effort:
                return best
            fitter.effort += NODE_EFFORT
            opened = heapq.heappop(heap)[2]()

    def _on_cpu(self, chunks: Sequence[int]) -> Found:
        """The CPU alone, with the largest chunk that fits."""
        choice = Choice((None, 0, self.cuts[-1]))
        for chunk in reversed([size for size in chunks if size <= CPU_CHUNK] or chunks[:1]):
            if (found := self.size(Leaf((choice,), (1.0,), chunk))).score < MISFIT_S:
                break
        wants_cards = self.rules.shares or self.rules.expert_gpus or self.rules.homes
        return found._replace(score=math.inf) if wants_cards else found

    @cached_property
    def _cpu_ends(self) -> list[int]:
        """Where the CPU's stage may stop, if a card follows."""
        ends = [cut for cut in self.cuts[:-1] if cut >= self.rules.cpu_layers]
        return [cut for cut in ends if cut == 0 or not self.workload.exact]

    def _roots(
        self, chunks: Sequence[int], role: Role | None = None, is_doubted: bool = False
    ) -> Iterator[Node]:
        ends = self._cpu_ends
        for team in teams(self.rules) if ends else ():
            team = team._replace(is_doubted=is_doubted)
            if not role or (role[0] in team.experts) == (role[1] == "experts"):
                is_minor = len(team.layers) < 3 <= len(self.gpus)
                for chunk in chunks[-1:] if is_minor else reversed(chunks):
                    later = chunks[:-1] if is_minor else ()
                    node = partial(self._splits, team, chunk, role, ends, 1, math.inf, later)
                    yield self._floor_s(team, (chunk, *later), ends[0]), node

    def _never_streaming_roots(self) -> Iterator[Node]:
        """Where VRAM is tight, the room for a ring may be worth more than streaming gains."""
        fitter, ends = self.fitter, self._cpu_ends
        for team, chunk in product(teams(self.rules) if ends else (), reversed(self.chunks)):
            gpus, asking = team.layers, team._replace(never_streams=True)
            if fitter.is_tight(gpus, chunk) and fitter.may_never_stream(gpus, team.experts, chunk):
                node = partial(self._splits, asking, chunk, None, ends, 1, math.inf)
                yield self._floor_s(team, [chunk], ends[0]), node

    def _floor_s(self, team: Team, chunks: Sequence[int], first: int) -> float:
        """With the first layers on the CPU, and each phase of the rest on the best cards for it."""
        request, fitter, end = self.request, self.fitter, self.cuts[-1]
        over_bytes = fitter.base.columns["dense_bytes"][first:].sum()
        over_bytes -= sum(map(fitter.room_bytes, team.layers))

        def step_s(shape: Shape, at_once: bool) -> float:
            def work_s(gpu: int | None, start: int, stop: int) -> float:
                return float(sum(fitter.prices.kernels[gpu].work(start, stop, shape)[:3]))

            cards_s = [work_s(gpu, first, end) for gpu in team.layers]
            fastest_s = 1 / sum(1 / time_s for time_s in cards_s) if at_once else min(cards_s)
            over_s = over_bytes / self.machine.shared_gbs(team.layers[0]) / 1e9
            return (first > 0) * work_s(None, 0, first) + max(fastest_s, over_s)

        prompts = (request.chunked(chunk) for chunk in chunks)
        prompt_s = min(steps * step_s(shape, steps > 1) for steps, shape in prompts)
        reply_s = request.generated * step_s(Shape(1, 1, request.depth), False)
        return float(prompt_s + reply_s + self._unwanted_s(first))

    def _unwanted_s(self, cpu_layers: Figure) -> Figure:
        """Processors round differently, so under `exact` noise must not choose between them."""
        is_shunned = bool(self.rules.shares or (self.workload.exact and self.gpus))
        return is_shunned * UNWANTED_S * np.maximum(cpu_layers - self.rules.cpu_layers, 0)

    def _make_table(
        self,
        home: Home,
        chunk: int,
        firsts: tuple[int, ...],
        cards: int,
        never_streams: bool = False,
    ) -> Table:
        """The spans that a device can have among so many cards, after a CPU stage to `firsts`."""
        start, end = (each.ravel() for each in np.meshgrid(self.cuts, self.cuts, indexing="ij"))
        is_first, is_last = np.isin(start, firsts), end == self.cuts[-1]
        wanted = [is_first, is_first & is_last, is_first | is_last, start >= 0][min(cards, 3)]
        is_coarse = cards > 2 and not self.rules.shares
        spans = (start[wanted], end[wanted])
        return Table(self.fitter, self.request, home, chunk, *spans, is_coarse, never_streams)

    def _splits(
        self,
        team: Team,
        chunk: int,
        role: Role | None,
        ends: Sequence[int],
        taken: int,
        before_s: float,
        later_chunks: Sequence[int] = (),
    ) -> Iterator[Node]:
        """Those whose CPU stage stops at the first `taken` of `ends`, and a node for the rest.

        Each further layer on the CPU relieves the cards less. So once times have risen from
        `before_s`, with fewer there, they are not looked to fall again.
        """
        cards, is_shared = len(team.layers), bool(self.rules.shares)
        firsts = tuple(ends[: None if cards > 2 else taken])
        size = cards if team.experts or len(self.gpus) < 2 else max(cards, 2)
        tables = [self._table((None, ()), chunk, (0,), 0)]
        tables += [
            self._table((gpu, team.experts), chunk, firsts, size, team.never_streams)
            for gpu in team.layers
        ]

        def bounds_s(splits: Figure) -> Figure:
            ids = [t.span_ids[splits[:, n], splits[:, n + 1]] for n, t in enumerate(tables)]
            exists = (np.min(ids, axis=0) >= 0) & (splits[:, 1] < self.cuts[-1])
            if role and role[1] != "experts":
                own = ids[1 + team.layers.index(role[0])] if role[0] in team.layers else 0
                exists &= (own > 0) == (role[1] == "layers")
            exists &= np.isin(splits[:, 1], firsts)
            scores = np.full(len(splits), np.inf)
            if exists.any():
                rows = [table.least[:, own[exists]] for table, own in zip(tables, ids, strict=True)]
                scores[exists] = estimates_s(self.fitter, self.request, tables, rows).min(0)
            return scores + self._unwanted_s(splits[:, 1])

        if is_shared:
            shares, homes = self.rules.shares, self.rules.homes
            splits = np.array([shared_split(self.cuts, n, shares, homes) for n in firsts])
        elif cards <= 2:
            splits = every_split(self.cuts, firsts, cards)
        else:
            splits = descend(self.cuts, self._first_guesses(team, firsts[0]), bounds_s)
        scores = bounds_s(splits)
        for split, bound_s in zip(splits.tolist(), scores.tolist(), strict=True):
            yield bound_s, partial(self._leaves, tables, split, team.is_doubted)
        last_s = scores[splits[:, 1] == firsts[-1]].min(initial=math.inf)
        near_s = last_s / REACH if last_s < UNWANTED_S else 0.0
        if rest := ends[len(firsts) :]:
            bound_s = last_s if last_s > before_s else near_s * (len(self.gpus) > 2)
            node = partial(self._splits, team, chunk, role, rest, 2 * taken + 2, last_s)
            yield max(self._floor_s(team, [chunk], rest[0]), bound_s), node
        for other in reversed(later_chunks):
            node = partial(self._splits, team, other, role, ends, 1, math.inf)
            # Expert cards help only with short chunks, so there the gain may be any size.
            is_cliff = (
                bool(team.experts) and EXPERT_CARD_MAX_ROWS // 2 < other <= EXPERT_CARD_MAX_ROWS
            )
            yield max(self._floor_s(team, [other], ends[0]), near_s * (not is_cliff)), node

    def _first_guesses(self, team: Team, first: int) -> Figure:
        """By each card's room, with the fastest cards filled first, and as -ot would have it."""
        rooms = {gpu: max(self.fitter.room_bytes(gpu), 1) for gpu in team.layers}
        filled, left_bytes = dict.fromkeys(rooms, 0.0), self.fitter.base.model_bytes
        for gpu in self.gpus:
            filled[gpu] = min(rooms[gpu], left_bytes)
            left_bytes -= filled[gpu]
        guesses = [shared_split(self.cuts, first, shares, {}) for shares in (rooms, filled)]
        homes = [self.rules.first_home(gpu) for gpu in team.layers[1:]]
        starts = [max(cut for cut in self.cuts if cut <= max(home, first)) for home in homes]
        return np.array([*guesses, [0, first, *starts, self.cuts[-1]]])

    def _leaves(
        self, tables: Sequence[Table], split: Sequence[int], is_doubted: bool
    ) -> Iterator[Node]:
        """Every way in which its stages can spend their memory. Each leads on to the next best."""
        stages = [(t, a, b) for t, (a, b) in zip(tables, pairwise(split), strict=True) if a < b]
        spans = [(table.gpu, start, end) for table, start, end in stages]
        banned = self.rules.banned_kv(spans)
        if is_doubted and not all(self._holds(*stage, banned) for stage in stages):
            return iter(())
        tables, options = [table for table, _, _ in stages], [t.rows(a, b) for t, a, b in stages]
        if (cards := sum(table.gpu is not None for table in tables)) > 2:
            kept = max(int(MAX_LEAVES ** (1 / cards)), 2)
            options = [self._likeliest(rows, kept) for rows in options]
        picks = np.indices([rows.shape[1] for rows in options]).reshape(len(options), -1)
        rows = [each[:, own] for each, own in zip(options, picks, strict=True)]
        scores = estimates_s(self.fitter, self.request, tables, rows) + self._unwanted_s(split[1])
        ranking = iter(np.argsort(scores, axis=None, kind="stable").tolist())

        def leaf(tiered: int, pick: int) -> Found:
            levels, shares = zip(*(each[-2:, pick].tolist() for each in rows), strict=True)
            choices = tuple(
                self.rules.choice(span, int(level), banned, table.cards, table.never_streams)
                for span, level, table in zip(spans, levels, tables, strict=True)
            )
            return self.size(Leaf(choices, shares, tables[0].chunk, bool(tiered)))

        def following() -> Iterator[Node]:
            if (index := next(ranking, None)) is not None:
                yield scores.flat[index], partial(leaf, *divmod(index, scores.shape[1]))
                yield scores.flat[index], following

        return following()

    def _holds(self, table: Table, start: int, end: int, banned: set[int]) -> bool:
        """With most offloaded. The smallest chunk is tried first, since it answers for all."""
        if (gpu := table.gpu) is None:
            return True
        level = int(table.rows(start, end)[-2].max())
        choice = self.rules.choice((gpu, start, end), level, banned, table.cards, False)
        parts = (self._part(choice, chunk, 0.0, None) for chunk in (self.chunks[0], table.chunk))
        return all(part.pool_bytes <= self.fitter.room_bytes(gpu) for part in parts)

    def _likeliest(self, rows: Figure, count: int) -> Figure:
        """The fastest on their own, and the one that takes the least host memory."""
        load, needs = fields(rows)
        alone_s = self.request.generated * load.token_s + load.chunk_s
        ranked = np.argsort(alone_s + misfit_s(0, needs.lacking_bytes), kind="stable")
        frugal = np.argmin(needs.host_bytes + misfit_s(0, needs.lacking_bytes))
        return rows[:, np.union1d(ranked[: count - 1], frugal)]

    def _size(self, leaf: Leaf) -> Found:
        fitter, (choices, kv_shares, chunk, tiered) = self.fitter, leaf
        tier_bytes = 0 if tiered else None
        stages = zip(choices, kv_shares, strict=True)
        parts = [self._part(choice, chunk, share, tier_bytes) for choice, share in stages]
        ways = fitter.with_tiers(choices, parts, chunk) if tiered else [parts]
        return min((self._priced(leaf, fitter.layout(way, chunk)) for way in ways), key=_score)

    def _priced(self, leaf: Leaf, layout: Layout) -> Found:
        score = misfit_s(layout.host_shortfall_bytes, self.fitter.lacking_bytes(layout))
        score = score or self.fitter.prices.layout_s(layout, self.request)
        return Found(float(score + self._unwanted_s(layout.cpu_layers)), leaf, layout)

    def _widened(self, found: Found) -> Found:
        """The same placement with the largest chunk that costs the request nothing.

        A chunk that costs it a little is taken if one long prompt gains more. Each chunk of a
        prompt reads the drive, so with that, every chunk that fits is weighed in this way.
        """
        layout = found.layout
        if not layout.on_gpu:
            return found
        top = min(self.top_chunk, STREAMED_CHUNK if layout.pinnable_bytes else RESIDENT_CHUNK)
        cached = [p.gpu for p in layout.parts if p.gpu is not None and p.stage.cached_layers]
        limits = [self.fitter.rows_on_demand(gpu, layout.expert_gpus) for gpu in cached]
        was_asking = found.leaf.choices[-1].never_streams

        def sized(chunk: int, never_streams: bool) -> Found:
            choices = (each._replace(never_streams=never_streams) for each in found.leaf.choices)
            return self.size(found.leaf._replace(chunk=chunk, choices=tuple(choices)))

        def with_chunk(chunk: int) -> Found:
            """One that asks for its experts may fit where one with room to stream them does not."""
            way = sized(chunk, False)
            is_tight = was_asking or way.score >= MISFIT_S
            if is_tight and self.fitter.may_never_stream(cached, layout.expert_gpus, chunk):
                return min(way, sized(chunk, True), key=_score)
            return way

        chunks = sorted({*self._chunks(top), *map(min, zip(*limits, strict=True))})
        larger = (with_chunk(n) for n in chunks if found.leaf.chunk < n <= top)
        ways = [found, *takewhile(lambda way: way.score < MISFIT_S, larger)]
        if not layout.tiered:
            free = max(n for n, way in enumerate(ways) if way.score <= found.score * (1 + 1e-4))
            ways = [way for way in ways[free:] if way.score <= found.score * (1 + NEAR_TIE)]
        return min(reversed(ways), key=partial(self._with_long_prompt_s, top))

    def _with_long_prompt_s(self, tokens: int, way: Found) -> float:
        long = typical(replace(self.workload, prompt_tokens=tokens), self.context)
        return way.score + self.fitter.prices.layout_s(way.layout, long)


def _score(found: Found) -> float:
    return found.score
