"""Every way to fill a card with every run of layers, priced at once.

Sizes are put together from dry runs of single layers, with nothing lost to rounding. So an estimate
errs on the fast side, and a search can stop once no estimate beats a layout that it has sized.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .cost import Load, Request
from .fit import Fitter
from .memory import Figure, Memory, ratio, running

Home = tuple[int | None, tuple[int, ...]]
"""A GPU, or None for the CPU, with the cards that hold experts for it."""

KV_SHARES = np.array([1.0, 0.0, 0.75, 0.5, 0.25])
"""Of the KV that a card has room for, what it may keep. The rest of that room caches weights."""
MISFIT_S = 1e12
"""Added to the time of what does not fit, so that one number ranks every candidate."""
DOUBT_SLABS = 5
"""Rounding takes no more than this, so what fits with so much to spare is sure to."""


class Needs(NamedTuple):
    """Less of any field never keeps a layout from fitting."""

    host_bytes: Figure
    """With all its experts in host memory."""
    untiered_bytes: Figure
    """The part of that which cannot be left to the drive."""
    min_tier_bytes: Figure
    pinnable_bytes: Figure
    lacking_bytes: Figure
    """Of VRAM."""
    partly_cached: Figure
    """One if it caches only some of its layers. With the drive, a cache beats whole layers."""


class Table:
    """A row for each of the spans `starts` to `ends`, each offload level and each share of KV.

    Row and span 0 are a stage with no layers. A `coarse` table leaves out the levels between the
    fewest cached layers that fit and all of them.
    """

    def __init__(
        self,
        fitter: Fitter,
        request: Request,
        home: Home,
        chunk: int,
        starts: Figure,
        ends: Figure,
        coarse: bool,
        never_streams: bool,
    ) -> None:
        self.chunk, self.never_streams, (self.gpu, self.cards) = chunk, never_streams, home
        allowed = (starts < ends) & fitter.rules.allows(self.gpu, starts, ends)
        starts, ends = starts[allowed], ends[allowed]
        gaining = 0 if self.gpu is None else fitter.rows_on_demand(self.gpu, self.cards).gaining
        span, level, kv_share, memory, needs = _rows(
            fitter, home, chunk, max(gaining, chunk * never_streams), starts, ends, coarse
        )
        load = fitter.prices.load(*home, (starts[span], ends[span]), memory, request, chunk)
        self._rows = np.zeros((len(load) + len(needs) + 2, len(span) + 1))
        for row, values in zip(self._rows, (*load, *needs, level, kv_share), strict=True):
            row[1:] = values
        kept, firsts = np.unique(span, return_index=True)
        self._firsts = np.concatenate([[0], firsts + 1, [len(span) + 1]])
        self.least: Figure = np.minimum.reduceat(self._rows, self._firsts[:-1], axis=1)
        """For each span, the least of each field."""
        self.span_ids: Figure = np.eye(len(fitter.costs) + 1, dtype=int) - 1
        """By start and end, or -1 for a span that is not here."""
        self.span_ids[starts[kept], ends[kept]] = np.arange(1, len(kept) + 1)

    def rows(self, start: int, end: int) -> Figure:
        """Down each are the fields of Load, those of Needs, the level and the share of KV."""
        span = self.span_ids[start, end]
        return self._rows[:, self._firsts[span] : self._firsts[span + 1]]


def fields(rows: Figure) -> tuple[Load, Needs]:
    return Load(*rows[: len(Load._fields)]), Needs(*rows[len(Load._fields) : -2])


def misfit_s(host_bytes: Figure, vram_bytes: Figure = 0) -> Figure:
    """For lacking memory. Host memory counts for less, since a refusal is worded in it."""
    host_s = (host_bytes > 0) * (MISFIT_S + 1e3 * host_bytes)
    return host_s + (vram_bytes > 0) * (1e6 * MISFIT_S + 1e9 * vram_bytes)


def estimates_s(
    fitter: Fitter, request: Request, tables: Sequence[Table], rows: Sequence[Figure]
) -> Figure:
    """For layouts whose stages have these rows of these tables: without the drive, and with it."""
    limit_bytes, (load, needs) = fitter.base.settings.pin_limit_bytes, fields(sum(rows))
    inputs = ([table.gpu for table in tables], [fields(each)[0] for each in rows], request)

    def total_s(tier_bytes: Figure | None, pinnable_bytes: Figure, over_bytes: Figure) -> Figure:
        pinned = 1 if limit_bytes is None else np.minimum(ratio(limit_bytes + 1, pinnable_bytes), 1)
        time_s = fitter.prices.total_s(*inputs, tables[0].chunk, pinned, tier_bytes)
        return time_s + misfit_s(over_bytes, needs.lacking_bytes)

    plain_s = total_s(None, needs.pinnable_bytes, needs.host_bytes - fitter.host_room_bytes)
    may_tier = (needs.host_bytes > fitter.tier_room_bytes) & (needs.partly_cached == 0)
    if not (fitter.expert_sizes and may_tier.any()):
        return plain_s[None]
    # A tier is never below its least size, which it has once for each size of experts.
    tier_bytes = fitter.tier_room_bytes - needs.untiered_bytes
    tier_bytes = np.maximum(tier_bytes, fitter.expert_sizes * needs.min_tier_bytes)
    over_bytes = needs.untiered_bytes + needs.min_tier_bytes - fitter.tiered_room_bytes
    tiered_s = total_s(tier_bytes, np.minimum(tier_bytes, load.prompt_drive_bytes), over_bytes)
    return np.stack([plain_s, np.where(may_tier, tiered_s, np.inf)])


def _rows(
    fitter: Fitter,
    home: Home,
    chunk: int,
    rows_on_demand: int,
    starts: Figure,
    ends: Figure,
    coarse: bool,
) -> tuple[Figure, Figure, Figure, Memory, Needs]:
    """Each row's span, level and share of KV, with what follows from them."""
    (gpu, cards), rules, cost = home, fitter.rules, fitter.empty(chunk).columns
    own, layers = fitter.buffers(chunk, rows_on_demand), np.arange(len(fitter.costs))
    inside = (starts[:, None] <= layers) & (layers < ends[:, None])
    experts, dense = cost["experts"] * cost["expert_bytes"], cost["dense_bytes"]
    scratch_bytes, frame_bytes, staging_bytes, kv_ring_bytes = (
        np.max(inside * values, axis=1, initial=0) for values in own[:4]
    )
    held = experts + dense + fitter.base.settings.sequences * cost["state_bytes"]
    kv = cost["kv_bytes"]
    sums = running([held, experts, kv, kv > 0, np.minimum(own.fixed_kv_share, 1) * kv])
    fixed_bytes, experts_bytes, kv_bytes, kv_layers, least_kv = sums[:, ends] - sums[:, starts]
    encoder_bytes = inside @ own.encoder_bytes
    if gpu is None:
        host_bytes = fixed_bytes + scratch_bytes + kv_bytes + frame_bytes + staging_bytes
        host_bytes += encoder_bytes
        needs = Needs(host_bytes, host_bytes, 0.0, 0.0, 0.0, 0.0)
        return np.arange(len(starts)), 0, 1, Memory(*[0.0] * len(Memory._fields)), needs

    (order, forced), (dense_order, dense_forced) = rules.moves
    levels = np.arange(len(order) - forced + len(dense_order) - dense_forced + 1)
    counts = np.minimum(forced + levels, len(order))
    dense_counts = dense_forced + levels - (counts - forced)

    def moved(values: Figure, is_dense: bool = False, combine: np.ufunc = np.add) -> Figure:
        """By span and level, over the layers whose experts, or dense weights, have left."""
        which = dense_order if is_dense else order
        amounts = np.zeros((len(starts), len(which) + 1))
        amounts[:, 1:] = inside[:, which] * values[which]
        return combine.accumulate(amounts, axis=1)[:, dense_counts if is_dense else counts]

    cached_layers, host_layers = moved(cost["passes"]), moved(layers >= 0, True)
    cached_bytes, host_weights_bytes = moved(experts), moved(dense, True)
    dense_ring_bytes = moved(own.dense_ring_bytes, True, np.maximum)
    frame_bytes = np.maximum(moved(own.cached_frame_bytes, False, np.maximum), frame_bytes[:, None])
    elastic_bytes = (fitter.room_bytes(gpu) - fixed_bytes - scratch_bytes)[:, None]
    elastic_bytes = elastic_bytes + cached_bytes + host_weights_bytes
    free_bytes = elastic_bytes - frame_bytes - dense_ring_bytes

    # The layers that --kv-gpu-layers bans are known only with the split, so count the fewest.
    allowed = kv_layers if rules.limits.kv_gpu_layers is None else rules.limits.kv_gpu_layers
    banned = ratio(np.maximum(kv_layers - allowed, 0), kv_layers)
    movable_bytes = (1 - banned) * (kv_bytes - least_kv)
    whole_bytes = least_kv + movable_bytes + (banned > 0) * kv_ring_bytes

    # A level counts if it moves a layer of the span, and then if it fits or is the last.
    out = cached_layers + host_layers
    fits = free_bytes >= np.minimum(whole_bytes, least_kv + kv_ring_bytes)[:, None]
    wanted = (np.diff(out, axis=1, prepend=-1) > 0) & (fits | (out == out[:, -1:]))
    wanted &= (cached_layers > 0) | (not cards)
    # Once all KV fits, nothing gains from moving dense weights, or from starting a cache.
    is_sure = free_bytes >= whole_bytes[:, None] + DOUBT_SLABS * fitter.slab_bytes
    all_cached = cached_layers == cached_layers[:, -1:]
    is_final = (is_sure & all_cached) | (is_sure & (out == 0) & (not cards))[:, :1]
    wanted[:, 1:] &= ~is_final[:, :-1] & ~(coarse & is_sure[:, :-1] & ~all_cached[:, 1:])
    # KV gives way only to weights that have left. Times are straight in between, but for a cache.
    spills = all_cached & (out > 0) & (movable_bytes > 0)[:, None]
    shares = wanted * np.where(spills, np.where(cached_layers > 0, len(KV_SHARES), 2), 1)
    span, level, share = np.nonzero(shares[..., None] > np.arange(len(KV_SHARES)))

    # The ring for host KV shrinks as more KV stays, unless a layer's is all on the host.
    at, kept, movable_bytes, banned = (
        (span, level),
        KV_SHARES[share],
        movable_bytes[span],
        banned[span],
    )
    slope = (banned == 0) * ratio(kv_ring_bytes[span], movable_bytes)
    over_bytes = whole_bytes[span] - free_bytes[at]
    spilled_bytes = np.clip(over_bytes / np.maximum(1 - slope, 1e-9), 0, movable_bytes)
    spilled_bytes += (1 - kept) * (movable_bytes - spilled_bytes)
    lacking_bytes = over_bytes - spilled_bytes * np.where((kept == 1) & (slope > 1), 0, 1 - slope)
    has_cache = cached_layers[at] > 0
    card_fixed_bytes, cached_staging_bytes = (
        values[experts > 0].min() if experts.any() else 0
        for values in (own.card_fixed_bytes, own.cached_staging_bytes)
    )
    rooms = np.array([fitter.room_bytes(card) - card_fixed_bytes for card in cards])
    memory = Memory(
        elastic_bytes=elastic_bytes[at],
        prompt_bytes=frame_bytes[at],
        ring_bytes=dense_ring_bytes[at]
        + (banned > 0) * kv_ring_bytes[span]
        + slope * spilled_bytes,
        kv_layers=kv_layers[span],
        all_kv_bytes=least_kv[span] + movable_bytes,
        kv_limit_bytes=least_kv[span] + movable_bytes - spilled_bytes,
        banned_kv_share=banned,
        cached_layers=cached_layers[at],
        cached_share=ratio(cached_bytes[at], experts_bytes[span]),
        cached_bytes=cached_bytes[at],
        cache_limit_bytes=fitter.cache_limit_bytes(starts[span], ends[span]),
        host_layers=host_layers[at],
        host_weights_bytes=host_weights_bytes[at],
        off_host_bytes=cached_bytes[at],
        card_bytes=np.maximum(rooms, 0).sum(),
        rows_on_demand=rows_on_demand,
    )
    other_bytes = host_weights_bytes[at] + kv_bytes[span] - memory.kv_limit_bytes
    other_bytes += np.maximum(staging_bytes[span], has_cache * cached_staging_bytes)
    host_bytes = other_bytes + cached_bytes[at]
    lacking_bytes = np.maximum(lacking_bytes - 1, 0) + np.maximum(-rooms, 0).sum()
    min_tier_bytes = moved(own.min_tier_bytes, False, np.maximum)[at]
    tiered = (other_bytes, min_tier_bytes)
    is_partial = has_cache & ~all_cached[at]
    needs = Needs(host_bytes + encoder_bytes[span], *tiered, host_bytes, lacking_bytes, is_partial)
    return span, level, kept, memory, needs
